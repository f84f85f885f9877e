//! Reports get shared, so quoted text loses its secrets and its control characters.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::Regex;

/// The first group of each pattern is kept; the rest of the match is the secret.
const SECRETS: [&str; 5] = [
    r"([a-zA-Z]://)[^/@ ]+(?<after>@)",
    r#"((?i:\b(?:bearer|authorization["']? ?[:=] ?["']?(?:basic|token)) ))[\w.~+/=-]{8,}"#,
    r#"((?i:(?:token|secret|passw(?:or)?d|api[_-]?key|access[_-]?key(?:_id)?|credentials?|signature|\bsig|_key|\bpass|_pass|_pwd)["']? ?[=:] ?))(?:"[^"]*"|'[^']*'|\[masked\]|[^ &"',;]+)"#,
    r"((?i:--[\w-]*(?:token|secret|password|key) ))[^ -][^ ]*",
    r"(\b)(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|nvapi-|xox[abp]-|AKIA|eyJ)[\w.-]{16,}",
];

/// A secret needs one of these nearby. Looking for them first spares compiling the patterns.
const HINTS: [&str; 19] = [
    "_pwd",
    "@",
    "bearer",
    "authoriz",
    "token",
    "secret",
    "pass",
    "key",
    "credential",
    "sig",
    "hf_",
    "gh",
    "github_",
    "glpat",
    "sk-",
    "nvapi-",
    "xox",
    "akia",
    "eyj",
];

/// Masks tokens, passwords and the credentials in URLs.
pub fn secrets(text: &str) -> Cow<'_, str> {
    static PATTERNS: LazyLock<Vec<Regex>> = LazyLock::new(|| {
        let ascii =
            |pattern: &str| pattern.replace(r"\w", "0-9A-Za-z_").replace(r"\b", r"(?-u:\b)");
        SECRETS
            .iter()
            .map(|pattern| Regex::new(&ascii(pattern)).expect("a valid pattern"))
            .collect()
    });
    let mut text = Cow::Borrowed(text);
    let lower = text.to_ascii_lowercase();
    if !HINTS.iter().any(|hint| lower.contains(hint)) {
        return text;
    }
    for pattern in PATTERNS.iter() {
        if let Cow::Owned(masked) = pattern.replace_all(&text, "${1}[masked]${after}") {
            text = Cow::Owned(masked);
        }
    }
    text
}

/// Masks a command line. Unlike text, it shows where a secret with spaces in it ends.
pub fn arguments(arguments: &[String]) -> Vec<String> {
    let announces = |start: String| secrets(&(start + "x")).ends_with("[masked]");
    let mask = |(position, argument): (usize, &String)| {
        let flag = position.checked_sub(1).map(|before| &arguments[before]);
        match argument.split_once('=') {
            _ if !argument.starts_with('-')
                && flag.is_some_and(|flag| {
                    !flag.contains([' ', '=']) && announces(format!("{flag} "))
                }) =>
            {
                "[masked]".to_owned()
            }
            Some((name, _)) if !name.contains(' ') && announces(format!("{name}=")) => {
                format!("{name}=[masked]")
            }
            _ => secrets(argument).into_owned(),
        }
    };
    arguments.iter().enumerate().map(mask).collect()
}

/// Whether a character could move a terminal's cursor, or reorder the text around it.
pub fn is_unprintable(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{2028}' | '\u{2029}')
}

/// Replaces each unprintable character with a visible one.
pub fn printable(text: &str) -> String {
    text.replace(is_unprintable, "\u{fffd}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn masks_each_kind_of_secret() {
        for text in [
            "pip -i https://bob:hunter2hunter2@example.org/simple",
            "HF_TOKEN=hunter2hunter2 python a.py",
            "Authorization: Bearer hunter2hunter2",
            r#"{"Authorization":"Basic hunter2hunter2=="}"#,
            "serve --api-key hunter2hunter2 --port 1",
            r#"{"password": "a hunter2 b"}"#,
            "GET /m?X-Amz-Signature=hunter2&x=1",
            "MYSQL_PWD=hunter2 mysql",
            "login hf_hunter2hunter2hunter2",
        ] {
            let masked = secrets(text);
            assert!(!masked.contains("hunter2") && masked.contains("[masked]"), "{masked}");
            assert_eq!(secrets(&masked), masked);
        }
    }

    #[test]
    fn masks_whole_arguments() {
        let given =
            ["serve", "--api-key", "a b", "--password=c d", "--max-tokens", "5", "--key", "-v"];
        let masked = arguments(&given.map(str::to_owned)).join(" ");
        assert_eq!(masked, "serve --api-key [masked] --password=[masked] --max-tokens 5 --key -v");
    }

    #[test]
    fn leaves_ordinary_logs_alone() {
        for text in ["max_tokens=512", "Key was rejected by service", "[hevc_nvenc @ 0x55] ok"] {
            assert_eq!(secrets(text), text);
        }
    }
}
