use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::NcclSocketFallback,
    title: "NCCL uses TCP sockets between nodes",
    detects: "NCCL on its socket transport when an RDMA device could not be opened, when the interface is an InfiniBand one, or when traffic is seen to cross between nodes. A job on one node does not use the network, so it is not reported.",
    matters: "Sockets give a fraction of RDMA's bandwidth, and NCCL falls back on them without a warning.",
    example: Pasted(
        "NCCL WARN NET/IB : Unable to open device mlx5_0\nNCCL INFO Using network Socket",
    ),
    fix: "If the nodes have InfiniBand or RoCE, make ibv_devinfo work where the job runs: install rdma-core, and give a container --device=/dev/infiniband --ulimit memlock=-1. With plain Ethernet there is nothing to change.",
    sources: &[sources::SOCKET_CASE, sources::NCCL_TROUBLESHOOTING],
    check: Check::Single(check),
};

/// For older releases of NCCL, which do not log the number of nodes.
fn has_all_ranks_on_one_host(evidence: &Evidence) -> bool {
    let lines = || evidence.messages_of(MessageKind::NcclRank);
    let different = |field| words::distinct(lines().filter_map(|line| line.text(field))).len();
    let ranks = lines().filter_map(|line| line.value::<usize>("count")).max();
    different("name") == 1 && ranks == Some(different("index"))
}

fn check(evidence: &Evidence) -> Option<Draft> {
    let interface = evidence.message(MessageKind::NcclSocketInterface);
    let in_use = (evidence.message(MessageKind::NcclUsesSockets))
        .or(evidence.message(MessageKind::NcclSocketChannel))
        .or(interface.filter(|_| !evidence.has(MessageKind::NcclUsesRdma)))?;
    let node_counts = evidence.messages_of(MessageKind::NcclNodes);
    let most_nodes = node_counts.filter_map(|message| message.value::<u32>("count")).max();
    let hosts = evidence.messages_of(MessageKind::NcclHost);
    let hosts = words::distinct(hosts.filter_map(|message| message.text("name")));
    let crosses_nodes =
        evidence.has(MessageKind::NcclSocketChannel) || most_nodes > Some(1) || hosts.len() > 1;
    if most_nodes == Some(1) || !crosses_nodes && has_all_ranks_on_one_host(evidence) {
        return None;
    }
    let disabled = evidence.switch("NCCL_IB_DISABLE");
    let names = interface.and_then(|message| message.text("rest")).unwrap_or_default();
    let has_rdma =
        names.starts_with("ib") || names.contains("]ib") || topology::has_rdma_adapter(evidence);
    let (severity, confidence, why) = if evidence.has(MessageKind::RdmaFailed) {
        (Warning, Certain, "because it could not open the RDMA device")
    } else if disabled.is_some() {
        let severity = if crosses_nodes || has_rdma { Warning } else { Note };
        (severity, Certain, "because NCCL_IB_DISABLE is set")
    } else if has_rdma {
        (Warning, Likely, "although the node has InfiniBand")
    } else if crosses_nodes {
        (Warning, Possible, "between nodes, having found no RDMA device")
    } else {
        (Note, Possible, "for any traffic between nodes")
    };
    let summary =
        format!("NCCL uses TCP sockets {why}; they are much slower than InfiniBand or RoCE");
    let quotes =
        environment::quotes_of(evidence, &[MessageKind::RdmaFailed, MessageKind::RdmaAbsent]);
    let draft = Draft::new(severity, confidence, summary).quotes(quotes).quotes(disabled);
    let enable = "If the nodes have a working InfiniBand or RoCE network:\n$ unset NCCL_IB_DISABLE";
    Some(draft.quote(in_use).when(disabled.is_some(), |draft| draft.fix(enable)))
}
