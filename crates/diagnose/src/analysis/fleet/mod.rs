//! Groups a cluster's nodes by their hardware, and finds the outliers in each group.

pub mod hostlist;
pub(crate) mod merge;
mod node;
mod outliers;
pub(crate) mod report;

use std::cmp::Reverse;

use gpuwhy_evidence::{Absence, FindingId, Skipped};

use crate::analysis::grouped;
use crate::words;
pub use node::Node;
pub(crate) use node::newest;
pub(crate) use report::*;

/// A node that gave a report, with its name.
pub(crate) type Member<'a> = (&'a String, &'a Node);

/// With more reasons than this, those that differ only in numbers become one.
const MAX_REASONS: usize = 30;

fn names<T>(members: &[(&String, T)]) -> Vec<String> {
    members.iter().map(|(name, _)| (*name).clone()).collect()
}

/// Whether the nodes in `few` are probably like `many` but have lost GPUs, and not just smaller.
fn have_lost_gpus(few: &[Member], many: &[Member]) -> bool {
    let (node, usual) = (few[0].1, many[0].1);
    let is_few = few.len() <= (many.len() / if 2 * node.gpus > usual.gpus { 2 } else { 4 }).max(1)
        && many.len() > 1;
    // Machines are not built with 3, 5 or 7 GPUs.
    let is_one_short = node.gpus > 1 && node.gpus % 2 == 1 && usual.gpus == node.gpus + 1;
    // Without a GPU, only its name says what it should be.
    let is_same_kind = usual.model == node.model
        || node.gpus == 0 && many.iter().any(|(name, _)| family(name) == family(few[0].0));
    is_same_kind && node.gpus < usual.gpus && (is_few || is_one_short)
}

/// `gpu` of `gpu17`.
fn family(name: &str) -> &str {
    hostlist::order(name).0
}

/// Groups nodes by GPU model and count. The first node of each group has its usual count.
fn by_hardware<'a>(members: &[Member<'a>]) -> Vec<Vec<Member<'a>>> {
    let key = |(name, node): &Member<'a>| {
        (&node.model, node.gpus, (node.gpus == 0).then(|| family(name)))
    };
    let mut kinds = grouped(members.iter().copied(), key);
    kinds.sort_by_key(|kind| Reverse((kind[0].1.gpus > 0, kind.len(), kind[0].1.gpus)));
    let (mut groups, mut without) = (Vec::<Vec<Member>>::new(), Vec::new());
    for kind in kinds {
        match groups.iter_mut().find(|group| have_lost_gpus(&kind, group)) {
            Some(group) => group.extend(kind),
            None if kind[0].1.gpus == 0 => without.extend(kind),
            None => groups.push(kind),
        }
    }
    groups.extend((!without.is_empty()).then_some(without));
    groups
}

/// Groups the nodes that gave no report by their reason. Of a node's reasons, the first counts.
fn absent(mut all: Vec<(String, Absence)>) -> Vec<AbsentNodes> {
    all.sort_by(|(a, _), (b, _)| hostlist::order(a).cmp(&hostlist::order(b)));
    all.dedup_by(|(a, _), (b, _)| a == b);
    let are_many = words::distinct(all.iter().map(|(_, why)| &why.reason)).len() > MAX_REASONS;
    let key = |(_, Absence { reason, is_unreachable }): &(String, Absence)| {
        (*is_unreachable, if are_many { merge::without_numbers(reason) } else { reason.clone() })
    };
    let joined = |all: Vec<(String, Absence)>| {
        let (first, mut absence) = all[0].clone();
        if all.iter().any(|(_, other)| *other != absence) {
            absence.reason = format!("for example on {first}, {}", absence.reason);
        }
        AbsentNodes { absence, nodes: all.into_iter().map(|(name, _)| name).collect() }
    };
    grouped(all, key).into_iter().map(joined).collect()
}

pub(crate) fn group(members: &[Member], silent: impl Iterator<Item = (String, Absence)>) -> Fleet {
    let groups = by_hardware(members).iter().map(|group| outliers::of(group)).collect();
    Fleet { groups, absent: absent(silent.collect()) }
}

/// `outdated` is the number of reports that were ignored in favour of newer ones.
pub(crate) fn skipped(fleet: &Fleet, members: &[Member], outdated: usize) -> Vec<Skipped> {
    let unavailable = fleet.absent.iter().filter(|group| !group.absence.is_unreachable);
    let mut all = Vec::new();
    for AbsentNodes { nodes, absence } in unavailable {
        all.push(Skipped::new(hostlist::brief(nodes), &absence.reason));
    }
    let mut skip = |nodes: Vec<String>, reason: &str| {
        let reason = format!("{}: {reason}", hostlist::brief(&nodes));
        all.extend((!nodes.is_empty()).then(|| Skipped::new(FindingId::OddNode, reason)));
    };
    let lone = fleet.groups.iter().filter(|group| group.nodes.len() == 1 && group.gpus > 0);
    skip(lone.flat_map(|group| group.nodes.clone()).collect(), "no other node has the same GPUs");
    let untested = members.iter().filter(|(_, node)| node.gpus > 0 && node.samples.is_empty());
    let reason = "no speeds were measured; that takes --probe, or reports of `gpuwhy probe`";
    skip(untested.map(|(name, _)| name.to_string()).collect(), reason);
    if outdated > 0 {
        let reports = words::count(outdated, "report");
        all.push(Skipped::new("input", reports + " ignored for a newer one of the same node"));
    }
    all.extend(merge::skipped(members));
    all
}
