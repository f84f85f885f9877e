//! Masks the string literals of source code and drops its comments, since both may hold secrets.
//! Every line keeps its number. Where it is unclear what is a literal, nothing of the file is given.

const MASK: char = '…';
const MAX_NESTING: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Language {
    Python,
    /// Also C++ and CUDA.
    C,
    Rust,
}

impl Language {
    /// The code of any other language is not quoted.
    pub(super) fn of(path: &str) -> Option<Self> {
        match path.rsplit('/').next()?.rsplit_once('.')?.1 {
            "py" => Some(Self::Python),
            "c" | "cc" | "cpp" | "cxx" | "cu" | "h" | "hh" | "hpp" | "cuh" => Some(Self::C),
            "rs" => Some(Self::Rust),
            _ => None,
        }
    }
}

struct Masker<'a> {
    language: Language,
    rest: &'a str,
    out: String,
    is_unclear: bool,
}

pub(super) fn mask(text: &str, language: Language) -> Option<String> {
    // In an encoding such as Shift JIS, the second byte of a character can look like a backslash.
    let is_unclear = text.contains("\u{fffd}\\");
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let mut masker = Masker { language, rest: &text, out: String::new(), is_unclear };
    while !masker.rest.is_empty() {
        masker.token(0);
    }
    (!masker.is_unclear).then_some(masker.out)
}

