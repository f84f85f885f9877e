//! Makes masked commands comparable: an argument reads the same on two sides unless it is known
//! to differ.

use std::collections::HashMap;

use gpuwhy_evidence::Evidence;
use gpuwhy_evidence::redact::{MASK, Masker};

/// What finds an argument again in a command with other flags: the flag before it, its form when
/// masked, and how many such came earlier.
type Place = (String, String, usize);

struct Argument<'a> {
    word: &'a String,
    place: Place,
    /// The key's id, and the digest.
    digest: Option<(&'a String, &'a String)>,
}

impl Argument<'_> {
    /// `None` if masking hides it.
    fn is_same(&self, other: &Self) -> Option<bool> {
        match self.digest.zip(other.digest) {
            Some((own, theirs)) if own.0 == theirs.0 => Some(own == theirs),
            _ if self.is_masked() || other.is_masked() => None,
            _ => Some(self.word == other.word),
        }
    }

    fn is_masked(&self) -> bool {
        self.word.contains(MASK)
    }
}

/// The commands of `compare --run` have been numbered already.
fn arguments(evidence: &Evidence) -> Option<Vec<Argument<'_>>> {
    let is_script = evidence.repeats.as_ref().is_some_and(|repeats| repeats.template.is_some());
    let (words, masking) = (evidence.command().filter(|_| !is_script)?, evidence.masking.as_ref());
    // Paths are masked too, since one may exist for one run and not for another.
    let hide = &mut |_: &str| MASK.to_owned();
    let forms = Masker { exists: &|_| false, hide, placeholders: &[] }.arguments(words);
    let mut counts = HashMap::new();
    let argument = |(at, word)| {
        let (earlier, form): (&[String], &String) = (&forms[..at], &forms[at]);
        let is_its_flag =
            |flag: &&String| form == MASK && flag.starts_with('-') && !flag.contains('=');
        let flag = earlier.last().filter(is_its_flag).cloned().unwrap_or_default();
        let count = counts.entry((flag.clone(), form)).or_insert(0);
        *count += 1;
        let digest = masking.and_then(|own| own.key_id.as_ref().zip(own.digests.get(at)));
        Argument { word, place: (flag, form.clone(), *count), digest }
    };
    Some(words.iter().enumerate().map(argument).collect())
}

/// The words of each side's job. Masked ones that differ are numbered, as `[masked]2`.
pub(crate) fn commands(all: &[&Evidence]) -> Vec<Option<Vec<String>>> {
    let sides: Vec<_> = all.iter().map(|evidence| arguments(evidence)).collect();
    let mut distinct = HashMap::<&Place, Vec<&Argument>>::new();
    for own in sides.iter().flatten().flatten() {
        let known = distinct.entry(&own.place).or_default();
        if known.iter().all(|other| other.is_same(own) == Some(false)) {
            known.push(own);
        }
    }
    // Each side shows the word of the first side from which it is not known to differ.
    let shown = |own: &Argument| {
        let known = &distinct[&own.place];
        let position = known.iter().position(|other| other.is_same(own) != Some(false));
        let (position, word) = position.map_or((0, own.word), |at| (at, known[at].word));
        let is_ambiguous = known.iter().filter(|other| other.word == word).count() > 1;
        if is_ambiguous { format!("{word}{}", position + 1) } else { word.clone() }
    };
    sides.iter().map(|side| Some(side.as_ref()?.iter().map(shown).collect())).collect()
}

/// Whether two commands could differ in a masked argument without its showing.
pub(crate) fn may_differ_unseen(a: &Evidence, b: &Evidence) -> bool {
    let Some((a, b)) = arguments(a).zip(arguments(b)) else { return false };
    let mut theirs: HashMap<_, _> = b.iter().map(|own| (&own.place, own)).collect();
    let mut moved = Vec::new();
    for own in &a {
        match theirs.remove(&own.place) {
            Some(other) if other.is_same(own).is_none() => return true,
            Some(_) => {}
            None => moved.extend(own.is_masked().then_some(own.digest)),
        }
    }
    // A new switch before a value gives that another place.
    let others = b.iter().filter(|own| own.is_masked() && theirs.contains_key(&own.place));
    let others: Vec<_> = others.map(|own| own.digest).collect();
    !moved.is_empty() && !others.is_empty() && (moved != others || moved.contains(&None))
}
