//! Cuts a stream into reports, whether each is on one line or on many, and whatever kubectl, srun
//! or pdsh has put before each line.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, BufRead, Read};
use std::sync::LazyLock;

use memchr::memmem::Finder;

use super::cut_lines::CutLines;
use super::{GREETING, MAX_REPORT_BYTES};

/// Reports whose lines can be interleaved.
const MAX_OPEN: usize = 4096;
const MAX_OPEN_BYTES: usize = 8 * MAX_REPORT_BYTES;
const TOO_MANY: &str = "the reports whose lines are interleaved are past the limit of 4,096, or of 256 MiB in all; those of `gpuwhy fleet --this-node` have one line each";
const MAX_LABELS: usize = 100_000;
const MAX_PREFIX_BYTES: usize = 512;
/// A report names its node within this much.
pub(crate) const START_BYTES: usize = 4096;

#[derive(Debug, PartialEq)]
pub(crate) enum Piece {
    /// It starts as JSON does, and may be cut short.
    Json {
        label: Option<String>,
        bytes: Vec<u8>,
    },
    TooLong {
        label: Option<String>,
        start: Vec<u8>,
    },
    Greeting {
        label: Option<String>,
        node: String,
    },
    /// The last other line under a label, or under none. These come at the end.
    Text {
        label: Option<String>,
        line: String,
    },
}

struct Open {
    /// What stood before its first brace.
    prefix: Vec<u8>,
    label: Option<String>,
    bytes: Vec<u8>,
}

pub(crate) struct Splitter<R> {
    input: R,
    line: Vec<u8>,
    /// The one that was last added to is last.
    open: Vec<Open>,
    open_bytes: usize,
    cut: CutLines,
    texts: BTreeMap<Option<String>, String>,
    ready: VecDeque<io::Result<Piece>>,
    has_ended: bool,
}

