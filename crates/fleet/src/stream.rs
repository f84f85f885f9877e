//! Splits a stream into JSON reports and other lines.
//!
//! A report is on one line, or indented over many. kubectl, srun and pdsh put a prefix before each
//! line, and interleave the lines of different nodes, so each indented report is collected by its
//! prefix. It ends at the first closing brace that is not indented.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, BufRead, Read};
use std::sync::LazyLock;

use memchr::memmem::Finder;

use crate::srun_label::LineJoiner;
use crate::{MAX_REPORT_BYTES, START_MARKER};

const MAX_OPEN: usize = 4096;
const MAX_OPEN_BYTES: usize = 8 * MAX_REPORT_BYTES;
const TOO_MANY: &str = "the interleaved reports are past the limit of 4,096, or of 256 MiB in all; run `gpuwhy fleet --this-node` on the nodes, which prints each report on one line";
const MAX_LABELS: usize = 100_000;
const MAX_PREFIX_BYTES: usize = 512;

/// The name of the node, pod or task in a line's prefix.
pub(crate) type Label = Option<String>;

pub(crate) enum Piece {
    /// It starts like a JSON object. It may be cut short, or longer than a report may be.
    Json(Vec<u8>),
    /// The start marker of this node.
    Started(String),
    /// The last other line under a label. These come at the end of the stream.
    Text(String),
}

/// An indented report whose closing brace has not come yet.
struct OpenReport {
    /// The text before its first brace.
    prefix: Vec<u8>,
    label: Label,
    json: Vec<u8>,
}

pub(crate) struct Splitter<R> {
    input: R,
    /// The most recently extended one is last.
    open: Vec<OpenReport>,
    open_bytes: usize,
    joiner: LineJoiner,
    last_lines: BTreeMap<Label, String>,
    ready: VecDeque<io::Result<(Label, Piece)>>,
    has_ended: bool,
}

