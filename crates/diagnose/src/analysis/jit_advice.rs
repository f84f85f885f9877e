//! The `gpuwhy bake` and `gpuwhy cache warm` commands that spare a job its JIT compilation.

use gpuwhy_evidence::{Arch, Binary, CodeSection, Evidence};

use crate::analysis::{code, environment};
use crate::words;

const MAX_FILES: usize = 4;
const STDIN: &str = "standard input";

/// The path to give to `cache warm`: the file, or the archive that holds it.
fn outermost(binary: &Binary) -> Option<&str> {
    let outer = binary.archive().unwrap_or(&binary.path);
    (outer != STDIN && !outer.starts_with("/dev/fd/")).then_some(outer)
}

/// The path to give to `bake`, and whether it is inside an image. `!` leads into an archive.
fn bakeable(evidence: &Evidence, binary: &Binary) -> Option<(String, bool)> {
    let is_for_windows = [".dll", ".exe", ".pyd"].iter().any(|end| binary.path.ends_with(end));
    let is_registered =
        binary.modules.iter().any(|modules| modules.place != CodeSection::Elsewhere);
    let was_tried =
        evidence.bake.as_ref().is_some_and(|bake| binary.path.starts_with(&bake.result));
    let is_cached = Binary::is_in_package_cache(&binary.path);
    if !binary.loadable || !is_registered || is_for_windows || is_cached || was_tried {
        return None;
    }
    if let Some(image) = evidence.images.iter().find(|image| image.holds(binary)) {
        let inner = binary.path.strip_prefix(&image.path)?.trim_start_matches(['!', '/']);
        return (!inner.contains('!')).then(|| (format!("/{inner}"), true));
    }
    let outer = outermost(binary)?;
    let is_in_wheel =
        outer.ends_with(".whl") && binary.path[outer.len()..].matches('!').count() == 1;
    (outer == binary.path || is_in_wheel).then(|| (outer.to_owned(), false))
}

fn bake(evidence: &Evidence, files: &[&Binary], gpus: &[Arch]) -> Option<String> {
    if code::force_jit_variable(evidence).is_some() {
        return None;
    }
    let found: Vec<_> = files.iter().filter_map(|file| bakeable(evidence, file)).collect();
    let is_in_image = found.first()?.1;
    let gpus = words::join(gpus, ",");
    // With the driver known, whichever ptxas is at hand will usually do.
    let version = environment::driver(evidence).map(|driver| &driver.value);
    let driver = words::optional(" --driver ", version, "");
    let (place, undo, backup) = match is_in_image {
        true => (", in a RUN line of the Dockerfile", "changes only the image", " --no-backup"),
        false => ("", "keeps a backup", ""),
    };
    let alike = found.iter().filter(|(_, in_image)| *in_image == is_in_image);
    let paths = words::distinct(alike.map(|(path, _)| path));
    let mut fix = format!(
        "Add the machine code to the file{place}. That needs neither source nor a GPU, and {undo}:"
    );
    for path in paths.iter().take(MAX_FILES) {
        let path = words::path_argument(path);
        fix += &format!("\n$ gpuwhy bake {path} --gpu {gpus}{driver} --in-place{backup}");
    }
    if let more @ 1.. = paths.len().saturating_sub(MAX_FILES) {
        let others = words::count(more, "other file");
        fix += &format!("\nFor the {others}, name a folder that holds them.");
    }
    Some(fix)
}

fn warm(files: &[&Binary]) -> Option<String> {
    let mut paths = words::distinct(files.iter().filter_map(|file| outermost(file)));
    if paths.len() > MAX_FILES {
        let is_path =
            |input: &&String| files.iter().any(|file| file.path.starts_with(input.as_str()));
        let inputs =
            files.iter().map(|file| file.found_in.as_ref().filter(is_path).unwrap_or(&file.path));
        paths = words::distinct(inputs.filter(|input| *input != STDIN));
    }
    let arguments = words::join(paths.iter().map(|path| words::path_argument(path)), " ");
    (!paths.is_empty()).then(|| format!("$ gpuwhy cache warm {arguments}"))
}

/// `files` need compiling, the slowest first. `rebuild` says how to get a proper build.
pub(crate) fn fix(evidence: &Evidence, files: &[&Binary], gpus: &[Arch], rebuild: &str) -> String {
    let bake = bake(evidence, files, gpus);
    let opening = if bake.is_some() { "Or edit nothing, and have" } else { "Have" };
    let warm = warm(files).map(|command| {
        format!("{opening} that GPU's driver compile it once, on all cores:\n{command}")
    });
    let quick: Vec<String> = bake.into_iter().chain(warm).collect();
    match quick.is_empty() {
        true => rebuild.to_owned(),
        false => format!("{}\nA proper build is better still. {rebuild}", quick.join("\n")),
    }
}
