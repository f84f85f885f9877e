//! Masks the string literals of source code and drops its comments, since both may hold secrets.
//! Every line keeps its number. A literal that never ends is masked to the end of the file.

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
}

pub(super) fn mask(text: &str, language: Language) -> String {
    let mut masker = Masker { language, rest: text, out: String::new() };
    while !masker.rest.is_empty() {
        masker.token(0);
    }
    masker.out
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
            self.skip(self.length_before("\n"));
        } else if !is_python && self.rest.starts_with("/*") {
            self.skip(self.length_before("*/") + 2);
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
        let has_fields = ["f", "rf", "fr"].contains(&prefix.as_str()) && depth < MAX_NESTING;
        let quotes = ["\"\"\"", "'''", "\"", "'"];
        let quote = quotes.into_iter().find(|quote| self.rest.starts_with(quote)).unwrap_or("'");
        self.keep(quote.len());
        self.until(quote, has_fields.then_some(depth + 1));
    }

    /// With `field_depth` it is an f-string, whose fields are code: `{loss.item()}` may be the fault.
    fn until(&mut self, quote: &str, field_depth: Option<usize>) {
        while !self.rest.is_empty() && !self.rest.starts_with(quote) {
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
            assert_eq!(mask(code, language), expected);
        }
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn any_text_keeps_its_line_numbers(text in r#"["'\\{}():#/*\nfrRé ]{0,40}"#) {
            for language in [Python, C, Rust] {
                prop_assert_eq!(mask(&text, language).matches('\n').count(), text.matches('\n').count());
            }
        }

        #[test]
        fn nothing_of_a_literal_is_left(before in r#"([a-z(), ]|"[a-z'#]*" |\n){0,9}"#, inside in r#"([ #'{}/*]|\\"|\\\\){0,9}"#) {
            for language in [Python, C, Rust] {
                let code = format!("{before} \"{inside}SECRET{inside}\"");
                prop_assert!(!mask(&code, language).contains("SECRET"));
            }
        }
    }
}
