//! `srun --label` cuts a long line into pieces, and gives each a label and a line break.

use std::collections::BTreeMap;

use super::MAX_REPORT_BYTES;

/// Slurm's messages have this size. A piece that ends a line has the line's own break within it.
const PIECE_BYTES: usize = 1024;

/// The lines that have begun, by their tasks' labels.
#[derive(Default)]
pub(crate) struct CutLines {
    begun: BTreeMap<Vec<u8>, Vec<u8>>,
    pub bytes: usize,
}

/// Of ` 7: text`.
fn label_length(line: &[u8]) -> Option<usize> {
    let number = line.trim_ascii_start();
    let digits = number.iter().take_while(|byte| byte.is_ascii_digit()).count();
    (digits > 0 && number[digits..].starts_with(b": "))
        .then_some(line.len() - number.len() + digits + 2)
}

impl CutLines {
    /// Keeps a piece that more will follow, or else makes `line` whole and returns true.
    pub(crate) fn join(&mut self, line: &mut Vec<u8>) -> bool {
        let Some(length) = label_length(line) else { return true };
        let (label, text) = line.split_at(length);
        let piece = text.strip_suffix(b"\n").filter(|piece| piece.len() == PIECE_BYTES);
        if piece.is_none() && !self.begun.contains_key(label) {
            return true;
        }
        let (label, mut whole) =
            self.begun.remove_entry(label).unwrap_or_else(|| (label.to_vec(), Vec::new()));
        self.bytes -= whole.len();
        whole.extend_from_slice(piece.unwrap_or(text));
        if piece.is_none() || whole.len() > MAX_REPORT_BYTES {
            *line = [label, whole].concat();
            return true;
        }
        self.bytes += whole.len();
        self.begun.insert(label, whole);
        false
    }

    /// Those that never ended.
    pub(crate) fn into_rest(self) -> impl Iterator<Item = Vec<u8>> {
        self.begun.into_iter().map(|(label, text)| [label, text].concat())
    }
}
