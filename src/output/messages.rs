//! Printing, and errors for people to read.

use std::io::{self, IsTerminal, Write};

use anyhow::Context;
use gpuwhy_evidence::redact;

pub const COLUMNS: usize = 80;

/// A reader that has seen enough, as `head` has, is no error.
pub fn print(text: &str) -> anyhow::Result<()> {
    let mut out = anstream::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(error).context("cannot write to standard output")
        }
        _ => Ok(()),
    }
}

pub fn complain(message: &str) {
    print_error(&format!("gpuwhy: {}", redact::printable(message)));
}

/// It is wrapped on a terminal. In a log its lines stay whole, so that a search finds all of one.
pub fn print_error(text: &str) {
    let width = if io::stderr().is_terminal() { COLUMNS } else { usize::MAX };
    let whole_words = (textwrap::Options::new(width).break_words(false))
        .word_splitter(textwrap::WordSplitter::NoHyphenation)
        .subsequent_indent("  ");
    let lines: String =
        text.lines().map(|line| textwrap::fill(line, &whole_words) + "\n").collect();
    // With standard error closed there is nobody to tell.
    drop(anstream::stderr().write_all(lines.as_bytes()));
}

/// An error that comes with a fix, in which a line that starts with `$ ` is a command.
#[derive(Debug)]
pub struct Advised {
    pub reason: String,
    pub fix: String,
}

impl Advised {
    pub fn print_fix(&self) {
        let mut text = String::new();
        gpuwhy_report::render_fix(&mut text, &self.fix);
        drop(anstream::stderr().write_all(text.as_bytes()));
    }
}

impl std::fmt::Display for Advised {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.reason)
    }
}

impl std::error::Error for Advised {}
