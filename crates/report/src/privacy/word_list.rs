//! Finds any of many words in one pass over a text.

use std::ops::Range;

use aho_corasick::{AhoCorasick, MatchKind};

pub(super) struct WordList(AhoCorasick);

impl WordList {
    pub(super) fn new(words: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        let found = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(words);
        Self(found.expect("a report has too few words to overflow it"))
    }

    /// Each whole word that is found, as its index in the list and its range in the text.
    pub(super) fn find(&self, text: &str) -> impl Iterator<Item = (usize, Range<usize>)> {
        let all = self.0.find_iter(text).map(|found| (found.pattern().as_usize(), found.range()));
        all.filter(|(_, range)| {
            !text[..range.start].ends_with(char::is_alphanumeric)
                && !text[range.end..].starts_with(char::is_alphanumeric)
        })
    }

    /// A word stays where `replacement` gives `None`.
    pub(super) fn replace<'a>(
        &self,
        text: &str,
        replacement: impl Fn(usize, Range<usize>) -> Option<&'a str>,
    ) -> String {
        let (mut out, mut copied) = (String::new(), 0);
        for (index, range) in self.find(text) {
            if let Some(new) = replacement(index, range.clone()) {
                out.extend([&text[copied..range.start], new]);
                copied = range.end;
            }
        }
        out + &text[copied..]
    }
}
