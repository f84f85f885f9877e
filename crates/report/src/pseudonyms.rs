//! Other names for a fleet's nodes. They keep their numbers, so that ranges still mean something:
//! `gpu[01-08].example.org` becomes `hosta[01-08]`.

use std::collections::HashMap;
use std::sync::LazyLock;

use gpuwhy_diagnose::compare::label;
use gpuwhy_diagnose::fleet::{Fleet, hostlist};
use regex::{Captures, Regex};

use crate::privacy::replace_word;

/// A name, or a range of them.
static NAME: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(
        r"([0-9A-Za-z_.-]*)(\[[0-9,-]+\])([0-9A-Za-z_.-]*[0-9A-Za-z])?|[0-9A-Za-z_.-]*[0-9A-Za-z]",
    )
    .expect("a valid pattern")
});

pub struct Pseudonyms {
    /// By what stands before and after the number.
    families: HashMap<(String, String), String>,
    /// Also without its domain.
    names: HashMap<String, String>,
    /// The parts of names that have other characters, which must be searched for one by one.
    irregular: Vec<String>,
}

impl Pseudonyms {
    pub fn of(fleet: &Fleet) -> Self {
        let (mut families, mut names, mut irregular) = (HashMap::new(), HashMap::new(), Vec::new());
        let all = fleet
            .groups
            .iter()
            .map(|own| &own.nodes)
            .chain(fleet.absent.iter().map(|own| &own.nodes));
        // A bare number or letter names nobody, and stands in other places too.
        for name in all.flatten().filter(|name| name.len() > 1 && name.parse::<u64>().is_err()) {
            let (prefix, digits, suffix) = hostlist::parts(name).unwrap_or((name, "", ""));
            let fresh = format!("host{}", label(families.len()).to_lowercase());
            let family = families.entry((prefix.to_owned(), suffix.to_owned())).or_insert(fresh);
            let short = name
                .split('.')
                .next()
                .filter(|own| own.contains(char::is_alphabetic) && own.len() > 1);
            for own in short.into_iter().chain([name.as_str()]) {
                names.entry(own.to_owned()).or_insert_with(|| format!("{family}{digits}"));
            }
            if NAME.find(name).is_none_or(|found| found.as_str() != name || name.contains('[')) {
                irregular.extend(
                    [name.as_str(), prefix, suffix]
                        .into_iter()
                        .filter(|own| own.len() > 1)
                        .map(str::to_owned),
                );
            }
        }
        irregular.sort_by(|a, b| (b.len(), b).cmp(&(a.len(), a)));
        irregular.dedup();
        Self { families, names, irregular }
    }

    pub fn apply(&self, text: &str) -> String {
        let text = self
            .irregular
            .iter()
            .fold(text.to_owned(), |text, own| replace_word(&text, own, "[host]"));
        let rename = |found: &Captures| {
            let part = |number: usize| found.get(number).map_or("", |own| own.as_str()).to_owned();
            let of_range = || {
                Some(format!(
                    "{}{}",
                    self.families.get(&(part(1), part(3)))?,
                    found.get(2)?.as_str()
                ))
            };
            self.names.get(&found[0]).cloned().or_else(of_range).unwrap_or_else(|| part(0))
        };
        NAME.replace_all(&text, rename).into_owned()
    }
}
