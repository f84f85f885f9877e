//! What `bake` did.

use gpuwhy_diagnose::words::{self, count};
use gpuwhy_evidence::{Bake, BakeOutcome, BakedFile, Evidence};

pub(crate) fn lines(evidence: &Evidence) -> Vec<(&'static str, String)> {
    let Some(bake) = &evidence.bake else { return Vec::new() };
    let assemblers =
        bake.assemblers.iter().map(|own| ("ptxas", format!("{} in {}", own.version, own.path)));
    let mut lines: Vec<_> = assemblers.collect();
    for file in &bake.files {
        let (path, reasons) = (&file.path, file.reasons.join("; "));
        match file.outcome {
            BakeOutcome::Baked => lines.push(("Baked", baked(file))),
            BakeOutcome::Restored => lines.push(("Restored", path.clone())),
            BakeOutcome::Failed | BakeOutcome::Left => {}
        }
        let label = if file.outcome == BakeOutcome::Failed { "Failed" } else { "Not baked" };
        lines.extend((!reasons.is_empty()).then(|| (label, format!("{path}: {reasons}"))));
    }
    let backups = words::distinct(bake.files.iter().filter_map(|file| file.backup.as_ref()));
    lines.extend(backups.into_iter().map(|path| ("Backup", path)));
    let earlier =
        words::distinct(bake.files.iter().filter_map(|file| file.earlier_backup.as_ref()));
    lines.extend(
        earlier.iter().map(|path| ("Backup", format!("{path}, of what had that name before"))),
    );
    lines
}

fn baked(file: &BakedFile) -> String {
    let (before, after) = (words::bytes(file.bytes_before), words::bytes(file.bytes_after));
    let link = file
        .was_link_to
        .as_ref()
        .map(|target| format!("; it was a link to {target}, which is unchanged"));
    let added = count(file.cubins_added, "cubin");
    format!("{}: {added} added, {before} to {after}{}", file.path, link.unwrap_or_default())
}

fn number(bake: &Bake, outcome: BakeOutcome) -> usize {
    bake.files.iter().filter(|file| file.outcome == outcome).count()
}

pub(crate) fn conclusion(evidence: &Evidence) -> Option<String> {
    let bake = evidence.bake.as_ref()?;
    let [baked, restored, failed] =
        [BakeOutcome::Baked, BakeOutcome::Restored, BakeOutcome::Failed]
            .map(|own| number(bake, own));
    let mut sentence = match (baked, restored) {
        (0, 0) if bake.files.is_empty() => format!("Nothing in {} needs baking.", bake.result),
        (0, 0) if failed > 0 => "Nothing was changed.".to_owned(),
        (0, 0) => "Nothing was baked.".to_owned(),
        (0, _) => format!("Restored {}.", count(restored, "file")),
        _ => format!(
            "Wrote {} in {}, with {} baked.",
            bake.result,
            words::seconds(bake.seconds),
            count(baked, "file")
        ),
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
    let bake =
        evidence.bake.as_ref().filter(|bake| bake.files.iter().any(|file| file.needs_jit))?;
    Some(format!("gpuwhy cache warm {}", words::path_argument(&bake.result)))
}
