//! Passes over every string of a report, so that no field added later can be forgotten.

use gpuwhy_evidence::redact;

use crate::{Report, saved};

pub(super) fn rewrite(
    report: &Report,
    change: impl FnMut(&str, &str) -> String,
) -> serde_json::Result<Report> {
    let changed = rewrite_strings(&serde_json::to_string(report)?, change)?;
    serde_json::from_str(&changed)
}

/// All of them, each on a line.
pub(super) fn of(report: &Report) -> serde_json::Result<String> {
    let mut lines = String::new();
    rewrite_strings(&serde_json::to_string(report)?, |_, text| {
        lines.extend([text, " \n"]);
        String::new()
    })?;
    Ok(lines)
}

/// It works on compact JSON, since a tree of values takes many times the report's memory.
/// `change` gets each string with the key that it stands under.
fn rewrite_strings(
    json: &str,
    mut change: impl FnMut(&str, &str) -> String,
) -> serde_json::Result<String> {
    let (mut out, mut rest) = (String::with_capacity(json.len()), json);
    let (mut key, mut outer_keys) = (String::new(), Vec::new());
    while let Some(start) = rest.find(['{', '}', '"']) {
        out += &rest[..start];
        rest = &rest[start..];
        if rest.starts_with('"') {
            let (text, length) = saved::first::<String>(rest)?;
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
        let after = rewrite_strings(&before.to_string(), |key, text| format!("{key}={text}"));
        let under = |key: &str| format!("{key}={odd}");
        assert_eq!(
            serde_json::from_str::<Value>(&after.unwrap()).unwrap(),
            json!({"a": [{"b": under("b"), "c": {}}, "a=", [under("a")]], "d": 0.1, odd: format!("{odd}=1")})
        );
    }
}
