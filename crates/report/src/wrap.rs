//! Fits text into a terminal's lines.

use std::sync::LazyLock;

use regex::{Captures, Regex};
use textwrap::WordSeparator;
use textwrap::core::{Word, display_width};
use textwrap::wrap_algorithms::wrap_first_fit;

pub(crate) const WIDTH: usize = 80;

/// Stands in for the spaces at which a line must not break.
const NO_BREAK: &str = "\u{202f}";
/// A number with its unit, or a short command between backticks.
static KEPT_TOGETHER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"[0-9] (?:s|ms|µs|MiB|GiB|GB/s)(?-u:\b)|`[ -_a-~]{1,60}`").expect("a valid pattern")
});

/// Splits only a word that no line can hold, and never a URL or a command, which people copy.
fn split_long_word(word: Word<'_>, width: usize) -> Vec<Word<'_>> {
    let is_to_paste = word.starts_with("https://") || word.starts_with('`');
    if is_to_paste || display_width(&word) <= width {
        return vec![word];
    }
    let parts = word.word.split_inclusive(['/', ':', ',', '!']).map(Word::from);
    let mut pieces = textwrap::core::break_words(parts, width);
    if let Some(last) = pieces.last_mut() {
        last.whitespace = word.whitespace;
    }
    pieces
}

/// Wraps `text`. `first` starts the first line, and `rest` each of the others.
pub(crate) fn paragraph(first: &str, rest: &str, text: &str) -> String {
    let widths = [first, rest].map(|indent| WIDTH.saturating_sub(display_width(indent)));
    let text = KEPT_TOGETHER.replace_all(text, |found: &Captures| found[0].replace(' ', NO_BREAK));
    let mut words = Vec::new();
    for word in WordSeparator::AsciiSpace.find_words(&text) {
        words.extend(split_long_word(word, widths[usize::from(!words.is_empty())]));
    }
    let lines = wrap_first_fit(&words, &widths.map(|width| width as f64));
    let line = |(number, words): (usize, &&[Word])| {
        let mut line = if number == 0 { first } else { rest }.to_owned();
        line.extend(words.iter().flat_map(|word| [word.word, word.whitespace]));
        line.replace(NO_BREAK, " ").trim_end().to_owned() + "\n"
    };
    lines.iter().enumerate().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wrapped(text: &str) -> Vec<String> {
        paragraph("", "", text).lines().map(str::to_owned).collect()
    }

    #[test]
    fn only_what_no_line_can_hold_is_broken() {
        let [short, long] = [7, 10].map(|folders| "/123456789".repeat(folders));
        assert_eq!(wrapped(&format!("the file is in {short}")), ["the file is in", &short]);
        assert_eq!(wrapped(&long), [&long[..71], &long[71..]]);
        assert_eq!(wrapped(&"語".repeat(41)), ["語".repeat(40), "語".to_owned()]);
        assert_eq!(wrapped(&format!("https:/{long}")).len(), 1);
    }

    #[test]
    fn a_command_and_a_unit_stay_with_their_start() {
        let filler = "x".repeat(72);
        for end in ["`gpuwhy probe`", "1234 MiB"] {
            assert_eq!(wrapped(&format!("{filler} {end}")), [&filler, end]);
        }
    }
}
