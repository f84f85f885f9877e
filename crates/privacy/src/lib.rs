//! Masks the secrets in the commands that evidence records.
//!
//! `gpuwhy_evidence::redact` decides which words are harmless. This crate adds what needs the
//! machine: whether a word names a file, and the machine's user names. It also keeps a keyed digest of
//! each word of a masked command, so that `compare` can tell whether two jobs' arguments differ.

mod key;
mod users;

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use gpuwhy_evidence::redact::{MASK, Masker};
use gpuwhy_evidence::{Evidence, Masking, Repeats};
use gpuwhy_profile::experiment::{self, template};
use gpuwhy_sys::Machine;

use crate::key::Key;
pub use crate::users::users;

/// The folders in which a command's words are looked up. A word that names a file is not masked.
pub struct Lookup {
    machine: Machine,
    folder: PathBuf,
}

impl Lookup {
    /// Relative paths start at the working folder of process `pid`, or else at gpuwhy's own.
    pub fn new(pid: Option<u32>) -> Self {
        let folder = pid.and_then(|pid| std::fs::read_link(format!("/proc/{pid}/cwd")).ok());
        Self { machine: Machine::current(), folder: folder.unwrap_or_default() }
    }

    fn exists(&self, word: &str) -> bool {
        let at_home = || Some(self.machine.folder("HOME")?.join(word.strip_prefix("~/")?));
        let is_there = |path: &Path| path.symlink_metadata().is_ok();
        let on_path =
            || self.machine.search_path("PATH").iter().any(|bin| is_there(&bin.join(word)));
        !word.is_empty()
            && (is_there(&at_home().unwrap_or_else(|| self.folder.join(word)))
                || !word.contains('/') && on_path())
    }
}

/// Masks each command that is not masked yet. Pass all the runs that are compared at once, so that
/// values that differ get different numbers. With `is_saved`, the digests' key is kept on disk.
pub fn mask_commands<'a>(
    lookup: &Lookup,
    is_saved: bool,
    all: impl IntoIterator<Item = &'a mut Evidence>,
) {
    let unmasked = all.into_iter().filter(|evidence| evidence.masking.is_none());
    let is_from_compare = |repeats: &Repeats| repeats.template.is_some();
    let (mut compared, jobs): (Vec<_>, Vec<_>) =
        unmasked.partition(|evidence| evidence.repeats.as_ref().is_some_and(is_from_compare));
    for evidence in jobs {
        mask_job(lookup, || Key::of_this_user(&lookup.machine, is_saved), evidence);
    }
    mask_experiment(lookup, &mut compared);
}

fn mask_job(lookup: &Lookup, key: impl Fn() -> Option<Key>, evidence: &mut Evidence) {
    let Some(original) = evidence.command().cloned() else { return };
    let exists = |word: &str| lookup.exists(word);
    let (masked, values) = mask_and_collect(&exists, &[], |masker| masker.arguments(&original));
    let key = (!values.is_empty()).then(key).flatten();
    evidence.masking = Some(Masking {
        key_id: key.as_ref().map(Key::id),
        digests: key.iter().flat_map(|key| original.iter().map(|word| key.digest(word))).collect(),
        values, // Never saved. They are masked wherever the job's output repeats them.
    });
    if let Some(job) = evidence.blas.as_mut().and_then(|blas| blas.job.as_mut()) {
        job.command.clone_from(&masked);
    }
    let Some(job) = &mut evidence.job else { return };
    // The hint for `docker run` and the like repeats the job's words in reports of the first release.
    let changed: HashMap<_, _> =
        original.iter().zip(&masked).filter(|(old, new)| old != new).collect();
    for word in job.launcher.iter_mut().flat_map(|launcher| &mut launcher.command) {
        match changed.get(word) {
            Some(new) => word.clone_from(new),
            // The remote command of ssh, quoted as one word.
            None if word.starts_with('\'') => *word = MASK.to_owned(),
            None => {}
        }
    }
    job.command = masked;
}

/// Runs `mask` with a [`Masker`]. Returns its result and the values that were masked.
fn mask_and_collect<T>(
    exists: &dyn Fn(&str) -> bool,
    placeholders: &[String],
    mask: impl FnOnce(&mut Masker) -> T,
) -> (T, Vec<String>) {
    let mut values = Vec::new();
    let hide = &mut |value: &str| {
        values.push(value.to_owned());
        MASK.to_owned()
    };
    (mask(&mut Masker { exists, hide, placeholders }), values)
}

/// `[masked]1` for the first distinct value, `[masked]2` for the second, and so on.
fn numbered(seen: &mut Vec<String>, value: &str) -> String {
    let position = seen.iter().position(|known| known == value).unwrap_or(seen.len());
    seen.extend((position == seen.len()).then(|| value.to_owned()));
    format!("{MASK}{}", position + 1)
}

/// Masks the commands of `compare --run`, each a shell template and its `--vary` values. A secret that
/// not all share gets a number; those of templates and of each variable are numbered separately.
fn mask_experiment(lookup: &Lookup, sides: &mut [&mut Evidence]) {
    let original: Vec<Repeats> = sides.iter().filter_map(|side| side.repeats.clone()).collect();
    let text = |repeats: &Repeats| repeats.template.clone().unwrap_or_default();
    let varied = || original.iter().flat_map(|repeats| &repeats.varied);
    let names: Vec<String> = varied().map(|value| value.name.clone()).collect();
    let filled = |word: &str, repeats: &Repeats| template::fill(word, &repeats.varied);
    let exists = |word: &str| {
        lookup.exists(word)
            || word.contains('{') && original.iter().any(|one| lookup.exists(&filled(word, one)))
    };
    let masked_values =
        |script: String| mask_and_collect(&exists, &names, |masker| masker.script(&script)).1;
    let template_secrets: Vec<_> =
        original.iter().map(|repeats| masked_values(text(repeats))).collect();
    let command_secrets: Vec<_> =
        original.iter().map(|repeats| masked_values(experiment::command_line(repeats))).collect();
    // A `--vary` value may look harmless alone, and still be filled in after `--password`.
    let masked_in_commands: HashSet<_> = command_secrets.iter().flatten().collect();

    let (mut seen, mut seen_by_name) = (Vec::new(), HashMap::new());
    for (side, values) in sides.iter_mut().zip(&command_secrets) {
        let Some(repeats) = &mut side.repeats else { continue };
        let mut masking = Masking { values: values.clone(), ..Masking::default() };
        let is_shared =
            |value: &str| template_secrets.iter().all(|all| all.iter().any(|one| one == value));
        let hide = &mut |value: &str| {
            if is_shared(value) { MASK.to_owned() } else { numbered(&mut seen, value) }
        };
        repeats.template =
            Some(Masker { exists: &exists, hide, placeholders: &names }.script(&text(repeats)));
        for value in &mut repeats.varied {
            let (shown, _) =
                mask_and_collect(&exists, &[], |masker| masker.value(&value.name, &value.text));
            if shown != value.text || masked_in_commands.contains(&value.text) {
                masking.values.push(value.text.clone());
                value.text =
                    numbered(seen_by_name.entry(value.name.clone()).or_default(), &value.text);
            }
        }
        if let Some(job) = &mut side.job {
            job.command = experiment::command(repeats);
        }
        side.masking = Some(masking);
    }
}
