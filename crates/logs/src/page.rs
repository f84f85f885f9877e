//! Cuts a stream into overlapping pages of cleaned lines.

use std::io::{self, Read};
use std::ops::Range;

use super::{clean, prefix};

const READ_BYTES: usize = 256 << 10;
/// Longer lines are broken, which loses nothing: matching ignores line breaks.
const MAX_LINE_BYTES: usize = 8 << 10;
/// How much text a parser may count on after its anchor, and before it.
pub(crate) const LOOKAHEAD_BYTES: usize = 16 << 10;
pub(crate) const LOOKBEHIND_BYTES: usize = 512;

#[derive(Clone, Copy)]
pub(crate) struct Line {
    pub start: usize,
    pub end: usize,
    /// Counted in the input, where blank lines still exist.
    pub number: u64,
}

/// Non-blank cleaned lines, each followed by `\n`.
#[derive(Default)]
pub(crate) struct Page {
    pub text: String,
    pub lines: Vec<Line>,
    /// The lines to be parsed. Those around them are context, and belong to other pages.
    pub own: Range<usize>,
}

impl Page {
    fn push(&mut self, text: &str, number: u64) {
        let text = prefix::strip(text).trim_ascii_end();
        if !text.is_empty() {
            let start = self.text.len();
            self.text.push_str(text);
            self.lines.push(Line { start, end: self.text.len(), number });
            self.text.push('\n');
        }
    }

    fn push_raw(&mut self, raw: &[u8], number: u64, scratch: &mut Vec<u8>) {
        if clean::is_clean(raw) {
            return self.push(str::from_utf8(raw).unwrap_or_default(), number);
        }
        scratch.clear();
        clean::clean(raw, scratch);
        for text in str::from_utf8(scratch).unwrap_or_default().split('\n') {
            self.push(text, number);
        }
    }

    /// Ends this page where enough lookahead remains, and returns the start of the next.
    fn turn(&mut self) -> Option<Self> {
        let limit = self.text.len().checked_sub(LOOKAHEAD_BYTES)?;
        self.own.end = self.lines.partition_point(|line| line.end < limit);
        if self.own.end <= self.own.start {
            return None;
        }
        let context = self.lines[self.own.end].start.saturating_sub(LOOKBEHIND_BYTES);
        let first = self.lines.partition_point(|line| line.end < context);
        let offset = self.lines[first].start;
        let shifted =
            |line: &Line| Line { start: line.start - offset, end: line.end - offset, ..*line };
        let mut text = String::with_capacity(self.text.capacity());
        text.push_str(&self.text[offset..]);
        let start = self.own.end - first;
        Some(Self {
            text,
            lines: self.lines[first..].iter().map(shifted).collect(),
            own: start..start,
        })
    }
}

/// Calls `visit` with each page, while another thread reads and cleans the next.
pub(crate) fn for_each(
    mut input: impl Read + Send,
    mut visit: impl FnMut(&Page),
) -> io::Result<()> {
    let side_by_side = std::thread::scope(|scope| {
        let ((sender, pages), input) = (std::sync::mpsc::sync_channel(2), &mut input);
        let reader = std::thread::Builder::new()
            .spawn_scoped(scope, move || paginate(input, |page| drop(sender.send(page))))
            .ok()?;
        pages.into_iter().for_each(|page| visit(&page));
        Some(reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    });
    // The limit on processes may allow no thread.
    side_by_side.unwrap_or_else(|| paginate(input, |page| visit(&page)))
}

fn paginate(mut input: impl Read, mut emit: impl FnMut(Page)) -> io::Result<()> {
    let (mut page, mut raw, mut scratch) = (Page::default(), Vec::new(), Vec::new());
    let mut number = 1;
    loop {
        let read = input.by_ref().take(READ_BYTES as u64).read_to_end(&mut raw);
        let finished = !matches!(read, Ok(READ_BYTES));
        let mut rest = raw.as_slice();
        while let Some(length) = line_length(rest, finished) {
            let (line, after) = rest.split_at(length);
            page.push_raw(line, number, &mut scratch);
            number += u64::from(after.first() == Some(&b'\n'));
            rest = after.strip_prefix(b"\n").or(after.strip_prefix(b"\r")).unwrap_or(after);
        }
        raw.drain(..raw.len() - rest.len());
        if finished {
            page.own.end = page.lines.len();
            emit(page);
            return read.map(drop);
        }
        if let Some(next) = page.turn() {
            emit(std::mem::replace(&mut page, next));
        }
    }
}

/// A carriage return ends a line too: progress bars write whole logs without a line feed.
fn line_length(text: &[u8], finished: bool) -> Option<usize> {
    let head = &text[..text.len().min(MAX_LINE_BYTES)];
    memchr::memchr2(b'\n', b'\r', head).or_else(|| match head.len() {
        MAX_LINE_BYTES => {
            Some(memchr::memrchr(b' ', &head[1..]).map_or(head.len(), |space| space + 1))
        }
        0 => None,
        length => finished.then_some(length),
    })
}
