//! Random damage to a binary or an archive, for property tests.

use proptest::prelude::*;
use proptest::sample::{Index, select};

#[derive(Clone, Debug)]
pub struct Mutation {
    /// Each picks a header, a distance from it, a byte value, and how many bytes to overwrite.
    edits: Vec<(Index, usize, u8, usize)>,
    truncation: Option<Index>,
}

impl Mutation {
    /// `truncated` is the share of cases that are also cut off.
    pub fn strategy(truncated: f64) -> impl Strategy<Value = Self> {
        let value = prop_oneof![select(&[0, 1, 0x7f, 0xff][..]), any::<u8>()];
        let edit = (any::<Index>(), 0..300usize, value, select(&[1, 1, 4, 8][..]));
        (prop::collection::vec(edit, 0..4), prop::option::weighted(truncated, any::<Index>()))
            .prop_map(|(edits, truncation)| Self { edits, truncation })
    }

    /// Most bytes of a binary are code that is never read, so the edits go near its headers.
    pub fn apply(&self, original: &[u8]) -> Vec<u8> {
        let magics = [&b"\x50\xed\x55\xba"[..], b"\x7fELF"];
        let is_header = |at: &usize| magics.iter().any(|magic| original[*at..].starts_with(magic));
        let mut headers = vec![0, original.len().saturating_sub(300)];
        headers.extend((0..original.len()).filter(is_header));
        let mut bytes = original.to_vec();
        for (header, distance, value, length) in &self.edits {
            let edited = bytes.iter_mut().skip(header.get(&headers) + distance).take(*length);
            edited.for_each(|byte| *byte = *value);
        }
        bytes.truncate(self.truncation.map_or(bytes.len(), |cut| cut.index(bytes.len())));
        bytes
    }
}
