//! Puts values into a shell command so that each stays one piece of text.

use gpuwhy_evidence::Varied;
use gpuwhy_evidence::redact::MASK;

/// The names between braces. `${NAME}` is the shell's own.
pub fn placeholders(command: &str) -> impl Iterator<Item = &str> {
    let opening = command.match_indices('{').filter(|(at, _)| !command[..*at].ends_with('$'));
    let names = opening.filter_map(|(at, _)| Some(command[at + 1..].split_once('}')?.0));
    names.filter(|name| {
        name.starts_with(|c: char| !c.is_ascii_digit())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    })
}

pub fn has(command: &str, name: &str) -> bool {
    placeholders(command).any(|found| found == name)
}

/// `open` is the quotation mark that the placeholder is inside.
fn quoted(text: &str, open: Option<char>) -> String {
    let is_plain = |c: char| c.is_alphanumeric() || "_-./:,+=@%~".contains(c);
    let is_mask = text.strip_prefix(MASK).is_some_and(|number| number.parse::<u32>().is_ok());
    let in_single = text.replace('\'', r"'\''");
    match open {
        Some('\'') => in_single,
        _ if is_mask || text.chars().all(is_plain) => text.to_owned(),
        Some(_) => format!("\"'{in_single}'\""),
        None => format!("'{in_single}'"),
    }
}

pub fn fill(command: &str, values: &[Varied]) -> String {
    let (mut filled, mut rest) = (String::new(), command);
    // Quoting starts afresh inside `$(`, also between double quotes.
    let (mut open, mut outer) = (None, Vec::new());
    while let Some(c) = rest.chars().next() {
        let value = values.iter().find_map(|value| {
            Some((value, rest.strip_prefix('{')?.strip_prefix(&value.name)?.strip_prefix('}')?))
        });
        if let Some((value, after)) =
            value.filter(|_| !command[..command.len() - rest.len()].ends_with('$'))
        {
            filled += &quoted(&value.text, open);
            rest = after;
            continue;
        }
        let mut taken = 1;
        match (c, open) {
            ('\\', None | Some('"')) => taken = 2,
            ('\'' | '"', None) => open = Some(c),
            ('$', Some('"')) if rest.starts_with("$(") => {
                outer.push(open.take());
                taken = 2;
            }
            ('(', None) => outer.push(None),
            (')', None) => open = outer.pop().flatten(),
            _ if open == Some(c) => open = None,
            _ => {}
        }
        let (done, after) = rest.split_at(rest.chars().take(taken).map(char::len_utf8).sum());
        filled += done;
        rest = after;
    }
    filled
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn value(text: &str) -> [Varied; 1] {
        [Varied { name: "V".into(), text: text.into(), ..Varied::default() }]
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(40))]
        #[test]
        fn the_shell_gets_the_value_itself(text in r#"[a '"$`\\;(){}V*!é#&|<>]{1,12}"#) {
            let command = r#"printf '%s|' {V} '{V}' "{V}" a\'{V} "$(printf %s {V})-{V}""#;
            let run = std::process::Command::new("sh").arg("-c").arg(fill(command, &value(&text))).output();
            let expected = format!("{text}|{text}|{text}|a'{text}|{text}-{text}|");
            prop_assert_eq!(String::from_utf8(run.unwrap().stdout).unwrap(), expected);
        }
    }

    #[test]
    fn other_braces_are_left_alone() {
        assert_eq!(fill("a ${V} {W} {V}{V}", &value("1")), "a ${V} {W} 11");
        assert_eq!(fill("a {V} b", &value("")), "a  b");
    }
}
