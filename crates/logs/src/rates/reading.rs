//! Finds the rates in one line: `1234.5 samples/s`, `tok/sec: 12,345` or `2.5s/it`.

use std::sync::LazyLock;

use gpuwhy_evidence::RateUnit;
use regex::{Captures, Regex};

const NOUNS: [(RateUnit, &[&str]); 6] = [
    (RateUnit::Samples, &["samples", "sample", "examples", "sequences", "seqs", "seq"]),
    (RateUnit::Images, &["images", "image", "imgs", "img"]),
    (RateUnit::Tokens, &["tokens", "token", "toks", "tok"]),
    (RateUnit::Frames, &["frames"]),
    (RateUnit::Requests, &["requests", "reqs", "req"]),
    (
        RateUnit::Iterations,
        &["iterations", "iteration", "iters", "iter", "it", "steps", "step", "batches", "batch"],
    ),
];
const NUMBER: &str =
    r"(?<digits>(?:[0-9]{1,3}(?:,[0-9]{3})+|[0-9]+)(?:\.[0-9]+)?(?:e[-+]?[0-9]+)?)(?<scale>[kKM])?";

fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the pattern is valid")
}

/// A noun per second, or a time per iteration. A time per sample or token is left out, since it may
/// be a latency.
static UNIT: LazyLock<Regex> = LazyLock::new(|| {
    let nouns = NOUNS.map(|(_, nouns)| nouns.join("|"));
    let (all, iterations) = (nouns.join("|"), &nouns[NOUNS.len() - 1]);
    let rate = format!(r"(?<noun>{all})(?: ?/ ?|[ _]?per[ _]?)(?:seconds?|secs?|s)");
    let time = format!(r"(?<time>seconds|secs?|s|ms|us)(?: ?/ ?| per )(?:{iterations})");
    regex(&format!(r"(?i-u)(?:{rate}(?:(?:/|[ _]per[ _])gpu)?|{time})\b"))
});
/// As in `123.4 ± 2.1 output tokens/s`. It must not be the end of a time, a count or a name.
static BEFORE: LazyLock<Regex> = LazyLock::new(|| {
    let spread = r"(?: ?(?:±|\+/?-) ?[0-9.]+)?";
    regex(&format!(r"(?:^|[ (\[|=~]|[^0-9][:,]){NUMBER}{spread} ?(?:total |input |output )?$"))
});
/// As in `'train_samples_per_second': '8.15'`, or the next cell of a table.
static AFTER: LazyLock<Regex> = LazyLock::new(|| {
    let separator = r#"(?:[)\]'"]* ?(?<assigns>[:=]) ?['"]?| (?<cell>\| )?)"#;
    regex(&format!(r#"^{separator}{NUMBER}(?:$|[ |;)\]}}'"]|[,.](?:$|[^0-9]))"#))
});

pub(super) struct Reading<'a> {
    pub unit: RateUnit,
    pub per_second: f64,
    /// The line up to the unit.
    pub before: &'a str,
    /// The unit as it was printed.
    pub spelling: &'a str,
}

fn value(number: &Captures) -> Option<f64> {
    let scale =
        number.name("scale").map_or(1.0, |scale| if scale.as_str() == "M" { 1e6 } else { 1e3 });
    Some(number["digits"].replace(',', "").parse::<f64>().ok()? * scale)
}

/// The number that belongs to a unit, given the text on each side of it.
fn number_beside(before: &str, after: &str) -> Option<f64> {
    match (BEFORE.captures(before), AFTER.captures(after)) {
        (_, Some(after)) if after.name("assigns").is_some() => value(&after),
        // In `loss 0.3 img/s 1200` and `1200 img/s 0.3 loss` it could be either.
        (Some(_), Some(after)) if after.name("cell").is_none() => None,
        (before, after) => value(&before.or(after)?),
    }
}

/// The `it` of `Mbit/s` is no word, but the `Samples` of `CurrSamplesPerSec` is.
fn starts_a_word(before: &str, word: &str) -> bool {
    !before.ends_with(char::is_alphabetic)
        || before.ends_with(char::is_lowercase) && word.starts_with(char::is_uppercase)
}

pub(super) fn in_line(line: &str) -> impl Iterator<Item = Reading<'_>> {
    UNIT.captures_iter(line).filter_map(move |found| {
        let whole = found.get(0)?;
        let (before, spelling) = (&line[..whole.start()], whole.as_str());
        let number = number_beside(before, &line[whole.end()..])?;
        let (unit, per_second) = match found.name("noun") {
            Some(noun) => {
                let noun = noun.as_str().to_ascii_lowercase();
                (NOUNS.iter().find(|(_, nouns)| nouns.contains(&&*noun))?.0, number)
            }
            None => match &*found["time"].to_ascii_lowercase() {
                "ms" => (RateUnit::Iterations, 1e3 / number),
                "us" => (RateUnit::Iterations, 1e6 / number),
                _ => (RateUnit::Iterations, 1.0 / number),
            },
        };
        // An idle server prints zeros.
        (starts_a_word(before, spelling) && per_second.is_normal()).then_some(Reading {
            unit,
            per_second,
            before,
            spelling,
        })
    })
}
