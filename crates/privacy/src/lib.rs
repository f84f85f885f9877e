//! Masks the commands in evidence, which takes a look at the files that they name.

mod key;
mod users;

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use gpuwhy_evidence::redact::{MASK, Masker, is_program};
use gpuwhy_evidence::{Evidence, Launcher, Masking, Repeats};

use gpuwhy_profile::experiment::{self, template};
use gpuwhy_sys::Machine;
use key::Key;
pub use users::users;

/// Where a command's words are looked up as files.
pub struct Lookup {
    folder: PathBuf,
    home: Option<PathBuf>,
    programs: Vec<PathBuf>,
}

impl Lookup {
    /// From the folder of that process, or else gpuwhy's own.
    pub fn new(machine: &Machine, pid: Option<u32>) -> Self {
        let folder = pid.and_then(|pid| std::fs::read_link(format!("/proc/{pid}/cwd")).ok());
        let programs =
            std::env::split_paths(&machine.raw_variable("PATH").unwrap_or_default()).collect();
        Self { folder: folder.unwrap_or_default(), home: machine.folder("HOME"), programs }
    }

    fn exists(&self, word: &str) -> bool {
        let at_home = || Some(self.home.as_ref()?.join(word.strip_prefix("~/")?));
        let is_there = |path: &Path| path.symlink_metadata().is_ok();
        !word.is_empty()
            && (is_there(&at_home().unwrap_or_else(|| self.folder.join(word)))
                || !word.contains('/') && self.programs.iter().any(|bin| is_there(&bin.join(word))))
    }
}

/// Masks those that are not masked yet. Several are the sides of a comparison. `is_saved` says
/// whether the evidence is going into a JSON report.
pub fn mask_commands<'a>(
    machine: &Machine,
    lookup: &Lookup,
    is_saved: bool,
    all: impl IntoIterator<Item = &'a mut Evidence>,
) {
    let unmasked = all.into_iter().filter(|evidence| evidence.masking.is_none());
    let (mut scripts, jobs): (Vec<_>, Vec<_>) = unmasked
        .partition(|evidence| evidence.repeats.as_ref().is_some_and(|own| own.template.is_some()));
    jobs.into_iter()
        .for_each(|evidence| mask_job(lookup, || Key::of_this_user(machine, is_saved), evidence));
    mask_experiment(lookup, &mut scripts);
}

/// The job's program and its image, which stand on either side of `gpuwhy run --` there.
fn programs_of(launcher: &Launcher) -> Vec<String> {
    let words = &launcher.command;
    let Some(at) = words.windows(2).position(|pair| pair == ["run", "--"]) else {
        return Vec::new();
    };
    let has_image = ["docker", "podman", "nerdctl"].contains(&launcher.name.as_str());
    let image = words[..at].iter().rfind(|word| *word != "gpuwhy").filter(|_| has_image);
    // What follows an image may be an argument of its entry point.
    let program = words.get(at + 2).filter(|word| !has_image || word.starts_with(['/', '.']));
    image.into_iter().chain(program).filter(|word| is_program(word)).cloned().collect()
}

fn mask_job(lookup: &Lookup, key: impl Fn() -> Option<Key>, evidence: &mut Evidence) {
    let Some(given) = evidence.command().cloned() else { return };
    let launcher = evidence.job.as_ref().and_then(|job| job.launcher.as_ref());
    let programs = launcher.map(programs_of).unwrap_or_default();
    let exists = |word: &str| programs.iter().any(|program| program == word) || lookup.exists(word);
    let (masked, values) = collecting(&exists, &[], |masker| masker.arguments(&given));
    let key = (!values.is_empty()).then(key).flatten();
    evidence.masking = Some(Masking {
        key_id: key.as_ref().map(Key::id),
        digests: key.iter().flat_map(|key| given.iter().map(|word| key.digest(word))).collect(),
        values,
    });
    if let Some(job) = evidence.blas.as_mut().and_then(|blas| blas.job.as_mut()) {
        job.command.clone_from(&masked);
    }
    let Some(job) = &mut evidence.job else { return };
    // A word that is masked in one place is masked in all.
    let changed: HashMap<_, _> =
        given.iter().zip(&masked).filter(|(old, new)| old != new).collect();
    for word in job.launcher.iter_mut().flat_map(|launcher| &mut launcher.command) {
        match changed.get(word) {
            Some(new) => word.clone_from(new),
            // The words for ssh's far shell, joined.
            None if word.starts_with('\'') => *word = MASK.to_owned(),
            None => {}
        }
    }
    job.command = masked;
}

/// What `mask` gives, and the values that it masked.
fn collecting<T>(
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

/// `[masked]1` for the first value that it is given, `[masked]2` for the next other one.
fn numbered(seen: &mut Vec<String>, value: &str) -> String {
    let position = seen.iter().position(|known| known == value).unwrap_or(seen.len());
    seen.extend((position == seen.len()).then(|| value.to_owned()));
    format!("{MASK}{}", position + 1)
}

/// The commands of `compare --run`. A value that not all of them share gets a number.
fn mask_experiment(lookup: &Lookup, sides: &mut [&mut Evidence]) {
    let given: Vec<Repeats> = sides.iter().filter_map(|side| side.repeats.clone()).collect();
    let text = |repeats: &Repeats| repeats.template.clone().unwrap_or_default();
    let varied = || given.iter().flat_map(|repeats| &repeats.varied);
    let names: Vec<String> = varied().map(|value| value.name.clone()).collect();
    let exists = |word: &str| {
        lookup.exists(word)
            || word.contains('{')
                && given.iter().any(|repeats| lookup.exists(&template::fill(word, &repeats.varied)))
    };
    let hidden_in = |script: String| collecting(&exists, &names, |masker| masker.script(&script)).1;
    let of_templates: Vec<_> = given.iter().map(|repeats| hidden_in(text(repeats))).collect();
    let of_commands: Vec<_> =
        given.iter().map(|repeats| hidden_in(experiment::name(repeats))).collect();
    // Such as a number that goes to `--password`.
    let in_a_secrets_place: HashSet<_> = of_commands.iter().flatten().collect();

    let (mut seen, mut seen_of_name) = (Vec::new(), HashMap::new());
    for (side, values) in sides.iter_mut().zip(&of_commands) {
        let Some(repeats) = &mut side.repeats else { continue };
        let mut masking = Masking { values: values.clone(), ..Masking::default() };
        let hide = &mut |value: &str| match of_templates
            .iter()
            .all(|own| own.iter().any(|own| own == value))
        {
            true => MASK.to_owned(),
            false => numbered(&mut seen, value),
        };
        repeats.template =
            Some(Masker { exists: &exists, hide, placeholders: &names }.script(&text(repeats)));
        for value in &mut repeats.varied {
            let (shown, _) =
                collecting(&exists, &[], |masker| masker.value(&value.name, &value.text));
            if shown != value.text || in_a_secrets_place.contains(&value.text) {
                masking.values.push(value.text.clone());
                value.text =
                    numbered(seen_of_name.entry(value.name.clone()).or_default(), &value.text);
            }
        }
        if let Some(job) = &mut side.job {
            job.command = experiment::command(repeats);
        }
        side.masking = Some(masking);
    }
}