impl Masker<'_> {
    fn take(&mut self, bytes: usize) -> &str {
        let (taken, rest) = self.rest.split_at(self.rest.ceil_char_boundary(bytes));
        self.rest = rest;
        taken
    }

    fn keep(&mut self, bytes: usize) {
        let taken = self.take(bytes).to_owned();
        self.out += &taken;
    }

    /// Drops all but the line breaks.
    fn skip(&mut self, bytes: usize) {
        let breaks = self.take(bytes).matches('\n').count();
        self.out += &"\n".repeat(breaks);
    }

    fn hide(&mut self, bytes: usize) {
        if !self.out.ends_with(MASK) {
            self.out.push(MASK);
        }
        self.skip(bytes);
    }

    fn length_before(&self, end: &str) -> usize {
        self.rest.find(end).unwrap_or(self.rest.len())
    }

    fn token(&mut self, depth: usize) {
        let is_python = self.language == Language::Python;
        if self.rest.starts_with(if is_python { "#" } else { "//" }) {
            let is_continued =
                |at: &usize| self.language == Language::C && self.rest[..*at].ends_with('\\');
            let end = self.rest.match_indices('\n').map(|(at, _)| at).find(|at| !is_continued(at));
            self.skip(end.unwrap_or(self.rest.len()));
        } else if !is_python && self.rest.starts_with("/*") {
            self.block_comment();
        } else if is_python && self.rest.starts_with(['"', '\'']) {
            self.python_string(depth);
        } else if self.rest.starts_with('"') {
            self.c_string();
        } else if self.rest.starts_with('\'') {
            // Or it starts a lifetime, or separates digits.
            let quotes = ["'\"'", "'\\\"'", "'\\''"];
            self.keep(
                quotes.iter().find(|one| self.rest.starts_with(**one)).map_or(1, |one| one.len()),
            );
        } else {
            self.keep(1);
        }
    }

    fn block_comment(&mut self) {
        let mut open = 0;
        while !self.rest.is_empty() {
            let opens =
                self.rest.starts_with("/*") && (open == 0 || self.language == Language::Rust);
            let closes = self.rest.starts_with("*/");
            open += i32::from(opens) - i32::from(closes);
            self.skip(if opens || closes { 2 } else { 1 });
            if open == 0 {
                return;
            }
        }
    }

    /// The letters, digits and `#` just before a quotation mark.
    fn prefix(&self) -> &str {
        &self.out[self.out.trim_end_matches(|c: char| c.is_alphanumeric() || c == '#').len()..]
    }

    fn c_string(&mut self) {
        let prefix = self.prefix();
        let letters = prefix.trim_end_matches('#');
        let raw_end = match self.language {
            Language::Rust if ["r", "br", "cr"].contains(&letters) => {
                Some(format!("\"{}", &prefix[letters.len()..]))
            }
            Language::C if ["R", "LR", "uR", "UR", "u8R"].contains(&prefix) => {
                Some(format!("){}\"", &self.rest[1..self.length_before("(")]))
            }
            _ => None,
        };
        self.keep(1);
        match raw_end {
            Some(end) => {
                self.hide(self.length_before(&end) + end.len());
                self.out.push('"');
            }
            None => self.until("\"", None),
        }
    }

    fn python_string(&mut self, depth: usize) {
        let prefix = self.prefix().to_lowercase();
        let has_fields =
            ["f", "rf", "fr", "t", "rt", "tr"].contains(&prefix.as_str()) && depth < MAX_NESTING;
        let quotes = ["\"\"\"", "'''", "\"", "'"];
        let quote = quotes.into_iter().find(|quote| self.rest.starts_with(quote)).unwrap_or("'");
        self.keep(quote.len());
        self.until(quote, has_fields.then_some(depth + 1));
    }

    /// With `field_depth` it is an f-string, whose fields are code: `{loss.item()}` may be the fault.
    fn until(&mut self, quote: &str, field_depth: Option<usize>) {
        while !self.rest.is_empty() && !self.rest.starts_with(quote) {
            let may_span_lines = quote.len() == 3 || self.language == Language::Rust;
            self.is_unclear |= self.rest.starts_with('\n') && !may_span_lines;
            match field_depth {
                Some(_) if self.rest.starts_with("{{") => self.hide(2),
                Some(depth) if self.rest.starts_with('{') => self.field(depth),
                _ if self.rest.starts_with('\\') && !self.rest.starts_with("\\{") => self.hide(2),
                _ => self.hide(1),
            }
        }
        self.keep(quote.len());
    }

    /// Up to its format, which is text again and may hold any character.
    fn field(&mut self, depth: usize) {
        let mut open = 0;
        while let Some(next) = self.rest.chars().next() {
            open += i32::from("{[(".contains(next)) - i32::from("}])".contains(next));
            if open == 1 && next == ':' {
                self.skip(self.length_before("}"));
                continue;
            }
            self.token(depth);
            if open == 0 {
                return;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::Language::*;
    use super::*;

    #[test]
    fn literals_and_comments_go_and_code_stays() {
        for (language, code, expected) in [
            (Python, r#"get("a\"b", 'c#') # it's"#, r#"get("…", '…') "#),
            (Python, "a = '''x\ny\n'''; b = ''", "a = '''…\n…\n'''; b = ''"),
            (
                Python,
                r#"f"loss {x.item():#.3f} {{k}} {d['k'][1:]}""#,
                r#"f"…{x.item()}…{d['…'][1:]}""#,
            ),
            (Python, r#"a if"{k}" else r'\\'"#, r#"a if"…" else r'…'"#),
            (C, "f('\"', \"a\"); /* b\n*/ g(1'000); // c", "f('\"', \"…\"); \n g(1'000); "),
            (C, r#"R"x(a)" b)x" + c"#, r#"R"…" + c"#),
            (Rust, r###"f::<'a>(r#"a" b"#, "c")"###, r#"f::<'a>(r#"…", "…")"#),
        ] {
            assert_eq!(mask(code, language).as_deref(), Some(expected));
        }
        for (language, code) in [
            (Python, r#"t"{d["SECRET"]}""#),
            (Python, "a = 1 # x\rb = \'\'\'\nSECRET\n\'\'\'"),
            (Python, "a = \"\u{fffd}\\\" + \"SECRET\" + \"\u{fffd}\\\""),
            (C, "#if 0\n5\" long\n#endif\nputs(\"SECRET\");"),
            (C, "/*/ SECRET */"),
            (C, "// a \\\r\nSECRET"),
            (Rust, "/* /* */ SECRET */"),
        ] {
            assert!(!mask(code, language).unwrap_or_default().contains("SECRET"), "{code}");
        }
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn any_text_keeps_its_line_numbers(text in r#"["'\\{}():#/*\nfrRé ]{0,40}"#) {
            for language in [Python, C, Rust] {
                let count = |text: &str| text.matches('\n').count();
                prop_assert!(mask(&text, language).is_none_or(|masked| count(&masked) == count(&text)));
            }
        }

        #[test]
        fn nothing_of_a_literal_is_left(before in r#"([a-z(), ]|"[a-z'#]*" |\n){0,9}"#, inside in r#"([ #'{}/*]|\\"|\\\\){0,9}"#) {
            for language in [Python, C, Rust] {
                let code = format!("{before} \"{inside}SECRET{inside}\"");
                prop_assert!(!mask(&code, language).unwrap().contains("SECRET"));
            }
        }
    }
}
