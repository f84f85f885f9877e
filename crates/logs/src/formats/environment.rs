//! Variables as listings, shells, Dockerfiles and programs show them. Advice to set one, which many
//! error messages give, is no evidence that it is set.

use gpuwhy_evidence::{Fact, redact};

use crate::sink::Sink;
use crate::spot::{Spot, head};

/// Words that may stand between the start of a command and an assignment.
const KEYWORDS: [&str; 13] = [
    "export", "declare", "-x", "ENV", "env", "%env", "!", "-", "+", "sudo", "time", "RUN",
    "!export",
];
const OPTIONS: [&str; 6] = ["-e", "--env", "-x", "env:", "&&", ";"];
const ADVICE: [&str; 9] =
    ["passing", "setting", "set", "with", "try", "using", "use", "adding", "pass"];
/// What scripts print for a variable that has no value.
const ABSENT: [&str; 7] = ["None", "null", "N/A", "unset", "UNSET", "not_set", "undefined"];
/// After a string, these make another value of it.
const OPERATORS: [&str; 4] = [".join", ".format", "%", "+"];
/// Comments that a scheduler reads.
const DIRECTIVES: [&str; 4] = ["#SBATCH", "#PBS", "#BSUB", "#$"];

pub(crate) fn variable(name: &'static str, spot: Spot, sink: &mut Sink) -> Option<()> {
    let is_part_of_name = |c: char| c.is_ascii_alphanumeric() || c == '_';
    (spot.text() == name && !spot.before().ends_with(is_part_of_name)).then_some(())?;
    let value = value(spot).filter(|value| !ABSENT.contains(value))?;
    if sink.evidence.variable(name).is_none_or(|known| known.value != value) {
        let value = redact::secrets(value).into_owned();
        let quote = spot.saying(format!("{name}={}", head(&value, 240)));
        sink.recognised("environment");
        sink.evidence.environment.insert(name.to_owned(), Fact::new(value, quote));
    }
    Some(())
}

fn value<'a>(spot: Spot<'a>) -> Option<&'a str> {
    let before = spot.before_in_line();
    let mut lines = head(spot.after(), 2048).lines();
    let rest = lines.next()?;
    if before.ends_with("echo $") || before.ends_with("printenv ") {
        // An unset variable and an empty one look the same here.
        let is_value = |line: &&str| {
            !line.contains([' ', '$', '#', '='])
                && line.contains(|c: char| c == '/' || c.is_ascii_digit())
        };
        return lines.next().filter(is_value).filter(|_| rest.is_empty());
    }
    if before.starts_with('#') && !DIRECTIVES.iter().any(|own| before.starts_with(own)) {
        return None;
    }
    if let Some(rest) =
        [" set by environment to ", " set to: "].iter().find_map(|words| rest.strip_prefix(words))
    {
        return word(rest);
    }
    if before.ends_with(['"', '\'']) && rest.starts_with(['"', '\'']) {
        // `os.environ["NAME"] = "1"` and `"NAME": "1"`.
        let rest =
            rest[1..].trim_start_matches(']').trim_start().strip_prefix(['=', ':'])?.trim_start();
        return word(rest).filter(|_| rest.starts_with(['"', '\'']));
    }
    if before.contains("map[") {
        // Go prints `map[NAME:value OTHER:]`, with nothing after the colon for one that is unset.
        return word(rest.strip_prefix(':')?).filter(|value| !value.is_empty());
    }
    if let Some(rest) =
        rest.strip_prefix(": ").filter(|rest| before.is_empty() && !rest.contains(' '))
    {
        return word(rest);
    }
    let rest = rest.strip_prefix('=').filter(|_| is_assignment(spot))?;
    // Python's print puts a space before the value.
    let printed =
        rest.strip_prefix(' ').filter(|own| own.starts_with(|c: char| c.is_ascii_digit()));
    word(printed.unwrap_or(rest))
}

/// The value at the start of `text`, unless it is a placeholder or is computed.
fn word(text: &str) -> Option<&str> {
    let value = match text.strip_prefix(['"', '\'']) {
        // The quote may close a whole `"NAME="`.
        Some("" | ",") => "",
        Some(quoted) => {
            let (value, after) = quoted.split_once(['"', '\'']).unwrap_or((quoted, ""));
            let is_computed = OPERATORS.iter().any(|own| after.trim_start().starts_with(own));
            (!is_computed).then_some(value)?
        }
        None => text.split([' ', '"', '\'', ';', ']']).next()?.trim_end_matches(['.', ',', '\\']),
    };
    (!value.starts_with(['$', '<', '{', '[', '(', '`', '%']))
        .then_some(value)
        .filter(|value| !value.is_empty() || !text.starts_with('.'))
}

fn is_assignment(spot: Spot) -> bool {
    let before = spot.before_in_line().trim_end_matches(['"', '\'']);
    if before.ends_with(['=', '[']) {
        return true;
    }
    let mut words = before.split_ascii_whitespace().rev().peekable();
    if words.peek().is_some_and(|word| OPTIONS.contains(word)) {
        return true;
    }
    match words.find(|word| !KEYWORDS.contains(word) && !word.contains('=')) {
        // Windows' command, but not the English verb.
        Some("set") => words.next().is_none_or(|prompt| prompt.ends_with('>')),
        // A prompt.
        Some(word) => word.ends_with(['$', '>', '%', ';', '#']),
        None => {
            let earlier =
                spot.before()[..spot.before().len() - spot.before_in_line().len()].trim_end();
            !ADVICE.contains(&earlier.rsplit([' ', '\n']).next().unwrap_or_default())
        }
    }
}
