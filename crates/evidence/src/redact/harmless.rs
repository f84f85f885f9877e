//! Decides, from its form alone, whether a word of a command line is safe to show.

use std::collections::HashSet;
use std::sync::LazyLock;

use regex::Regex;

use super::pattern;

/// A six-digit PIN has more, and `50257` and `3e-4` do not.
const MAX_SIGNIFICANT_DIGITS: usize = 5;
const MAX_NAME_BYTES: usize = 64;
/// A version such as `12.4`, or a range. Three numbers may be an address or a card's number.
const MAX_JOINED_NUMBERS: usize = 2;
const SCRIPT_ENDINGS: [&str; 6] = [".py", ".ipynb", ".sh", ".R", ".jl", ".m"];

/// The number may have a unit, as in `30s`, `512MiB` and `7b`.
fn is_small_number(text: &str) -> bool {
    static NUMBER: LazyLock<Regex> = LazyLock::new(|| {
        pattern(
            r"^[+-]?([0-9]{1,12}(?:\.[0-9]{0,9})?|\.[0-9]{1,9})(?:[eE][+-]?[0-9]{1,3})?(?:[kKmMgGtT]i?[bB]?|[bBshd%x]|[mu]s|min|bits?)?$",
        )
    });
    NUMBER.captures(text).is_some_and(|found| {
        let digits = found[1].replace('.', "");
        digits.trim_matches('0').len() <= MAX_SIGNIFICANT_DIGITS
            || digits.parse().is_ok_and(u64::is_power_of_two)
    })
}

fn is_known_word(text: &str) -> bool {
    static WORDS: LazyLock<HashSet<&str>> = LazyLock::new(|| {
        let lines = include_str!("../../data/harmless-words.txt").lines();
        lines.filter(|line| !line.starts_with('#')).flat_map(str::split_whitespace).collect()
    });
    static DIGITS: LazyLock<Regex> = LazyLock::new(|| pattern("[0-9]{1,3}"));
    let word = text.to_ascii_lowercase();
    // So that `python3.12` fits `python3.#`.
    let (start, end) = word.split_at(word.rfind('.').unwrap_or(0));
    WORDS.contains(&*word) || WORDS.contains(&*format!("{start}{}", DIGITS.replace_all(end, "#")))
}

/// A small number or a known word, or several joined, as in `cuda:0`, `224x224` and `max-autotune`.
pub(super) fn is_plain_value(text: &str) -> bool {
    let is_atom = |atom: &str| is_known_word(atom) || atom.split('x').all(is_small_number);
    let is_compound = |part: &str| {
        let atoms = || part.split(['_', '-', '.']);
        atoms().all(is_atom)
            && atoms().filter(|atom| is_small_number(atom)).count() <= MAX_JOINED_NUMBERS
    };
    let parts = text.split([',', ':', ';', '/', '+', '=', ' ', '[', ']', '(', ')']);
    parts.filter(|part| !part.is_empty()).all(|part| is_atom(part) || is_compound(part))
}

/// The name of a flag, a variable or a module: words, each with one group of digits at most. A
/// random token has more, or changes its case at random.
pub(super) fn is_name(text: &str) -> bool {
    static WORD: LazyLock<Regex> = LazyLock::new(|| {
        pattern(
            r"^(?:[A-Z]{0,20}|[A-Z]?[a-z]{1,20}(?:[A-Z][a-z]{2,15}){0,4})(?:[0-9]{1,3}[a-zA-Z]{0,4})?$",
        )
    });
    text.len() <= MAX_NAME_BYTES && text.split(['_', '-', '.', '/']).all(|word| WORD.is_match(word))
}

/// Under such a name even `1234` and `test` are secrets.
pub(super) fn names_a_secret(name: &str) -> bool {
    static ENDING: LazyLock<Regex> = LazyLock::new(|| {
        pattern(
            r"(?:pass(?:w(?:or)?d|phrase|code)|secret|token|key|pwd|auth|credentials?|(?:^|[_.-])(?:pass|pw|pin|otp))$",
        )
    });
    ENDING.is_match(&name.to_ascii_lowercase())
}

/// Whether it could be a program's path or an image's name: not an assignment, URL or sentence.
pub fn is_program(text: &str) -> bool {
    !text.contains([' ', '=', '\n', '\t']) && !text.contains("://") && !text.starts_with('-')
}

/// A script's name is kept even if the file cannot be seen from here, as in a container.
pub(super) fn is_script(text: &str) -> bool {
    is_program(text)
        && !text.contains([':', '@'])
        && SCRIPT_ENDINGS.iter().any(|end| text.ends_with(end))
}