/// Splits off the label of `[pod/a/b] text` or of `gpu-7: text`.
fn split_label(line: &str) -> (Label, &str) {
    let line = line.trim_start();
    // pdsh's own messages look like `pdsh@login: gpu-7: text`.
    let from_pdsh = line.strip_prefix("pdsh@").and_then(|rest| rest.split_once(": "));
    let line = from_pdsh.map_or(line, |(_, message)| message);
    let is_host = |label: &str| {
        label.contains(|c: char| c.is_ascii_digit())
            && label.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    let found = match line.starts_with("[pod/") {
        true => line[1..].split_once("] "),
        false => line.split_once(": ").filter(|(label, _)| is_host(label)),
    };
    found.map_or((None, line), |(label, rest)| (Some(label.to_owned()), rest))
}

impl<R: BufRead> Splitter<R> {
    pub(crate) fn new(input: R) -> Self {
        let (open, joiner, last_lines, ready) = Default::default();
        Self { input, open, open_bytes: 0, joiner, last_lines, ready, has_ended: false }
    }

    fn close(&mut self, index: usize) {
        let OpenReport { label, json, .. } = self.open.remove(index);
        self.open_bytes -= json.len();
        self.ready.push_back(Ok((label, Piece::Json(json))));
    }

    /// Adds a line to the open report with its prefix, if it belongs there.
    fn add_line(&mut self, line: &[u8]) {
        let Some(index) = self.open.iter().rposition(|open| line.starts_with(&open.prefix)) else {
            return self.add_new(line);
        };
        let rest = &line[self.open[index].prefix.len()..];
        let (added, is_last) = match rest.first() {
            Some(b'}') => (&rest[..1], true),
            Some(b' ' | b'\t' | b'"' | b']' | b'\r' | b'\n') => (rest, false),
            // The open report was cut short, and the next one starts.
            Some(b'{') => {
                self.close(index);
                return self.add_new(line);
            }
            _ => return self.add_new(line),
        };
        self.open[index].json.extend_from_slice(added);
        self.open_bytes += added.len();
        if is_last || self.open[index].json.len() > MAX_REPORT_BYTES {
            self.close(index);
        } else {
            let last = self.open.len() - 1;
            self.open.swap(index, last);
        }
        // cat joins files like this if they lack a final line break.
        if rest.starts_with(b"}{") {
            self.add_new(&rest[1..]);
        }
    }

    /// Handles a line that is not part of an open report.
    fn add_new(&mut self, line: &[u8]) {
        let brace = memchr::memchr(b'{', &line[..line.len().min(MAX_PREFIX_BYTES)]);
        if let Some((prefix, json)) = brace.map(|index| line.split_at(index))
            && matches!(json[1..].trim_ascii_start().first(), None | Some(b'"'))
        {
            return self.add_json(prefix, json);
        }
        let text = String::from_utf8_lossy(&line[..line.len().min(2 * MAX_PREFIX_BYTES)]);
        let (label, text) = split_label(text.trim_end());
        if let Some((_, node)) = text.split_once(START_MARKER) {
            self.ready.push_back(Ok((label, Piece::Started(node.to_owned()))));
        } else if text.len() > 1 && self.last_lines.len() < MAX_LABELS {
            self.last_lines.insert(label, text.to_owned());
        }
    }

    fn add_json(&mut self, prefix: &[u8], json: &[u8]) {
        let (label, _) = split_label(&String::from_utf8_lossy(prefix));
        let trimmed = json.trim_ascii_end();
        // A line that ends in `},` is a whole element of an array.
        let continues = trimmed == b"{" || trimmed.ends_with(b",") && !trimmed.ends_with(b"},");
        if !continues || json.len() > MAX_REPORT_BYTES {
            return self.ready.push_back(Ok((label, Piece::Json(json.to_vec()))));
        }
        // Make room. One without a label is probably just a log line that ends in a brace.
        if self.open.len() == MAX_OPEN
            && let Some(index) = self.open.iter().position(|open| open.label.is_none())
        {
            self.close(index);
        }
        self.open_bytes += json.len();
        self.open.push(OpenReport { prefix: prefix.to_vec(), label, json: json.to_vec() });
    }

    /// A fast path for a plain indented report: it takes all buffered lines up to the next one that
    /// starts with a brace. Handling them one by one would take as long as parsing the JSON.
    fn take_indented_lines(&mut self) -> io::Result<()> {
        static BRACES: LazyLock<[Finder; 2]> = LazyLock::new(|| [b"\n}", b"\n{"].map(Finder::new));
        if let [open] = self.open.as_mut_slice()
            && open.prefix.is_empty()
            && open.json.len() <= MAX_REPORT_BYTES
            && let buffer @ [b' ', ..] = self.input.fill_buf()?
        {
            let mut end = memchr::memrchr(b'\n', buffer).map_or(0, |index| index + 1);
            for brace in &*BRACES {
                end = brace.find(&buffer[..end]).map_or(end, |index| index + 1);
            }
            open.json.extend_from_slice(&buffer[..end]);
            self.open_bytes += end;
            self.input.consume(end);
        }
        Ok(())
    }

    /// Reads and handles one line. Returns false at the end of the input.
    fn read_line(&mut self, line: &mut Vec<u8>) -> io::Result<bool> {
        self.take_indented_lines()?;
        line.clear();
        // Of an overlong line, keep only enough to see that it is too long.
        let limit = MAX_REPORT_BYTES + MAX_PREFIX_BYTES;
        let length = self.input.by_ref().take(limit as u64).read_until(b'\n', line)?;
        if length == limit && !line.ends_with(b"\n") {
            self.input.skip_until(b'\n')?;
        }
        if length > 0 && self.joiner.join(line) {
            self.add_line(line);
        }
        if self.open.len() > MAX_OPEN || self.open_bytes + self.joiner.bytes > MAX_OPEN_BYTES {
            // Drop the partial reports. They would look damaged, and their nodes are not at fault.
            (self.open, self.open_bytes, self.joiner, self.last_lines) = Default::default();
            return Err(io::Error::other(TOO_MANY));
        }
        Ok(length > 0)
    }

    fn end(&mut self, error: Option<io::Error>) {
        self.has_ended = true;
        std::mem::take(&mut self.joiner).into_rest().for_each(|line| self.add_line(&line));
        self.ready.extend(self.open.drain(..).map(|open| Ok((open.label, Piece::Json(open.json)))));
        let lines = std::mem::take(&mut self.last_lines).into_iter();
        self.ready.extend(lines.map(|(label, line)| Ok((label, Piece::Text(line)))));
        self.ready.extend(error.map(Err));
    }
}

impl<R: BufRead> Iterator for Splitter<R> {
    type Item = io::Result<(Label, Piece)>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut line = Vec::new();
        while self.ready.is_empty() && !self.has_ended {
            match self.read_line(&mut line) {
                Ok(true) => {}
                last => self.end(last.err()),
            }
        }
        self.ready.pop_front()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    fn values(text: &str) -> Vec<(Option<String>, Value)> {
        let json = |piece: io::Result<(Label, Piece)>| match piece.unwrap() {
            (label, Piece::Json(bytes)) => {
                Some((label, serde_json::from_slice(&bytes).unwrap_or_default()))
            }
            _ => None,
        };
        Splitter::new(text.as_bytes()).filter_map(json).collect()
    }

    proptest! {
        #[test]
        fn interleaved_reports_come_out_whole(turns in prop::collection::vec(0..3usize, 0..40), text in "[a{}\"\n ]{0,8}") {
            let value = json!({ "a": { "b": [text] }, "c": [{ "d": 1 }] });
            let (pretty, compact) = (format!("noise\n{value:#}"), value.to_string());
            let mut nodes = [pretty.lines(), pretty.lines(), compact.lines()];
            let (labels, mut stream) = (["n1: ", "n11: ", "[pod/p/c] "], String::new());
            for node in turns.into_iter().chain((0..60).map(|turn| turn % 3)) {
                stream.extend(nodes[node].next().map(|line| format!("{}{line}\r\n", labels[node])));
            }
            let mut found = values(&stream);
            found.sort_by(|a, b| a.0.cmp(&b.0));
            prop_assert_eq!(found, ["n1", "n11", "pod/p/c"].map(|label| (Some(label.to_owned()), value.clone())));
        }

        #[test]
        fn lines_that_srun_has_cut_are_joined(lengths in [1000..1030usize, 2030..2050]) {
            let reports = lengths.map(|length| json!({ "a": "}".repeat(length) }));
            let lines = reports.each_ref().map(|report| format!("{report}\n"));
            let mut tasks = lines.each_ref().map(|line| line.as_bytes().chunks(1024));
            let mut stream = String::new();
            for (task, label) in [(0, " 9"), (1, "10")].repeat(3) {
                let piece = tasks[task].next().map(|piece| String::from_utf8_lossy(piece));
                stream.extend(piece.map(|piece| format!("{label}: {}\n", piece.trim_end())));
            }
            let [short, long] = reports;
            prop_assert_eq!(values(&stream), [(Some("9".to_owned()), short), (Some("10".to_owned()), long)]);
        }

        #[test]
        fn a_report_that_is_cut_short_does_not_spoil_the_next(cut in 1..60usize, is_pretty: bool) {
            let value = json!({ "alpha": { "beta": ["gamma", "delta"] }, "epsilon": [{ "zeta": 1 }] });
            let whole = if is_pretty { format!("{value:#}") } else { value.to_string() };
            let found = values(&format!("{}\n{whole}\n{whole}", &whole[..cut.min(whole.len() - 1)]));
            prop_assert_eq!(found.iter().filter(|(_, parsed)| *parsed == value).count(), 2);
        }
    }
}
