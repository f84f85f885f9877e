//! Tells a message that was printed from one that only stands in source code, which tracebacks
//! list around each frame and people paste beside their logs.

use super::prefix::Margin;
use super::spot::{Spot, head};

/// A shorter line was not wrapped by a mail program or a terminal.
const MIN_WRAPPED_BYTES: usize = 40;
/// How far a listing or a comment is followed.
const MAX_CONTEXT_LINES: usize = 10;
const EXCEPTION_ENDINGS: [&str; 3] = ["Error:", "Exception:", "Warning:"];

pub(crate) fn is_source_code(spot: Spot) -> bool {
    let (line, lead) = (Listed::new(spot.line_text()), Listed::new(spot.before_in_line()).code);
    let above = spot.before().rsplit('\n').nth(1).unwrap_or_default();
    let was_raised = line.code.starts_with("raise ") && (line.has_arrow || is_a_frame(above));
    !was_raised
        && (is_in_a_listing(spot, &line)
            || tests_for_it(line.code, lead)
            || is_commentary(spot, lead)
            || is_in_a_literal(spot))
}

/// A line without the number, arrow and rules that IPython and rich put around code.
struct Listed<'a> {
    code: &'a str,
    number: Option<usize>,
    has_arrow: bool,
}

impl<'a> Listed<'a> {
    fn new(line: &'a str) -> Self {
        let unruled = |text: &'a str| text.trim_start_matches([' ', '|']);
        let line = unruled(line);
        let pointed_at = line.strip_prefix('❱').or(line.trim_start_matches('-').strip_prefix('>'));
        let code = pointed_at.map_or(line, unruled);
        let (word, rest) = code.split_once(' ').unwrap_or((code, ""));
        // VS Code makes a link of the number.
        let linked = word.strip_prefix('[').and_then(|own| Some(own.split_once("](")?.0));
        let number = linked.unwrap_or(word).parse().ok();
        let code = if number.is_some() { unruled(rest) } else { code };
        Self { code, number, has_arrow: pointed_at.is_some() }
    }
}

/// Python prints just one line of code after it, however long the statement is.
fn is_a_frame(line: &str) -> bool {
    line.contains("File \"") || line.contains("Warning: ")
}

/// Only the arrow tells a listing from a log whose lines are numbered.
fn is_in_a_listing(spot: Spot, line: &Listed) -> bool {
    let Some(number) = line.number.filter(|_| !starts_with_an_exception(line.code)) else {
        return false;
    };
    let is_near = |other: usize| other.abs_diff(number) <= MAX_CONTEXT_LINES;
    let below = spot.block_lines(Margin::default()).take(MAX_CONTEXT_LINES);
    let mut around = spot.before().lines().chain(below).map(Listed::new);
    around.any(|own| own.has_arrow && own.number.is_some_and(is_near))
}

fn starts_with_an_exception(text: &str) -> bool {
    let word = text.split(' ').next().unwrap_or_default();
    EXCEPTION_ENDINGS.iter().any(|ending| word.ends_with(ending))
}

/// A condition, an assertion, or a search of a log.
fn tests_for_it(line: &str, lead: &str) -> bool {
    let starts = |keywords: &[&str]| keywords.iter().any(|own| line.starts_with(own));
    let is_quoted = ['"', '\''].iter().any(|quote| lead.matches(*quote).count() % 2 == 1);
    let looks_for_words = || line.contains("\" in ") || line.contains("' in ");
    starts(&["if ", "elif ", "except "]) && line.ends_with(':')
        || is_quoted && starts(&["if ", "elif ", "return ", "or ", "and "]) && looks_for_words()
        || is_quoted && (starts(&["assert "]) || lead.split(' ').any(|word| word == "grep"))
}

/// Away from code, `#` is a heading, a prompt or pasted output. Beside code, people paste the
/// exception that it raised.
fn is_commentary(spot: Spot, lead: &str) -> bool {
    let is_comment = |line: &str| matches!(line.split(' ').next(), Some("#" | "//"));
    let marks = lead.match_indices(['#', '/']).map(|(at, _)| lead.split_at(at));
    let mut comments = marks
        .filter(|(code, comment)| is_comment(comment) && (code.is_empty() || code.ends_with(' ')));
    let Some((code, comment)) = comments.next() else { return false };
    let words = &spot.page[spot.start - comment.len()..];
    let below = spot.block_lines(Margin::default()).take(MAX_CONTEXT_LINES);
    let mut neighbours = [code.trim_end()].into_iter().chain(below);
    !starts_with_an_exception(head(words, 120).trim_start_matches(['#', '/', ' ']))
        && neighbours
            .find(|line| !line.is_empty() && !is_comment(line))
            .is_some_and(looks_like_code)
}

fn looks_like_code(line: &str) -> bool {
    let (name, rest) = split_name(line);
    let is_keyword = ["if", "for", "with", "try", "else", "def"].contains(&name);
    is_keyword && line.ends_with([':', '{', '('])
        || ["return", "raise", "import", "assert"].contains(&name)
        || is_called(name, rest)
        || name.starts_with(|c: char| c.is_ascii_lowercase()) && rest.starts_with(" = ")
        || line.ends_with(");")
}

