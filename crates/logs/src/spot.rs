use gpuwhy_evidence::{Quote, redact};

use super::page::{LOOKAHEAD_BYTES, LOOKBEHIND_BYTES, Line};
use super::prefix::Margin;

const MAX_QUOTE_BYTES: usize = 240;
/// How much of a long line is quoted ahead of the match.
const LEAD_BYTES: usize = 70;

/// A place in the cleaned text: an anchor, or a whole line.
#[derive(Clone, Copy)]
pub(crate) struct Spot<'a> {
    pub source: &'a str,
    pub page: &'a str,
    /// The line in which it starts.
    pub line: Line,
    pub start: usize,
    pub end: usize,
}

/// The first `bytes` of `text`, or a few fewer to end on a character.
pub(crate) fn head(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}

pub(crate) fn tail(text: &str, bytes: usize) -> &str {
    &text[text.ceil_char_boundary(text.len().saturating_sub(bytes))..]
}

impl<'a> Spot<'a> {
    pub(crate) fn text(&self) -> &'a str {
        &self.page[self.start..self.end]
    }

    pub(crate) fn line_text(&self) -> &'a str {
        &self.page[self.line.start..self.line.end]
    }

    /// What precedes it, earlier lines included.
    pub(crate) fn before(&self) -> &'a str {
        tail(&self.page[..self.start], LOOKBEHIND_BYTES)
    }

    pub(crate) fn before_in_line(&self) -> &'a str {
        tail(&self.page[self.line.start..self.start], LOOKBEHIND_BYTES)
    }

    /// What follows it, later lines included.
    pub(crate) fn after(&self) -> &'a str {
        head(&self.page[self.end..], LOOKAHEAD_BYTES)
    }

    /// At most `bytes` of the line in which it ends.
    pub(crate) fn after_in_line(&self, bytes: usize) -> &'a str {
        head(self.after(), bytes).lines().next().unwrap_or_default()
    }

    /// The spot and what follows it.
    pub(crate) fn onward(&self) -> &'a str {
        head(&self.page[self.start..], LOOKAHEAD_BYTES)
    }

    /// The lines after the one in which it ends, for a spot that opens a block.
    pub(crate) fn block_lines(&self, margin: Margin) -> impl Iterator<Item = &'a str> + use<'a> {
        self.after().lines().skip(1).map(move |line| margin.strip(line))
    }

    /// The lines that it touches, shortened around it when they are long.
    pub(crate) fn quote(&self) -> Quote {
        let end = self.end + self.page[self.end..].find('\n').unwrap_or(0);
        // Secrets are masked first, since cutting could part one from the word that marks it.
        let lines = self.page[self.line.start..end].replace('\n', " ");
        let masked = redact::secrets(&lines);
        let mut text = masked.as_ref();
        let (mut opening, mut closing) = ("", "");
        if text.len() > MAX_QUOTE_BYTES {
            let own = self.text().lines().next().unwrap_or_default();
            let position = text.find(head(own, 40)).unwrap_or(0);
            if position > LEAD_BYTES {
                let lead = tail(&text[..position], LEAD_BYTES);
                let lead = lead.split_once(' ').map_or("", |(_, words)| words);
                (opening, text) = ("... ", &text[position - lead.len()..]);
            }
        }
        if text.len() > MAX_QUOTE_BYTES {
            let cut = head(text, MAX_QUOTE_BYTES);
            (text, closing) = (cut.rsplit_once(' ').map_or(cut, |(words, _)| words), " ...");
        }
        self.saying(format!("{opening}{text}{closing}"))
    }

    /// This place, with text that holds nothing secret.
    pub(crate) fn saying(&self, text: String) -> Quote {
        Quote { source: self.source.to_owned(), line: Some(self.line.number), text }
    }
}
