//! Other names for a fleet's nodes. They keep their numbers, so that ranges still mean something:
//! `gpu[01-08].example.org` becomes `hosta[01-08]`.

use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;

use gpuwhy_diagnose::compare::label;
use gpuwhy_diagnose::fleet::{Fleet, hostlist};
use regex::{Captures, Regex};

use super::identities::is_own_word;
use super::word_list::WordList;

/// A name, or a range of them.
static NAME: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(
        r"([0-9A-Za-z_.-]*)(\[[0-9,-]+\])([0-9A-Za-z_.-]*[0-9A-Za-z])?|[0-9A-Za-z_.-]*[0-9A-Za-z]",
    )
    .expect("a valid pattern")
});

pub(crate) struct Pseudonyms {
    /// By what stands before and after the number.
    families: HashMap<(String, String), String>,
    /// In lower case, and also without the domain.
    names: HashMap<String, String>,
    /// With their leading dot. Any other host in one of them is masked whole.
    domains: HashSet<String>,
    /// The parts of names that have other characters, which the pattern of a name misses.
    irregular: WordList,
}

impl Pseudonyms {
    pub(crate) fn of(fleet: &Fleet) -> Self {
        let (mut families, mut names, mut irregular) = (HashMap::new(), HashMap::new(), Vec::new());
        let all = fleet
            .groups
            .iter()
            .map(|own| &own.nodes)
            .chain(fleet.absent.iter().map(|own| &own.nodes));
        // A bare number or letter names nobody, and stands in other places too.
        let is_model = |name: &str| {
            fleet.groups.iter().any(|own| own.model.split(' ').any(|word| word == name))
        };
        let mut domains = HashSet::new();
        for name in all.flatten().filter(|name| {
            name.len() > 1 && name.parse::<u64>().is_err() && !is_model(name) && !is_own_word(name)
        }) {
            domains.extend(
                name.find('.')
                    .map(|at| name[at..].to_lowercase())
                    .filter(|own| own.contains(char::is_alphabetic)),
            );
            let (prefix, digits, suffix) = hostlist::parts(name).unwrap_or((name, "", ""));
            let fresh = format!("host{}", label(families.len()).to_lowercase());
            let family = families.entry((prefix.to_owned(), suffix.to_owned())).or_insert(fresh);
            let short = name.split('.').next().filter(|own| {
                own.contains(char::is_alphabetic) && own.len() > 1 && !is_own_word(own)
            });
            for own in short.into_iter().chain([name.as_str()]) {
                names.entry(own.to_lowercase()).or_insert_with(|| format!("{family}{digits}"));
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
        Self { families, names, domains, irregular: WordList::new(irregular) }
    }

    /// Also for a name with something after it, such as a domain, `-ib0` or `.log`.
    fn of_word(&self, word: &str) -> Option<String> {
        let word = word.to_lowercase();
        let ends =
            [word.len()].into_iter().chain(word.rmatch_indices(['.', '-', '_']).map(|(at, _)| at));
        let known = ends.into_iter().find_map(|end| self.names.get(&word[..end])).cloned();
        let is_ours = || {
            !word.contains('[')
                && word.match_indices('.').any(|(at, _)| self.domains.contains(&word[at..]))
        };
        known.or_else(|| is_ours().then(|| "[host]".to_owned()))
    }

    pub(crate) fn apply(&self, text: &str) -> String {
        let text = self.irregular.replace(text, |_, _| Some("[host]"));
        let rename = |found: &Captures| {
            let part = |number: usize| found.get(number).map_or("", |own| own.as_str()).to_owned();
            let of_range = || {
                Some(format!(
                    "{}{}",
                    self.families.get(&(part(1), part(3)))?,
                    found.get(2)?.as_str()
                ))
            };
            of_range().or_else(|| self.of_word(&found[0])).unwrap_or_else(|| part(0))
        };
        NAME.replace_all(&text, rename).into_owned()
    }
}