/// `pod/a/b` of `[pod/a/b] text`, and `gpu-7` of `gpu-7: text`; then the text.
fn labelled(line: &str) -> (Option<String>, &str) {
    let line = line.trim_start();
    let of_pod =
        || line.strip_prefix('[')?.split_once("] ").filter(|(label, _)| label.starts_with("pod/"));
    // pdsh's own words about a node.
    let line =
        line.strip_prefix("pdsh@").and_then(|rest| rest.split_once(": ")).map_or(line, |own| own.1);
    let is_name = |label: &str| {
        label.contains(|c: char| c.is_ascii_digit())
            && label.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    let found = of_pod().or_else(|| line.split_once(": ").filter(|(label, _)| is_name(label)));
    found.map_or((None, line), |(label, rest)| (Some(label.to_owned()), rest))
}

fn piece(Open { label, bytes, .. }: Open) -> io::Result<Piece> {
    Ok(match bytes.len() {
        ..=MAX_REPORT_BYTES => Piece::Json { label, bytes },
        _ => Piece::TooLong { label, start: bytes[..START_BYTES].to_vec() },
    })
}

impl<R: BufRead> Splitter<R> {
    pub(crate) fn new(input: R) -> Self {
        let (line, open, cut, texts, ready) = Default::default();
        Self { input, line, open, open_bytes: 0, cut, texts, ready, has_ended: false }
    }

    fn close(&mut self, position: usize) {
        let open = self.open.remove(position);
        self.open_bytes -= open.bytes.len();
        self.ready.push_back(piece(open));
    }

    /// Returns what is left of the line for a report that is not open yet.
    fn go_on<'a>(&mut self, line: &'a [u8]) -> Option<&'a [u8]> {
        let Some(position) = self.open.iter().rposition(|own| line.starts_with(&own.prefix)) else {
            return Some(line);
        };
        let rest = &line[self.open[position].prefix.len()..];
        // Whatever is inside a report is indented, or a key.
        if !matches!(rest.first(), Some(b' ' | b'\t' | b'"' | b'}' | b']' | b'\r' | b'\n')) {
            // Another node's line is no end of one without a prefix, unless it starts a report.
            if rest.first() == Some(&b'{') {
                self.close(position);
            }
            return Some(line);
        }
        let is_end = rest.first() == Some(&b'}');
        let added = if is_end { &rest[..1] } else { rest };
        self.open[position].bytes.extend_from_slice(added);
        self.open_bytes += added.len();
        if is_end || self.open[position].bytes.len() > MAX_REPORT_BYTES {
            self.close(position);
        } else {
            let last = self.open.len() - 1;
            self.open.swap(position, last);
        }
        // Files without a last line break, joined by cat.
        (is_end && rest.get(1) == Some(&b'{')).then(|| &rest[1..])
    }

    fn start(&mut self, line: &[u8]) {
        let brace = memchr::memchr(b'{', &line[..line.len().min(MAX_PREFIX_BYTES)]);
        let opens =
            |at: &usize| matches!(line[at + 1..].trim_ascii_start().first(), None | Some(b'"'));
        if let Some((prefix, rest)) = brace.filter(opens).map(|at| line.split_at(at)) {
            let label = labelled(&String::from_utf8_lossy(prefix)).0;
            let open = Open { prefix: prefix.to_vec(), label, bytes: rest.to_vec() };
            if rest.trim_ascii_end().len() > 1 && !rest.trim_ascii_end().ends_with(b",")
                || rest.trim_ascii_end().ends_with(b"},")
                || rest.len() > MAX_REPORT_BYTES
            {
                return self.ready.push_back(piece(open));
            }
            // Any log has lines that end in a brace, but not under a node's label.
            if self.open.len() == MAX_OPEN
                && let Some(position) = self.open.iter().position(|own| own.label.is_none())
            {
                self.close(position);
            }
            self.open_bytes += rest.len();
            return self.open.push(open);
        }
        let text = String::from_utf8_lossy(&line[..line.len().min(2 * MAX_PREFIX_BYTES)]);
        let (label, rest) = labelled(text.trim_end());
        match rest.split_once(GREETING) {
            Some((_, node)) => {
                self.ready.push_back(Ok(Piece::Greeting { label, node: node.to_owned() }))
            }
            None if rest.len() < 2 || self.texts.len() >= MAX_LABELS => {}
            None => drop(self.texts.insert(label, rest.to_owned())),
        }
    }

    /// Most of an indented report needs no look at each line, which would take as long as parsing.
    fn take_indented_lines(&mut self) {
        static ENDS: LazyLock<[Finder; 2]> = LazyLock::new(|| [b"\n}", b"\n{"].map(Finder::new));
        let [open] = self.open.as_mut_slice() else { return };
        if !open.prefix.is_empty() || open.bytes.len() > MAX_REPORT_BYTES {
            return;
        }
        match self.input.fill_buf() {
            Ok(buffer @ [b' ', ..]) => {
                let whole = memchr::memrchr(b'\n', buffer).map_or(0, |at| at + 1);
                let length = ENDS
                    .iter()
                    .fold(whole, |end, own| own.find(&buffer[..end]).map_or(end, |at| at + 1));
                open.bytes.extend_from_slice(&buffer[..length]);
                self.open_bytes += length;
                self.input.consume(length);
            }
            Ok(_) => {}
            Err(error) => self.end(Some(error)),
        }
    }

    fn add(&mut self, line: &[u8]) {
        if let Some(rest) = self.go_on(line) {
            self.start(rest);
        }
    }

    /// Of a line that is too long for a report, it keeps enough to show that.
    fn read_line(&mut self, line: &mut Vec<u8>) -> io::Result<usize> {
        let most = MAX_REPORT_BYTES + MAX_PREFIX_BYTES;
        line.clear();
        if self.input.by_ref().take(most as u64).read_until(b'\n', line)? == most
            && !line.ends_with(b"\n")
        {
            self.input.skip_until(b'\n')?;
        }
        Ok(line.len())
    }

    fn end(&mut self, error: Option<io::Error>) {
        self.has_ended = true;
        std::mem::take(&mut self.cut).into_rest().for_each(|line| self.add(&line));
        self.ready.extend(self.open.drain(..).map(piece));
        let texts = std::mem::take(&mut self.texts);
        self.ready.extend(texts.into_iter().map(|(label, line)| Ok(Piece::Text { label, line })));
        self.ready.extend(error.map(Err));
    }
}

impl<R: BufRead> Iterator for Splitter<R> {
    type Item = io::Result<Piece>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut line = std::mem::take(&mut self.line);
        while self.ready.is_empty() && !self.has_ended {
            self.take_indented_lines();
            match self.read_line(&mut line) {
                Ok(0) => self.end(None),
                Ok(_) if self.cut.join(&mut line) => self.add(&line),
                Ok(_) => {}
                Err(error) => self.end(Some(error)),
            }
            if self.open.len() > MAX_OPEN || self.open_bytes + self.cut.bytes > MAX_OPEN_BYTES {
                // As pieces they would look damaged, and their nodes are not at fault.
                (self.open, self.open_bytes, self.cut, self.texts) = Default::default();
                self.end(Some(io::Error::other(TOO_MANY)));
            }
        }
        self.line = line;
        self.ready.pop_front()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use serde_json::{Value, json};

    fn values(text: &str) -> Vec<(Option<String>, Value)> {
        let json = |piece: io::Result<Piece>| match piece.unwrap() {
            Piece::Json { label, bytes } => {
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
        fn a_report_that_is_cut_short_does_not_cost_the_next(cut in 1..60usize, is_pretty: bool) {
            let value = json!({ "alpha": { "beta": ["gamma", "delta"] }, "epsilon": [{ "zeta": 1 }] });
            let whole = if is_pretty { format!("{value:#}") } else { value.to_string() };
            let found = values(&format!("{}\n{whole}\n{whole}", &whole[..cut.min(whole.len() - 1)]));
            prop_assert_eq!(found.iter().filter(|(_, own)| *own == value).count(), 2);
        }
    }
}
