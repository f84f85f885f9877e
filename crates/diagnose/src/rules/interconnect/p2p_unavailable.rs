use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::P2pUnavailable,
    title: "GPUs cannot reach each other directly",
    detects: "Pairs without peer access. That is a note, since it is normal for GeForce cards and across some sockets. It is a warning when no pair on an NVLink board has it, and an error when a program demanded it (CUDA error 217).",
    matters: "Traffic between those GPUs is staged through host memory. It works, with more latency and less bandwidth.",
    example: Pasted("Device=0 CANNOT Access Peer Device=1"),
    fix: "Nothing, for GeForce cards. Otherwise see with `nvidia-smi topo -m` whether the GPUs share a socket, and whether MIG or a virtual machine is in the way.",
    sources: &[sources::MULTI_GPU],
    check: Check::Single(check),
};

fn check(evidence: &Evidence) -> Option<Draft> {
    if let Some(error) = evidence.error(&["cudaErrorPeerAccessUnsupported"]) {
        let fix = "Turn the program's use of peer access off, or choose GPUs that have it. For NCCL:\n$ export NCCL_P2P_DISABLE=1";
        let summary =
            "the program failed because it needs peer access between GPUs that do not have it";
        return Some(Draft::new(Error, Certain, summary).quote(error).fix(fix));
    }
    let refused: Vec<_> = evidence.peers.access.iter().filter(|pair| !pair.possible).collect();
    // The CUDA samples also waive their peer test when there is only one GPU.
    let waived = evidence.message(MessageKind::PeerTestWaived).filter(|_| evidence.gpus.len() != 1);
    if refused.is_empty() && waived.is_none() {
        return None;
    }
    let pairs = words::distinct(refused.iter().map(|pair| words::pair(pair.from, pair.to)));
    let which = match pairs.as_slice() {
        [] => "the GPUs".to_owned(),
        [only] => only.clone(),
        _ => format!("{} pairs of GPUs", pairs.len()),
    };
    let on_one_board =
        evidence.gpus.iter().all(|gpu| topology::is_sxm(evidence, gpu) && gpu.mig != Some(true));
    let unexpected =
        on_one_board && !evidence.gpus.is_empty() && topology::has_no_peer_access(evidence);
    let remark = match (environment::has_geforce(evidence), unexpected) {
        (true, _) => ", which is normal for GeForce cards",
        (false, true) => ", although their board has NVLink",
        (false, false) => "",
    };
    let summary = format!(
        "there is no peer access between {which}{remark}; their copies go through the host's memory, which is slower"
    );
    let draft = Draft::new(if unexpected { Warning } else { Note }, Certain, summary);
    Some(draft.subjects(pairs).quotes(refused.iter().take(2)).quotes(waived))
}
