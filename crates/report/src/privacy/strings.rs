//! Visits every string of a report by way of its JSON, so that no field added later is forgotten.

use std::io::{self, Write};

use gpuwhy_evidence::redact;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Result;
use serde_json::ser::{CharEscape, Formatter};

use crate::{Report, saved};

/// Gets a string's JSON key and the string, and returns the new string.
type Change<'a> = &'a mut dyn FnMut(&str, &str) -> String;

/// A scan's files are most of a large report, so to save memory they are rewritten one at a time.
pub(super) fn rewrite(mut report: Report, change: Change) -> Result<Report> {
    let mut files: Vec<_> =
        report.snapshots_mut().map(|evidence| std::mem::take(&mut evidence.binaries)).collect();
    for file in files.iter_mut().flatten() {
        *file = rewritten(std::mem::take(file), change)?;
    }
    let mut report = rewritten(report, change)?;
    report.snapshots_mut().zip(files).for_each(|(evidence, files)| evidence.binaries = files);
    Ok(report)
}

pub(super) fn rewritten<T: Serialize + DeserializeOwned>(value: T, change: Change) -> Result<T> {
    let json = serde_json::to_string(&value)?;
    drop(value);
    serde_json::from_str(&rewrite_strings(&json, change)?)
}

/// All the string values of a report, each on its own line.
pub(super) fn collect(report: &Report) -> Result<String> {
    let mut lines = String::new();
    let collector = Collector { lines: &mut lines, is_key: false };
    report.serialize(&mut serde_json::Serializer::with_formatter(io::sink(), collector))?;
    Ok(lines)
}

/// A JSON formatter that keeps only the string values. The whole JSON takes a third more memory.
struct Collector<'a> {
    lines: &'a mut String,
    is_key: bool,
}

impl Formatter for Collector<'_> {
    fn begin_object_key<W: ?Sized>(&mut self, _: &mut W, _: bool) -> io::Result<()> {
        self.is_key = true;
        Ok(())
    }

    fn end_object_key<W: ?Sized>(&mut self, _: &mut W) -> io::Result<()> {
        self.is_key = false;
        Ok(())
    }

    fn write_string_fragment<W: ?Sized>(&mut self, _: &mut W, text: &str) -> io::Result<()> {
        self.lines.extend((!self.is_key).then_some(text));
        Ok(())
    }

    fn write_char_escape<W: ?Sized + Write>(
        &mut self,
        to: &mut W,
        escape: CharEscape,
    ) -> io::Result<()> {
        let text = match escape {
            CharEscape::Quote => "\"",
            CharEscape::ReverseSolidus => "\\",
            _ => "\n",
        };
        self.write_string_fragment(to, text)
    }

    fn end_string<W: ?Sized + Write>(&mut self, to: &mut W) -> io::Result<()> {
        self.write_string_fragment(to, " \n")
    }
}

/// Works on the text of compact JSON, since a tree of values takes many times the memory.
pub(super) fn rewrite_strings(json: &str, change: Change) -> Result<String> {
    let (mut out, mut rest) = (String::with_capacity(json.len()), json);
    let (mut key, mut outer_keys) = (String::new(), Vec::new());
    while let Some(start) = rest.find(['{', '}', '"']) {
        out += &rest[..start];
        rest = &rest[start..];
        if rest.starts_with('"') {
            let (text, length) = saved::first_value::<String>(rest)?;
            rest = &rest[length..];
            let changed = if rest.starts_with(':') {
                key = text;
                redact::printable(&key)
            } else {
                change(&key, &text)
            };
            out += &serde_json::to_string(&changed)?;
        } else {
            match rest.starts_with('{') {
                true => outer_keys.push(std::mem::take(&mut key)),
                false => key = outer_keys.pop().unwrap_or_default(),
            }
            out += &rest[..1];
            rest = &rest[1..];
        }
    }
    Ok(out + rest)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn each_string_is_changed_under_its_own_key_whatever_it_holds() {
        let odd = "}{\"x\":\\é";
        let before = json!({"a": [{"b": odd, "c": {}}, "", [odd]], "d": 0.1, odd: "1"});
        let after = rewrite_strings(&before.to_string(), &mut |key, text| format!("{key}={text}"));
        let under = |key: &str| format!("{key}={odd}");
        assert_eq!(
            serde_json::from_str::<Value>(&after.unwrap()).unwrap(),
            json!({"a": [{"b": under("b"), "c": {}}, "a=", [under("a")]], "d": 0.1, odd: format!("{odd}=1")})
        );
    }
}
