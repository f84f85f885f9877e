//! Hands each anchor and each line to the parser that wants it.

use std::sync::LazyLock;

use gpuwhy_evidence::ErrorCode;

use super::anchors::Anchors;
use super::errors;
use super::formats::{self, Parser};
use super::messages::{self, Row};
use super::page::Page;
use super::sink::Sink;
use super::spot::Spot;
use gpuwhy_evidence::Snapshots;

enum Target {
    Row(&'static Row),
    Error(&'static ErrorCode, errors::Spelling),
    /// A parser's position in [`formats::all`], and its phrase.
    Parser(usize, &'static str),
}

static INDEX: LazyLock<(Anchors, Vec<Target>)> = LazyLock::new(|| {
    let rows = messages::rows().iter().map(|row| (row.pattern.anchor(), Target::Row(row)));
    let errors =
        errors::phrases().map(|(phrase, code, spelling)| (phrase, Target::Error(code, spelling)));
    let parsers = formats::all().into_iter().enumerate().flat_map(|(index, parser)| {
        parser.anchors().into_iter().map(move |phrase| (phrase, Target::Parser(index, phrase)))
    });
    let (phrases, targets): (Vec<_>, Vec<_>) = rows.chain(errors).chain(parsers).unzip();
    (Anchors::new(phrases.into_iter()), targets)
});

pub(crate) struct Scanner<'a> {
    source: &'a str,
    sink: Sink<'a>,
    parsers: Vec<Box<dyn Parser>>,
    /// The parsers that are inside a block, and so see every line.
    following: Vec<usize>,
}

impl<'a> Scanner<'a> {
    pub(crate) fn new(source: &'a str, snapshots: &'a mut Snapshots) -> Self {
        Self { source, sink: Sink::new(snapshots), parsers: formats::all(), following: Vec::new() }
    }

    pub(crate) fn scan(&mut self, page: &Page) {
        let lines = &page.lines[page.own.clone()];
        let (Some(first), Some(last)) = (lines.first(), lines.last()) else { return };
        let (anchors, targets) = &*INDEX;
        let mut hits =
            anchors.find(page.text.as_bytes(), first.start..last.end).into_iter().peekable();
        for &line in lines {
            let whole = Spot {
                source: self.source,
                page: &page.text,
                line,
                start: line.start,
                end: line.end,
            };
            while let Some(hit) = hits.next_if(|hit| hit.start < line.end) {
                self.dispatch(
                    &targets[hit.anchor],
                    Spot { start: hit.start, end: hit.end, ..whole },
                );
            }
            self.following.retain(|&index| {
                let more = self.parsers[index].line(whole, &mut self.sink);
                if !more {
                    self.parsers[index].flush(&mut self.sink);
                }
                more
            });
        }
    }

    fn dispatch(&mut self, target: &Target, spot: Spot) {
        match *target {
            Target::Row(row) if row.is_exhausted(&mut self.sink) => {}
            Target::Error(code, spelling) => errors::record(code, spelling, spot, &mut self.sink),
            Target::Row(row) => {
                let Some(found) = row.pattern.find(spot) else { return };
                if found.field("driver").is_some() {
                    // What is half read belongs to the report before this banner.
                    self.flush();
                }
                row.record(&found, &mut self.sink);
            }
            Target::Parser(index, phrase) => {
                let follow = self.parsers[index].anchor(phrase, spot, &mut self.sink);
                if follow && !self.following.contains(&index) {
                    self.following.push(index);
                }
            }
        }
    }

    fn flush(&mut self) {
        self.following.iter().for_each(|&index| self.parsers[index].flush(&mut self.sink));
    }

    pub(crate) fn finish(mut self) {
        self.flush();
        self.sink.end_piece();
    }
}
