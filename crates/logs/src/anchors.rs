//! Finds hundreds of phrases in one pass, whatever spaces, quotes and line breaks lie inside them.

use std::collections::BTreeSet;
use std::ops::Range;

use aho_corasick::Anchored;
use aho_corasick::automaton::Automaton;
use aho_corasick::dfa::DFA;

/// Stretches searched side by side. Each step waits for a table lookup, so one alone leaves the
/// processor mostly idle.
const LANES: usize = 4;
/// Enough to hold the longest anchor with its spaces.
const RUN_UP_BYTES: usize = 192;
const ENDS_PHRASE: u32 = 1 << 31;

pub(crate) fn is_ignored(byte: u8) -> bool {
    matches!(byte, b' ' | b'\n' | b'\'' | b'"')
}

pub(crate) fn squeeze(phrase: &str) -> Vec<u8> {
    phrase.bytes().filter(|byte| !is_ignored(*byte)).collect()
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Hit {
    pub start: usize,
    /// The position of the phrase in the list.
    pub anchor: usize,
    pub end: usize,
}

/// An Aho-Corasick automaton, copied into a table in which ignored bytes lead nowhere. A step is
/// then one lookup.
pub(crate) struct Anchors {
    /// Each byte's column. Column 0 is for ignored bytes, and 1 for those in no phrase.
    columns: [u8; 256],
    width: usize,
    /// The offset of the next state's row, with [`ENDS_PHRASE`].
    table: Vec<u32>,
    /// For each state, the position and length of the phrases that end there.
    endings: Vec<Vec<(usize, usize)>>,
}

impl Anchors {
    pub(crate) fn new<'a>(phrases: impl Iterator<Item = &'a str>) -> Self {
        let phrases: Vec<Vec<u8>> =
            phrases.map(|phrase| squeeze(phrase).to_ascii_lowercase()).collect();
        let dfa =
            DFA::builder().prefilter(false).build(&phrases).expect("the anchors fit an automaton");
        let mut alphabet = vec![0];
        alphabet.extend(phrases.iter().flatten().collect::<BTreeSet<_>>());
        let columns = std::array::from_fn(|byte| {
            let column =
                alphabet.iter().position(|known| *known == (byte as u8).to_ascii_lowercase());
            if is_ignored(byte as u8) { 0 } else { 1 + column.unwrap_or(0) as u8 }
        });
        let width = alphabet.len() + 1;
        let mut states = vec![dfa.start_state(Anchored::No).expect("an unanchored automaton")];
        let mut numbers = vec![None; dfa.memory_usage() / size_of::<u32>()];
        numbers[states[0].as_usize()] = Some(0);
        let (mut table, mut endings) = (Vec::new(), Vec::new());
        while let Some(&state) = states.get(endings.len()) {
            table.push(table.len() as u32);
            for &byte in &alphabet {
                let next = dfa.next_state(Anchored::No, state, byte);
                let number = *numbers[next.as_usize()].get_or_insert_with(|| {
                    states.push(next);
                    states.len() as u32 - 1
                });
                table.push(
                    (number * width as u32) | if dfa.is_match(next) { ENDS_PHRASE } else { 0 },
                );
            }
            let count = if dfa.is_match(state) { dfa.match_len(state) } else { 0 };
            let ending = (0..count).map(|index| dfa.match_pattern(state, index));
            endings
                .push(ending.map(|phrase| (phrase.as_usize(), dfa.pattern_len(phrase))).collect());
        }
        Self { columns, width, table, endings }
    }

    /// The hits that start within `range`, in order.
    pub(crate) fn find(&self, text: &[u8], range: Range<usize>) -> Vec<Hit> {
        let stride = range.len().div_ceil(LANES);
        let steps = stride + RUN_UP_BYTES;
        let mut padded = text[range.start..].to_vec();
        padded.resize(LANES * stride + RUN_UP_BYTES, 0);
        let lanes: [&[u8]; LANES] = std::array::from_fn(|lane| &padded[lane * stride..][..steps]);
        let (table, columns) = (self.table.as_slice(), &self.columns);
        let mut rows = [0; LANES];
        let mut hits: [Vec<Hit>; LANES] = Default::default();
        for step in 0..steps {
            let advance = |lane: usize| {
                table[rows[lane] as usize + usize::from(columns[usize::from(lanes[lane][step])])]
            };
            rows = std::array::from_fn(advance);
            if rows.iter().fold(0, |all, row| all | row) & ENDS_PHRASE != 0 {
                for (lane, row) in
                    rows.into_iter().enumerate().filter(|(_, row)| row & ENDS_PHRASE != 0)
                {
                    let start = range.start + lane * stride;
                    let own = start..(start + stride).min(range.end);
                    self.record(
                        text,
                        (row & !ENDS_PHRASE) as usize,
                        start + step + 1,
                        own,
                        &mut hits[lane],
                    );
                }
                rows = rows.map(|row| row & !ENDS_PHRASE);
            }
        }
        let mut hits = hits.concat();
        hits.sort();
        hits
    }

    #[cold]
    fn record(&self, text: &[u8], row: usize, end: usize, own: Range<usize>, hits: &mut Vec<Hit>) {
        for &(anchor, length) in &self.endings[row / self.width] {
            let mut kept = (0..end).rev().filter(|position| !is_ignored(text[*position]));
            let start = kept.nth(length - 1).filter(|start| own.contains(start));
            hits.extend(start.map(|start| Hit { start, anchor, end }));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_each_phrase_once_wherever_the_lanes_divide() {
        let anchors = Anchors::new(["out of memory", "memory"].into_iter());
        for padding in 0..80 {
            let text = format!("{}OUT of me\nmory{}", "x".repeat(padding), "y".repeat(40));
            let hits = anchors.find(text.as_bytes(), 0..text.len());
            let found: Vec<_> = hits.iter().map(|hit| &text[hit.start..hit.end]).collect();
            assert_eq!(found, ["OUT of me\nmory", "me\nmory"]);
        }
    }
}
