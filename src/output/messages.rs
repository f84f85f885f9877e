//! Writes to standard output and standard error.

use std::io::{self, IsTerminal, Write};

use anyhow::Context;
use gpuwhy_diagnose::ErrorWithFix;
use gpuwhy_evidence::redact;

pub const COLUMNS: usize = 80;

/// A closed pipe, as after `| head`, is not an error.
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

/// Wraps only on a terminal. In a log, lines stay whole so that grep finds the whole message.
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

pub fn print_fix(error: &ErrorWithFix) {
    drop(anstream::stderr().write_all(gpuwhy_report::render_fix(&error.fix).as_bytes()));
}
