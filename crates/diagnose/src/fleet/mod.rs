//! Finds the nodes that are unlike others with the same hardware. docs/fleet.md has the method.

pub mod hostlist;
mod node;
mod oddities;
mod record;
mod shared;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use gpuwhy_evidence::{Absence, Skipped};

use crate::rules::{fleet::node_unreachable, fleet::odd_node};
use crate::{Diagnosis, Severity, engine::ranking, words};
pub use node::Node;
pub use record::*;

type Member<'a> = (&'a String, &'a Node);

/// With more reasons than this, those that differ only in numbers become one.
const MAX_REASONS: usize = 30;

fn names(members: &[Member]) -> Vec<String> {
    members.iter().map(|(name, _)| (*name).clone()).collect()
}

/// Sorts into lists by a key, in order of first appearance.
fn grouped<T, K: Ord>(all: impl IntoIterator<Item = T>, key: impl Fn(&T) -> K) -> Vec<Vec<T>> {
    let (mut places, mut lists) = (BTreeMap::new(), Vec::<Vec<T>>::new());
    for item in all {
        let place = *places.entry(key(&item)).or_insert(lists.len());
        lists.resize_with(lists.len().max(place + 1), Vec::new);
        lists[place].push(item);
    }
    lists
}

/// Whether `few` have probably lost GPUs, and are no smaller kind of machine than `many`.
fn have_lost_gpus(few: &[Member], many: &[Member]) -> bool {
    let (own, usual) = (few[0].1, many[0].1);
    let is_few = few.len() <= (many.len() / if 2 * own.gpus > usual.gpus { 2 } else { 4 }).max(1)
        && many.len() > 1;
    // Nobody builds a machine with seven.
    let is_unbuilt = own.gpus > 1 && own.gpus % 2 == 1 && usual.gpus == own.gpus + 1;
    // Without a GPU, only its name says what it should be.
    let is_kin = usual.model == own.model
        || own.gpus == 0 && many.iter().any(|(name, _)| family(name) == family(few[0].0));
    is_kin && own.gpus < usual.gpus && (is_few || is_unbuilt)
}

/// `gpu` of `gpu17`.
fn family(name: &str) -> &str {
    hostlist::order(name).0
}

/// The first member of each has the usual number of GPUs.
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

/// Of a node's several reasons, the first counts.
fn absent(mut all: Vec<(String, Absence)>, nodes: &BTreeMap<String, Node>) -> Vec<AbsentNodes> {
    all.retain(|(name, _)| !nodes.contains_key(name));
    all.sort_by(|(a, _), (b, _)| hostlist::order(a).cmp(&hostlist::order(b)));
    all.dedup_by(|(a, _), (b, _)| a == b);
    let are_many = words::distinct(all.iter().map(|(_, own)| &own.reason)).len() > MAX_REASONS;
    let key = |(_, own): &(String, Absence)| {
        (
            own.is_unreachable,
            if are_many { shared::without_numbers(&own.reason) } else { own.reason.clone() },
        )
    };
    let joined = |all: Vec<(String, Absence)>| {
        let (first, mut absence) = all[0].clone();
        if all.iter().any(|(_, own)| *own != absence) {
            absence.reason = format!("for example on {first}, {}", absence.reason);
        }
        AbsentNodes { absence, nodes: all.into_iter().map(|(name, _)| name).collect() }
    };
    grouped(all, key).into_iter().map(joined).collect()
}

pub fn judge(reports: Vec<(String, Node)>, silent: Vec<(String, Absence)>) -> (Fleet, Diagnosis) {
    let (nodes, passed_over) = node::newest(reports);
    let mut members: Vec<Member> = nodes.iter().collect();
    members.sort_by_key(|(name, _)| hostlist::order(name));
    let groups = by_hardware(&members).iter().map(|group| oddities::of(group)).collect();
    let fleet = Fleet { groups, absent: absent(silent, &nodes) };

    let mut findings = shared::findings(&members);
    let odd =
        odd_node::check(&fleet).into_iter().map(|draft| ranking::uncited(&odd_node::RULE, draft));
    findings.extend(odd);
    findings.extend(
        node_unreachable::check(&fleet)
            .map(|draft| ranking::uncited(&node_unreachable::RULE, draft)),
    );
    findings.sort_by_key(|finding| finding.severity == Severity::Note);

    let mut skipped = gaps(&fleet, &members);
    skipped.extend((passed_over > 0).then(|| {
        Skipped::new(
            "input",
            format!(
                "{} passed over for a newer one of the same node",
                words::count(passed_over, "report")
            ),
        )
    }));
    skipped.extend(shared::skipped(&members));
    (fleet, Diagnosis { findings, skipped })
}

fn gaps(fleet: &Fleet, members: &[Member]) -> Vec<Skipped> {
    let excused = fleet.absent.iter().filter(|own| !own.absence.is_unreachable);
    let mut all: Vec<Skipped> =
        excused.map(|own| Skipped::new(hostlist::brief(&own.nodes), &own.absence.reason)).collect();
    let mut skip = |nodes: Vec<String>, reason: &str| {
        all.extend((!nodes.is_empty()).then(|| {
            Skipped::new(odd_node::RULE.id, format!("{}: {reason}", hostlist::brief(&nodes)))
        }));
    };
    let lone = fleet.groups.iter().filter(|group| group.nodes.len() == 1 && group.gpus > 0);
    skip(lone.flat_map(|group| group.nodes.clone()).collect(), "no other node has the same GPUs");
    let untested: Vec<Member> = members
        .iter()
        .copied()
        .filter(|(_, node)| node.gpus > 0 && node.readings.is_empty())
        .collect();
    skip(
        names(&untested),
        "no speeds were measured; that takes --probe, or reports of `gpuwhy probe`",
    );
    all
}
