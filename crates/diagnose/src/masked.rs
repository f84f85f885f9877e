//! Makes masked commands comparable: an argument reads the same on two sides unless it is known
//! to differ.

use std::collections::BTreeMap;

use gpuwhy_evidence::Evidence;
use gpuwhy_evidence::redact::{MASK, Masker};

struct Side<'a> {
    words: &'a [String],
    /// With its paths masked too, since a path may exist for one run and not for another.
    shapes: Vec<String>,
    key_id: Option<&'a String>,
    digests: &'a [String],
}

impl<'a> Side<'a> {
    /// The commands of `compare --run` have been numbered already.
    fn of(evidence: &'a Evidence) -> Option<Self> {
        let is_script = evidence.repeats.as_ref().is_some_and(|repeats| repeats.template.is_some());
        let (words, masking) =
            (evidence.command().filter(|_| !is_script)?, evidence.masking.as_ref());
        let hide = &mut |_: &str| MASK.to_owned();
        Some(Self {
            words,
            shapes: Masker { exists: &|_| false, hide, placeholders: &[] }.arguments(words),
            key_id: masking.and_then(|masking| masking.key_id.as_ref()),
            digests: masking.map_or(&[], |masking| &masking.digests),
        })
    }

    /// `None` if masking hides it.
    fn has_same_word(&self, other: &Self, at: usize) -> Option<bool> {
        let (own, theirs) = (&self.words[at], &other.words[at]);
        let digests = self.digests.get(at).zip(other.digests.get(at));
        match digests.filter(|_| self.key_id == other.key_id) {
            Some((own, theirs)) => Some(own == theirs),
            None if !own.contains(MASK) && !theirs.contains(MASK) => Some(own == theirs),
            None => (self.shapes[at] != other.shapes[at]).then_some(false),
        }
    }
}

/// The words of each side's job. Masked ones that differ are numbered, as `[masked]2`.
pub(crate) fn commands(all: &[&Evidence]) -> Vec<Option<Vec<String>>> {
    let sides: Vec<Option<Side>> = all.iter().map(|evidence| Side::of(evidence)).collect();
    let mut shown: Vec<_> = sides.iter().map(|side| side.as_ref().map(|_| Vec::new())).collect();
    let mut by_length = BTreeMap::<usize, Vec<(&Side, &mut Vec<String>)>>::new();
    for (side, words) in sides.iter().flatten().zip(shown.iter_mut().flatten()) {
        by_length.entry(side.words.len()).or_default().push((side, words));
    }
    for (length, mut peers) in by_length {
        (0..length).for_each(|at| add_word(&mut peers, at));
    }
    shown
}

/// Each side shows the word of the first side from which it is not known to differ.
fn add_word(peers: &mut [(&Side, &mut Vec<String>)], at: usize) {
    let (mut firsts, mut positions) = (Vec::<&Side>::new(), Vec::new());
    for (side, _) in peers.iter() {
        let known = firsts.iter().position(|first| first.has_same_word(side, at) != Some(false));
        positions.push(known.unwrap_or(firsts.len()));
        firsts.extend(known.is_none().then_some(*side));
    }
    for ((_, words), position) in peers.iter_mut().zip(positions) {
        let word = &firsts[position].words[at];
        let is_ambiguous = firsts.iter().filter(|first| first.words[at] == *word).count() > 1;
        words.push(if is_ambiguous { format!("{word}{}", position + 1) } else { word.clone() });
    }
}

/// Whether two commands could differ in a masked argument without its showing.
pub(crate) fn may_differ_unseen(a: &Evidence, b: &Evidence) -> bool {
    Side::of(a).zip(Side::of(b)).is_some_and(|(a, b)| {
        a.words.len() == b.words.len()
            && (0..a.words.len()).any(|at| a.has_same_word(&b, at).is_none())
    })
}
