//! Compares commands whose private arguments were replaced by `[masked]`. A report keeps a keyed
//! digest of each argument, so two reports made with one key still show whether it differs. An
//! argument reads the same on two sides unless it is known to differ.

use std::collections::HashMap;

use gpuwhy_evidence::Evidence;
use gpuwhy_evidence::redact::{MASK, Masker};

/// Identifies an argument across commands with different flags: the flag before it, its masked
/// form, and its number among the arguments with that flag and form.
type Slot = (String, String, usize);

struct Argument<'a> {
    word: &'a String,
    slot: Slot,
    /// The key's id, and the digest.
    digest: Option<(&'a String, &'a String)>,
}

impl Argument<'_> {
    /// `None` if masking hides the answer.
    fn is_same(&self, other: &Self) -> Option<bool> {
        match self.digest.zip(other.digest) {
            Some(((key, a), (other_key, b))) if key == other_key => Some(a == b),
            _ if self.is_masked() || other.is_masked() => None,
            _ => Some(self.word == other.word),
        }
    }

    fn is_masked(&self) -> bool {
        self.word.contains(MASK)
    }
}

/// `None` for the commands of `compare --run`, whose masked words are numbered already.
fn arguments(evidence: &Evidence) -> Option<Vec<Argument<'_>>> {
    let is_script = evidence.repeats.as_ref().is_some_and(|repeats| repeats.template.is_some());
    let (words, masking) = (evidence.command().filter(|_| !is_script)?, evidence.masking.as_ref());
    // Every path counts as masked here, since it may exist for one run and not for another.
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
        let digest = masking.and_then(|mask| mask.key_id.as_ref().zip(mask.digests.get(at)));
        Argument { word, slot: (flag, form.clone(), *count), digest }
    };
    Some(words.iter().enumerate().map(argument).collect())
}

/// The words of each side's job. Masked ones that differ are numbered, as `[masked]2`.
pub(crate) fn commands(all: &[&Evidence]) -> Vec<Option<Vec<String>>> {
    let sides: Vec<_> = all.iter().map(|evidence| arguments(evidence)).collect();
    let mut distinct = HashMap::<&Slot, Vec<&Argument>>::new();
    for argument in sides.iter().flatten().flatten() {
        let known = distinct.entry(&argument.slot).or_default();
        if known.iter().all(|other| other.is_same(argument) == Some(false)) {
            known.push(argument);
        }
    }
    // Each side shows the word of the first side from which it is not known to differ.
    let shown = |argument: &Argument| {
        let known = &distinct[&argument.slot];
        let position = known.iter().position(|other| other.is_same(argument) != Some(false));
        let (position, word) = position.map_or((0, argument.word), |at| (at, known[at].word));
        let is_ambiguous = known.iter().filter(|other| other.word == word).count() > 1;
        if is_ambiguous { format!("{word}{}", position + 1) } else { word.clone() }
    };
    sides.iter().map(|side| Some(side.as_ref()?.iter().map(shown).collect())).collect()
}

/// Whether two commands could differ in a masked argument without its showing.
pub(crate) fn may_differ_unseen(a: &Evidence, b: &Evidence) -> bool {
    let Some((a, b)) = arguments(a).zip(arguments(b)) else { return false };
    let mut unmatched: HashMap<_, _> = b.iter().map(|other| (&other.slot, other)).collect();
    let mut moved = Vec::new();
    for argument in &a {
        match unmatched.remove(&argument.slot) {
            Some(other) if other.is_same(argument).is_none() => return true,
            Some(_) => {}
            None => moved.extend(argument.is_masked().then_some(argument.digest)),
        }
    }
    // A flag added before a value changes that value's `Slot`, so compare the unmatched ones too.
    let others = b.iter().filter(|other| other.is_masked() && unmatched.contains_key(&other.slot));
    let others: Vec<_> = others.map(|argument| argument.digest).collect();
    !moved.is_empty() && !others.is_empty() && (moved != others || moved.contains(&None))
}
