//! Describes what `bake` did.

use gpuwhy_diagnose::words::{self, count};
use gpuwhy_evidence::{Bake, BakeOutcome, BakedFile, Evidence};

use crate::layout::Lines;

pub(crate) fn add_lines(lines: &mut Lines, Bake { assemblers, files, .. }: &Bake) {
    let assemblers = assemblers.iter().map(|ptxas| format!("{} in {}", ptxas.version, ptxas.path));
    lines.add("ptxas", assemblers);
    for file in files {
        let (path, reasons) = (&file.path, file.reasons.join("; "));
        lines.add("Baked", (file.outcome == BakeOutcome::Baked).then(|| describe_baked(file)));
        lines.add("Restored", (file.outcome == BakeOutcome::Restored).then(|| path.clone()));
        let label = if file.outcome == BakeOutcome::Failed { "Failed" } else { "Not baked" };
        lines.add(label, (!reasons.is_empty()).then(|| format!("{path}: {reasons}")));
    }
    lines.add("Backup", words::distinct(files.iter().flat_map(|file| &file.backup)));
    let earlier = words::distinct(files.iter().flat_map(|file| &file.earlier_backup));
    lines.add("Backup", earlier.iter().map(|path| format!("{path}, of what had that name before")));
}

fn describe_baked(file: &BakedFile) -> String {
    let (before, after) = (words::bytes(file.bytes_before), words::bytes(file.bytes_after));
    let link = file.was_link_to.as_ref();
    let link = link.map(|target| format!("; it was a link to {target}, which is unchanged"));
    let added = count(file.cubins_added, "cubin");
    format!("{}: {added} added, {before} to {after}{}", file.path, link.unwrap_or_default())
}

pub(crate) fn conclusion(evidence: &Evidence) -> Option<String> {
    let bake = evidence.bake.as_ref()?;
    let [baked, restored, failed] =
        [BakeOutcome::Baked, BakeOutcome::Restored, BakeOutcome::Failed]
            .map(|outcome| bake.files.iter().filter(|file| file.outcome == outcome).count());
    let (result, time) = (&bake.result, words::seconds(bake.seconds));
    let mut sentence = match (baked, restored) {
        (0, 0) if bake.files.is_empty() => format!("Nothing in {result} needs baking."),
        (0, 0) if failed > 0 => "Nothing was changed.".to_owned(),
        (0, 0) => "Nothing was baked.".to_owned(),
        (0, _) => format!("Restored {}.", count(restored, "file")),
        _ => format!("Wrote {result} in {time}, with {} baked.", count(baked, "file")),
    };
    if failed > 0 && baked + restored > 0 {
        sentence += &format!(" {} failed, and stayed the same.", count(failed, "file"));
    }
    if bake.files.iter().any(|file| file.needs_jit) {
        sentence += " On the GPU's machine, the driver can compile what was not baked:";
    }
    Some(sentence)
}

pub(crate) fn next_command(evidence: &Evidence) -> Option<String> {
    let Bake { files, result, .. } = evidence.bake.as_ref()?;
    let command = format!("gpuwhy cache warm {}", words::path_argument(result));
    files.iter().any(|file| file.needs_jit).then_some(command)
}
