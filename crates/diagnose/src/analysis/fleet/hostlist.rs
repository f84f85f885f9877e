//! Lists of nodes as Slurm writes them: `gpu[001-004,009],login`.

use itertools::Itertools;

use crate::words;

/// No cluster has more, and a mistyped range must not fill the memory.
pub const MAX_NODES: usize = 1_000_000;
const BRIEF_CHARS: usize = 100;

/// Splits a name around its last number: `("gpu", "017", ".lab")`. Numbers in the domain do not
/// count if the host name has one.
pub fn parts(name: &str) -> Option<(&str, &str, &str)> {
    let has_digit = |text: &&str| text.contains(|c: char| c.is_ascii_digit());
    let is_address = name.starts_with(|c: char| c.is_ascii_digit());
    let host = name.split('.').next().filter(|host| has_digit(host) && !is_address).unwrap_or(name);
    let through = host.trim_end_matches(|c: char| !c.is_ascii_digit());
    let prefix = through.trim_end_matches(|c: char| c.is_ascii_digit());
    let digits = &through[prefix.len()..];
    (1..=18).contains(&digits.len()).then(|| (prefix, digits, &name[through.len()..]))
}

/// Without its domain.
pub fn short(name: &str) -> &str {
    name.split('.').next().filter(|host| host.contains(char::is_alphabetic)).unwrap_or(name)
}

/// Orders `gpu9` before `gpu10`.
pub fn order(name: &str) -> (&str, &str, usize, &str) {
    parts(name).map_or((name, "", 0, ""), |(prefix, digits, suffix)| {
        (prefix, suffix, digits.len(), digits)
    })
}

fn follows(digits: &str, last: &str) -> bool {
    last.parse().is_ok_and(|number: u64| format!("{:01$}", number + 1, last.len()) == digits)
}

/// Compresses as many of the names as fit in about `room` characters, and counts them.
fn compress(names: &[String], room: usize) -> (String, usize) {
    let keys = names.iter().map(|name| order(name)).sorted().collect_vec();
    let (mut text, mut written) = (String::new(), 0);
    for family in keys.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1) && a.2 > 0 && b.2 > 0) {
        if written > 0 && text.len() >= room {
            break;
        }
        let (mut ranges, mut taken) = (String::new(), 0);
        for run in family.chunk_by(|a, b| follows(b.3, a.3)) {
            if taken > 0 && text.len() + ranges.len() >= room {
                break;
            }
            let ends = words::distinct([run[0].3, run[run.len() - 1].3]).join("-");
            ranges.extend([if taken > 0 { "," } else { "" }, &ends]);
            taken += run.len();
        }
        let [open, close] = if taken > 1 { ["[", "]"] } else { ["", ""] };
        let (comma, (prefix, suffix, ..)) = (if written > 0 { "," } else { "" }, family[0]);
        text.extend([comma, prefix, open, &ranges, close, suffix]);
        written += taken;
    }
    (text, written)
}

pub fn whole(names: &[String]) -> String {
    compress(names, usize::MAX).0
}

/// A list that is short enough for a sentence. It may end in "and N more".
pub fn brief(names: &[String]) -> String {
    let (text, written) = compress(names, BRIEF_CHARS);
    if written < names.len() { format!("{text} and {} more", names.len() - written) } else { text }
}

fn numbers(ranges: &str) -> Option<Vec<String>> {
    let mut all = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (from, to): (u64, u64) = (first.parse().ok()?, last.parse().ok()?);
        if to.checked_sub(from)? >= (MAX_NODES - all.len()) as u64 {
            return None;
        }
        all.extend((from..=to).map(|number| format!("{number:00$}", first.len())));
    }
    Some(all)
}

/// Names may be separated by commas or spaces. `None` for a bad range, or too many names.
pub fn expand(list: &str) -> Option<Vec<String>> {
    // `open` holds the names that the text since the last separator expands to.
    let (mut all, mut open, mut rest) = (Vec::new(), vec![String::new()], list);
    loop {
        let end = rest.find(|c: char| "[],".contains(c) || c.is_whitespace()).unwrap_or(rest.len());
        open.iter_mut().for_each(|name| *name += &rest[..end]);
        let mut after = rest[end..].chars();
        let mark = after.next();
        rest = after.as_str();
        match mark {
            Some(']') => return None,
            Some('[') => {
                let (ranges, after) = rest.split_once(']')?;
                let numbers = numbers(ranges)?;
                if all.len() + numbers.len() * open.len() > MAX_NODES {
                    return None;
                }
                let numbered = |name| numbers.iter().map(move |number| format!("{name}{number}"));
                open = open.iter().flat_map(numbered).collect();
                rest = after;
            }
            _ => {
                all.extend(open.drain(..).filter(|name| !name.is_empty()));
                open.push(String::new());
            }
        }
        if mark.is_none() {
            return Some(all);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn neighbours_become_ranges() {
        let list = "10.0.0.[7-8],a[8-11,20],gpu-[008-010].eu-1.example,login,r1n[1-2],r2n1";
        assert_eq!(expand(list).unwrap().len(), 14);
        assert_eq!(whole(&expand(list).unwrap()), list);
        assert_eq!(expand("r[1-2]n[1-2] x\n").unwrap(), ["r1n1", "r1n2", "r2n1", "r2n2", "x"]);
        let scattered: Vec<String> = (0..500).map(|index| format!("n{}", 2 * index)).collect();
        assert!(brief(&scattered).len() < 130 && brief(&scattered).ends_with("] and 464 more"));
    }

    #[test]
    fn wrong_and_endless_ranges_are_refused() {
        for list in [
            "a[",
            "a]",
            "a[]",
            "a[2-1]",
            "a[1-99999999999]",
            "a[1-9999]b[1-9999]",
            "a[0-18446744073709551615]",
        ] {
            assert_eq!(expand(list), None, "{list}");
        }
    }

    proptest! {
        #[test]
        fn a_list_gives_back_its_names(names in prop::collection::btree_set("[aé.-]{0,2}[0189]{0,3}[b.]?[01]?", 0..40)) {
            let names: Vec<String> = names.into_iter().filter(|name| !name.is_empty()).collect();
            let mut again = expand(&whole(&names)).unwrap();
            again.sort();
            prop_assert_eq!(again, names);
        }
    }
}
