use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::ForwardCompatUnsupported,
    title: "A newer libcuda is used on a GPU that does not allow it",
    detects: "CUDA error 804, or a forward-compatibility libcuda that is picked on a GeForce card.",
    matters: "Forward compatibility runs a newer libcuda over an older kernel module, on data-centre GPUs and a few others only. Elsewhere CUDA does not start. CUDA images carry such a library.",
    example: Pasted("Error 804: forward compatibility was attempted on non supported HW"),
    fix: "In a container, use an image for a CUDA release that the host's driver supports, or remove /usr/local/cuda/compat from the image, or upgrade that driver. Outside a container, reboot: the driver was upgraded, and the old one is still loaded.",
    sources: &[sources::FORWARD_COMPATIBILITY],
    check: Check::Single(check),
};

fn check(evidence: &Evidence) -> Option<Draft> {
    let compat = environment::compat_libcuda(evidence);
    let geforce = evidence.gpus.iter().find(|gpu| environment::is_geforce(evidence, gpu));
    let error = evidence.error(&["cudaErrorCompatNotSupportedOnDevice"]);
    let predicted = compat.is_some() && geforce.is_some() && !evidence.is_live();
    if error.is_none() && !predicted {
        return None;
    }
    let gpu = geforce.or(evidence.gpus.first()).map_or("GPU", Gpu::model);
    let summary = format!(
        "CUDA cannot start: a libcuda newer than {} was loaded, which the {gpu} does not support",
        environment::the_driver(evidence)
    );
    let draft = Draft::new(Error, if error.is_some() { Certain } else { Likely }, summary)
        .subjects(compat.and_then(|library| library.path.as_ref()))
        .quotes(error)
        .quotes(compat);
    // Without a compatibility package, a newer libcuda is a driver upgrade that needs a reboot.
    let may_be_upgrade = compat.is_none() && !evidence.in_container();
    Some(draft.when(may_be_upgrade, |draft| draft.unless(&[DriverLibraryMismatch])))
}