/// The dotted name that the text starts with, and what follows it.
fn split_name(text: &str) -> (&str, &str) {
    let is_part = |c: char| c.is_ascii_alphanumeric() || matches!(c, '_' | '.');
    text.split_at(text.find(|c| !is_part(c)).unwrap_or(text.len()))
}

/// `RuntimeError("...")` by itself is how a raised error is printed, so a class is not meant.
fn is_called(name: &str, rest: &str) -> bool {
    let function = name.rsplit('.').next().unwrap_or_default();
    rest.starts_with('(') && function.starts_with(|c: char| c.is_ascii_lowercase() || c == '_')
}

/// Whether the spot is in a docstring, or in a string that is raised or passed to a function.
fn is_in_a_literal(spot: Spot) -> bool {
    let before = spot.before();
    // strace shows calls that were made.
    if !before.contains(['"', '\'']) || spot.after_in_line(200).contains(") = ") {
        return false;
    }
    let (mut open, mut above, mut is_cut) = (None::<Statement>, "", false);
    for line in before.split('\n') {
        let continued = open.filter(|_| !is_cut).and_then(|own| own.continued(above, line));
        is_cut = continued.is_none() && is_a_frame(above);
        open = continued
            .or_else(|| Statement::starting(above, line))
            .and_then(|(statement, code)| statement.read(code));
        above = line;
    }
    open.is_some_and(|statement| statement.quote.is_some())
}

/// What is still open of a statement.
#[derive(Default)]
struct Statement {
    margin: Margin,
    brackets: usize,
    quote: Option<&'static str>,
}

impl Statement {
    /// The statement that starts in `line`, and its code there.
    fn starting<'a>(above: &str, line: &'a str) -> Option<(Self, &'a str)> {
        let code = Listed::new(line).code;
        let call = ["with ", "throw std::"].iter().find_map(|word| code.strip_prefix(word));
        let (name, rest) = split_name(call.unwrap_or(code));
        let defines = above.ends_with("):") || above.ends_with(':') && above.contains(") -> ");
        let is_docstring = defines && code.trim_start_matches('r').starts_with("\"\"\"");
        let is_constant =
            name.starts_with(char::is_uppercase) && !name.contains(char::is_lowercase);
        let is_list = is_constant && [" = [", " = {"].iter().any(|start| rest.starts_with(start));
        if is_docstring
            || is_list
            || is_called(name, rest)
            || !name.is_empty() && rest.starts_with(" = (")
        {
            return Some((Self::default(), code));
        }
        // This one is plain to see behind any prefix.
        let (prefix, raised) = line.split_at(line.rfind("raise ")?);
        let is_raised = split_name(&raised["raise ".len()..]).1.starts_with('(');
        let is_listed = Listed::new(prefix).code.is_empty();
        let margin = if is_listed { Margin::default() } else { Margin::new(prefix) };
        is_raised.then_some((Self { margin, ..Self::default() }, raised))
    }

    /// A listing may end in the middle of a statement, and rich cuts lines at its frame.
    fn continued<'a>(self, above: &str, line: &'a str) -> Option<(Self, &'a str)> {
        let code = Listed::new(self.margin.strip(line)).code;
        let goes_on = match self.quote {
            None => code.trim_start_matches(['f', 'r']).starts_with(['"', '\'']),
            Some(_) if code.starts_with("E ") => false,
            Some(_) if EXCEPTION_ENDINGS.iter().any(|ending| code.contains(ending)) => false,
            Some("\"\"\"") => true,
            Some(_) => above.len() >= MIN_WRAPPED_BYTES && !above.ends_with('|'),
        };
        goes_on.then_some((self, code))
    }

    /// Returns nothing once the statement has ended.
    fn read(mut self, code: &str) -> Option<Self> {
        let mut position = 0;
        while let (read, rest @ [byte, ..]) = code.as_bytes().split_at(position) {
            let quote = ["\"\"\"", "\"", "'"].into_iter().find(|own| {
                rest.starts_with(own.as_bytes()) && self.quote.is_none_or(|open| open == *own)
            });
            let in_a_word = matches!(read, [.., b'a'..=b'z' | b'A'..=b'Z', b'a'..=b'z']);
            match (quote, self.quote, byte) {
                (Some("'"), None, _) if in_a_word => return None,
                (Some(_), open, _) => self.quote = quote.xor(open),
                (None, None, b'(' | b'[' | b'{') => self.brackets += 1,
                (None, None, b')' | b']' | b'}') => self.brackets = self.brackets.checked_sub(1)?,
                _ => {}
            }
            let has_closed = quote.is_some() || b")]}".contains(byte);
            if has_closed && self.brackets == 0 && self.quote.is_none() {
                return None;
            }
            position += quote.map_or(1, str::len);
        }
        Some(self)
    }
}
