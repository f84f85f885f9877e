//! Environment variables, as `env`, shells, Dockerfiles and programs show them. Many error
//! messages advise setting one, which is no evidence that it is set.

use gpuwhy_evidence::{Fact, redact};

use crate::sink::Sink;
use crate::span::{Span, head};

/// Words that may start a command before an assignment, in shells, notebooks, YAML and `set -x`.
const COMMAND_PREFIXES: [&str; 13] = [
    "export", "declare", "-x", "ENV", "env", "%env", "!", "-", "+", "sudo", "time", "RUN",
    "!export",
];
/// After these, `NAME=value` is always an assignment. `-e` is docker's flag, and `-x` mpirun's.
const ASSIGNMENT_MARKERS: [&str; 6] = ["-e", "--env", "-x", "env:", "&&", ";"];
/// A line that ends in one of these makes the next line's `NAME=value` advice.
const ADVICE_WORDS: [&str; 9] =
    ["passing", "setting", "set", "with", "try", "using", "use", "adding", "pass"];
/// What scripts print for a variable that has no value.
const UNSET_VALUES: [&str; 7] = ["None", "null", "N/A", "unset", "UNSET", "not_set", "undefined"];
/// After a string literal, these show that the value is computed.
const OPERATORS: [&str; 4] = [".join", ".format", "%", "+"];
/// Comments that a scheduler reads.
const DIRECTIVES: [&str; 4] = ["#SBATCH", "#PBS", "#BSUB", "#$"];

/// Called wherever a known variable's name occurs, in any case. Records its value, if it is set.
pub(crate) fn variable(name: &'static str, span: Span, sink: &mut Sink) -> Option<()> {
    let is_part_of_name = |c: char| c.is_ascii_alphanumeric() || c == '_';
    if span.text() != name || span.before().ends_with(is_part_of_name) {
        return None;
    }
    let value = value(span).filter(|value| !UNSET_VALUES.contains(value))?;
    if sink.evidence.variable(name).is_none_or(|known| known.value != value) {
        let value = redact::secrets(value).into_owned();
        let quote = span.quote_as(format!("{name}={}", head(&value, 240)));
        let evidence = sink.evidence_from("environment");
        evidence.environment.insert(name.to_owned(), Fact::new(value, quote));
    }
    Some(())
}

/// The value that the text around a variable's name gives it.
fn value<'a>(span: Span<'a>) -> Option<&'a str> {
    let before = span.before_in_line();
    let mut lines = head(span.after(), 2048).lines();
    let rest = lines.next()?;
    if before.ends_with("echo $") || before.ends_with("printenv ") {
        // The value is on the next line. If the variable is unset, that line is something else.
        let is_value = |line: &&str| {
            !line.contains([' ', '$', '#', '='])
                && line.contains(|c: char| c == '/' || c.is_ascii_digit())
        };
        return lines.next().filter(is_value).filter(|_| rest.is_empty());
    }
    if before.starts_with('#') && !DIRECTIVES.iter().any(|start| before.starts_with(start)) {
        return None;
    }
    let phrases = [" set by environment to ", " set to: "];
    if let Some(rest) = phrases.iter().find_map(|phrase| rest.strip_prefix(phrase)) {
        return literal(rest);
    }
    if before.ends_with(['"', '\'']) && rest.starts_with(['"', '\'']) {
        // `os.environ["NAME"] = "1"` and `"NAME": "1"`.
        let rest =
            rest[1..].trim_start_matches(']').trim_start().strip_prefix(['=', ':'])?.trim_start();
        return literal(rest).filter(|_| rest.starts_with(['"', '\'']));
    }
    if before.contains("map[") {
        // Go prints `map[NAME:value OTHER:]`, with nothing after the colon for one that is unset.
        return literal(rest.strip_prefix(':')?).filter(|value| !value.is_empty());
    }
    if before.is_empty() && rest.starts_with(": ") && !rest[2..].contains(' ') {
        // `NAME: value`, alone on its line.
        return literal(&rest[2..]);
    }
    let rest = rest.strip_prefix('=').filter(|_| is_assignment(span))?;
    // Python's print puts a space before the value.
    let printed =
        rest.strip_prefix(' ').filter(|text| text.starts_with(|c: char| c.is_ascii_digit()));
    literal(printed.unwrap_or(rest))
}

/// The value at the start of `text`, unless it is a placeholder or is computed.
fn literal(text: &str) -> Option<&str> {
    let value = match text.strip_prefix(['"', '\'']) {
        // In `"NAME="` the quotation mark ends the string, so the value is empty.
        Some("" | ",") => "",
        Some(quoted) => {
            let (value, after) = quoted.split_once(['"', '\'']).unwrap_or((quoted, ""));
            if OPERATORS.iter().any(|operator| after.trim_start().starts_with(operator)) {
                return None;
            }
            value
        }
        None => text.split([' ', '"', '\'', ';', ']']).next()?.trim_end_matches(['.', ',', '\\']),
    };
    let is_placeholder = value.starts_with(['$', '<', '{', '[', '(', '`', '%'])
        || value.is_empty() && text.starts_with('.');
    (!is_placeholder).then_some(value)
}

/// Whether `NAME=` stands where a shell would take it as an assignment, and not in a sentence.
fn is_assignment(span: Span) -> bool {
    let before = span.before_in_line().trim_end_matches(['"', '\'']);
    if before.ends_with(['=', '[']) {
        // `--export=NAME=1` and `["NAME=1"]`.
        return true;
    }
    let mut words = before.split_ascii_whitespace().rev().peekable();
    if words.peek().is_some_and(|word| ASSIGNMENT_MARKERS.contains(word)) {
        return true;
    }
    match words.find(|word| !COMMAND_PREFIXES.contains(word) && !word.contains('=')) {
        // Windows' command, but not the English verb.
        Some("set") => words.next().is_none_or(|prompt| prompt.ends_with('>')),
        // A prompt.
        Some(word) => word.ends_with(['$', '>', '%', ';', '#']),
        None => {
            let earlier =
                span.before()[..span.before().len() - span.before_in_line().len()].trim_end();
            !ADVICE_WORDS.contains(&earlier.rsplit([' ', '\n']).next().unwrap_or_default())
        }
    }
}
