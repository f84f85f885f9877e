//! Pseudonyms for a fleet's nodes. They keep their numbers, so that ranges still mean something:
//! `gpu[01-08].example.org` becomes `hosta[01-08]`.

use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;

use gpuwhy_diagnose::compare::label;
use gpuwhy_diagnose::fleet::{Fleet, hostlist};
use regex::{Captures, Regex};

use super::identities::is_gpuwhy_word;
use super::word_list::WordList;

/// A name, or a range of them.
static NAME: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(
        r"([0-9A-Za-z_.-]*)(\[[0-9,-]+\])([0-9A-Za-z_.-]*[0-9A-Za-z])?|[0-9A-Za-z_.-]*[0-9A-Za-z]",
    )
    .expect("a valid pattern")
});

pub(super) struct Pseudonyms {
    /// The pseudonym of each series of nodes, by the text before and after their numbers.
    series: HashMap<(String, String), String>,
    /// The pseudonym of each node, by its lower-case name with and without the domain.
    nodes: HashMap<String, String>,
    /// The nodes' domains, with their leading dot. Any other host in one of them is masked whole.
    domains: HashSet<String>,
    /// The names, and their parts, with characters that [`NAME`] does not match.
    irregular: WordList,
}

impl Pseudonyms {
    pub(super) fn of(fleet: &Fleet) -> Self {
        let (mut series, mut nodes) = (HashMap::new(), HashMap::new());
        let (mut domains, mut irregular) = (HashSet::new(), Vec::new());
        let absent = fleet.absent.iter().flat_map(|entry| &entry.nodes);
        let models = || fleet.groups.iter().flat_map(|group| group.model.split(' '));
        let is_distinctive = |name: &str| name.len() > 1 && !is_gpuwhy_word(name);
        for name in fleet.groups.iter().flat_map(|group| &group.nodes).chain(absent) {
            // Such a name identifies nobody, and replacing it would garble other text.
            let is_number = name.parse::<u64>().is_ok();
            if !is_distinctive(name) || is_number || models().any(|word| word == name) {
                continue;
            }
            let domain = name.find('.').map(|at| name[at..].to_lowercase());
            domains.extend(domain.filter(|domain| domain.contains(char::is_alphabetic)));
            let (prefix, digits, suffix) = hostlist::parts(name).unwrap_or((name, "", ""));
            let unused = format!("host{}", label(series.len()).to_lowercase());
            let stem = series.entry((prefix.to_owned(), suffix.to_owned())).or_insert(unused);
            let short = name.split('.').next();
            let short =
                short.filter(|short| short.contains(char::is_alphabetic) && is_distinctive(short));
            for spelling in short.into_iter().chain([name.as_str()]) {
                nodes.entry(spelling.to_lowercase()).or_insert_with(|| format!("{stem}{digits}"));
            }
            if NAME.find(name).is_none_or(|found| found.as_str() != name || name.contains('[')) {
                irregular.extend([name, prefix, suffix].into_iter().filter(|part| part.len() > 1));
            }
        }
        Self { series, nodes, domains, irregular: WordList::new(irregular) }
    }

    /// For a word that starts with a node's name. A domain, `-ib0` or `.log` may follow.
    fn for_word(&self, word: &str) -> Option<String> {
        let word = word.to_lowercase();
        let starts = word.rmatch_indices(['.', '-', '_']).map(|(at, _)| &word[..at]);
        let known = [word.as_str()].into_iter().chain(starts).find_map(|name| self.nodes.get(name));
        let is_in_domain =
            word.match_indices('.').any(|(at, _)| self.domains.contains(&word[at..]));
        known.cloned().or((is_in_domain && !word.contains('[')).then(|| "[host]".to_owned()))
    }

    pub(super) fn apply(&self, text: &str) -> String {
        let text = self.irregular.replace(text, |_, _| Some("[host]"));
        let rename = |found: &Captures| {
            let part = |group: usize| found.get(group).map_or("", |part| part.as_str()).to_owned();
            let range = found.get(2).and_then(|_| self.series.get(&(part(1), part(3))));
            let range = range.map(|stem| format!("{stem}{}", part(2)));
            range.or_else(|| self.for_word(&found[0])).unwrap_or_else(|| part(0))
        };
        NAME.replace_all(&text, rename).into_owned()
    }
}
