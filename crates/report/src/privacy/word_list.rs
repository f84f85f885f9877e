//! Finds any of many words in one pass over a text.

use std::ops::Range;

use aho_corasick::{AhoCorasick, MatchKind};

pub(super) struct WordList(AhoCorasick);

impl WordList {
    pub(super) fn new(words: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        let found = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(words);
        Self(found.expect("a report has too few words to overflow it"))
    }

    /// Each word's position in the list, and its place in the text. A part of a longer word is none.
    pub(super) fn find<'a>(
        &'a self,
        text: &'a str,
    ) -> impl Iterator<Item = (usize, Range<usize>)> + 'a {
        let all = self.0.find_iter(text).map(|found| (found.pattern().as_usize(), found.range()));
        all.filter(|(_, place)| {
            !text[..place.start].ends_with(char::is_alphanumeric)
                && !text[place.end..].starts_with(char::is_alphanumeric)
        })
    }

    /// A word stays where `replacement` gives `None`.
    pub(super) fn replace<'a>(
        &self,
        text: &str,
        replacement: impl Fn(usize, Range<usize>) -> Option<&'a str>,
    ) -> String {
        let (mut out, mut copied) = (String::new(), 0);
        for (position, place) in self.find(text) {
            if let Some(new) = replacement(position, place.clone()) {
                out.extend([&text[copied..place.start], new]);
                copied = place.end;
            }
        }
        out + &text[copied..]
    }
}
