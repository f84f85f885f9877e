//! Rejoins the long lines that `srun --label` cuts into pieces, each with a label and a line break.

use std::collections::BTreeMap;

use crate::MAX_REPORT_BYTES;

/// srun cuts after this many bytes. The last piece of a line is shorter, without its line break.
const PIECE_BYTES: usize = 1024;

#[derive(Default)]
pub(crate) struct LineJoiner {
    /// The unfinished line of each label.
    partial: BTreeMap<Vec<u8>, Vec<u8>>,
    pub bytes: usize,
}

/// The length of the label in a line such as ` 7: text`.
fn label_length(line: &[u8]) -> Option<usize> {
    let number = line.trim_ascii_start();
    let digits = number.iter().take_while(|byte| byte.is_ascii_digit()).count();
    (digits > 0 && number[digits..].starts_with(b": "))
        .then_some(line.len() - number.len() + digits + 2)
}

impl LineJoiner {
    /// Returns false if more pieces will follow. Otherwise `line` is now the whole line.
    pub(crate) fn join(&mut self, line: &mut Vec<u8>) -> bool {
        let Some(length) = label_length(line) else { return true };
        let (label, text) = line.split_at(length);
        let piece = text.strip_suffix(b"\n").filter(|piece| piece.len() == PIECE_BYTES);
        if piece.is_none() && !self.partial.contains_key(label) {
            return true;
        }
        let (label, mut whole) =
            self.partial.remove_entry(label).unwrap_or_else(|| (label.to_vec(), Vec::new()));
        self.bytes -= whole.len();
        whole.extend_from_slice(piece.unwrap_or(text));
        if piece.is_none() || whole.len() > MAX_REPORT_BYTES {
            *line = [label, whole].concat();
            return true;
        }
        self.bytes += whole.len();
        self.partial.insert(label, whole);
        false
    }

    /// The lines that never ended.
    pub(crate) fn into_rest(self) -> impl Iterator<Item = Vec<u8>> {
        self.partial.into_iter().map(|(label, text)| [label, text].concat())
    }
}
