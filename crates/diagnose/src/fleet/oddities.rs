//! What is usual in one group, and who departs from it.

use std::cmp::Reverse;

use gpuwhy_evidence::Version;

use super::{Group, Member, Node, Outlier, Usual, UsualFigure, grouped, hostlist, names};
use crate::analysis::attributes::{self, Attribute, Layer};
use crate::analysis::metrics::{HOST_NOISE, Reading, TEST_NOISE};
use crate::analysis::probe::wording;
use crate::analysis::statistics;
use crate::{Severity, words};

/// Healthy nodes differ in these, or do on purpose.
const HARMLESS: [&str; 3] = [attributes::KERNEL, "persistence", "MIG"];
const NOT_FOUND: &str = "not found";
/// Fewer nodes say nothing about how much healthy ones vary.
const MANY_NODES: usize = 8;
/// However much a group varies, this much worse is odd.
const ALWAYS_ODD: f64 = 0.3;
/// How often chance alone may put some figure of a group beyond the limit.
const FALSE_ALARM_RATE: f64 = 0.01;

pub(crate) fn of(members: &[Member]) -> Group {
    let usual = members[0].1;
    let mut group = Group {
        model: usual.model.clone(),
        gpus: usual.gpus,
        nodes: names(members),
        ..Group::default()
    };
    group.nodes.sort_by(|a, b| hostlist::order(a).cmp(&hostlist::order(b)));
    missing_gpus(members, &mut group);
    // One without a GPU differs in everything, and those need not be of one kind.
    let members: Vec<Member> = members.iter().copied().filter(|(_, node)| node.gpus > 0).collect();
    stacks(&members, &mut group);
    findings(&members, &mut group);
    figures(&members, &mut group);
    group
}

fn missing_gpus(members: &[Member], group: &mut Group) {
    let usual = group.gpus;
    // MIG instances are listed one by one, so only none at all says something.
    let listed = |node: &Node| {
        let has_mig = node.traits.iter().any(|own| own.name == "MIG" && own.value != "off");
        Some(node.listed_gpus).filter(|count| *count > node.gpus && !has_mig)
    };
    let fewer =
        members.iter().copied().filter(|(_, node)| node.gpus < usual || listed(node).is_some());
    for alike in grouped(fewer, |(_, node)| (node.gpus, listed(node))) {
        let (count, listed) = (alike[0].1.gpus, listed(alike[0].1));
        let against =
            listed.map_or(format!("{usual} is usual"), |own| format!("Slurm lists {own}"));
        // Half as many may be a smaller machine, unless it is rare.
        let is_doubtful =
            listed.is_none() && count > 0 && 2 * count <= usual && 10 * alike.len() > members.len();
        group.oddities.push(Outlier {
            nodes: names(&alike),
            name: attributes::GPU_COUNT.to_owned(),
            description: format!("{}, where {against}", words::count(count, "GPU")),
            severity: if is_doubtful { Severity::Note } else { Severity::Warning },
            is_tie: false,
            advice: "Unless it was built with fewer, look for a lost GPU on that node.\n$ sudo \"$(command -v gpuwhy)\" check"
                .to_owned(),
        });
    }
}

fn stacks(members: &[Member], group: &mut Group) {
    let all = members
        .iter()
        .enumerate()
        .flat_map(|(at, (_, node))| node.traits.iter().map(move |own| (at, own)));
    for having in grouped(all, |(_, own)| &own.name) {
        let Attribute { name, layer, .. } = having[0].1;
        let absent = match layer {
            Layer::Variable => Some(attributes::UNSET),
            Layer::Library | Layer::Toolkit => Some(NOT_FOUND),
            _ => None,
        };
        let mut values: Vec<Option<&str>> =
            members.iter().map(|(_, node)| absent.filter(|_| node.is_whole)).collect();
        having.iter().for_each(|(at, own)| values[*at] = Some(&own.value));
        let known = members
            .iter()
            .copied()
            .zip(values)
            .filter_map(|(member, value)| Some((member, value?)));
        let mut by_value = grouped(known, |(_, value)| *value);
        by_value.sort_by_cached_key(|all| {
            Reverse((all.len(), all[0].1 != NOT_FOUND, all[0].1.parse::<Version>().ok()))
        });
        let shown: usize = by_value.iter().map(Vec::len).sum();
        // Such a variable holds something of the node's own, such as its name.
        if *layer == Layer::Variable && shown >= MANY_NODES && 2 * by_value.len() > shown {
            continue;
        }
        let (usual, count) = (by_value[0][0].1, by_value[0].len());
        if Some(usual) != absent {
            group.stack.push(Usual { name: name.clone(), usual: usual.to_owned(), nodes: count });
        }
        for odd in &by_value[1..] {
            let is_harmless = HARMLESS.contains(&name.as_str()) || attributes::is_route(name);
            let [own, usual] = [odd[0].1, usual].map(|value| words::shortened(value, 120));
            let others = if count == 1 {
                format!("{} has", by_value[0][0].0.0)
            } else {
                format!("{count} others have")
            };
            group.oddities.push(Outlier {
                nodes: odd.iter().map(|((node, _), _)| (*node).clone()).collect(),
                name: name.clone(),
                description: format!(
                    "{name} {own}, where {others} {}",
                    if Some(&*usual) == absent { "none" } else { &usual }
                ),
                severity: if is_harmless { Severity::Note } else { Severity::Warning },
                is_tie: odd.len() == count,
                advice: "Unless the difference is intended, make these nodes like the others; until then a job can behave differently there."
                    .to_owned(),
            });
        }
    }
}

fn findings(members: &[Member], group: &mut Group) {
    let all =
        members.iter().flat_map(|member| member.1.findings.iter().map(move |own| (*member, own)));
    for having in grouped(all.filter(|(_, own)| own.severity > Severity::Note), |(_, own)| &own.id)
    {
        let id = &having[0].1.id;
        let is_clear = |(_, node): &&Member| {
            node.findings.iter().all(|own| own.id != *id || own.severity == Severity::Note)
                && node.skipped.iter().all(|own| own.check != *id)
        };
        let (nodes, clear) = (
            words::distinct(having.iter().map(|((name, _), _)| name)),
            members.iter().filter(is_clear).count(),
        );
        if nodes.len() <= clear {
            group.oddities.push(Outlier {
                nodes,
                name: id.clone(),
                description: format!(
                    "{id}, which {} not",
                    if clear == 1 {
                        "the other has".to_owned()
                    } else {
                        format!("{clear} others have")
                    }
                ),
                severity: Severity::Warning,
                is_tie: false,
                advice: format!("See {id} above."),
            });
        }
    }
}

fn figures(members: &[Member], group: &mut Group) {
    let all =
        members.iter().flat_map(|(name, node)| node.readings.iter().map(move |own| (*name, own)));
    let kinds = grouped(all, |(_, own)| own.quantity.key);
    let tries: usize = kinds.iter().map(Vec::len).sum();
    // The normal tail beyond this is smaller than the rate, shared among all those tries.
    let deviations = (2.0 * (tries as f64 / FALSE_ALARM_RATE).ln()).sqrt();
    for all in kinds {
        let quantity = all[0].1.quantity;
        let (unit, sign) = (quantity.unit, quantity.unit.harm());
        let values: Vec<f64> = all.iter().map(|(_, own)| own.values[0]).collect();
        // Of two middle nodes, the better one.
        let merits = values.iter().map(|value| -sign * value);
        let median = -sign * statistics::upper_median(merits).unwrap_or_default();
        let (name, title) = (quantity.key.to_owned(), quantity.title.to_owned());
        group.figures.push(UsualFigure { name, title, unit, median });
        let least = if quantity.noise < HOST_NOISE { TEST_NOISE } else { quantity.noise };
        let spread =
            if values.len() < MANY_NODES { 0.0 } else { statistics::spread(&values, median) };
        let limit =
            (deviations * spread).min(ALWAYS_ODD * median).max(least * median).max(quantity.floor);
        let harm = |own: &Reading| sign * (own.values[0] - median);
        let odd = all.iter().filter(|(_, own)| harm(own) > limit);
        // What a busy host could explain is only a note.
        let is_grave =
            |own: &Reading| harm(own) > quantity.noise * median && quantity.noise < HOST_NOISE;
        for alike in grouped(odd, |(_, own)| is_grave(own)) {
            let range = wording::range(alike.iter().map(|(_, own)| own.values[0]), |value| {
                unit.number(value)
            });
            let place = alike[0]
                .1
                .place
                .as_ref()
                .filter(|_| alike.iter().all(|(_, own)| own.place == alike[0].1.place));
            let place = place.map(|place| format!(" ({place})")).unwrap_or_default();
            group.oddities.push(Outlier {
                nodes: alike.iter().map(|(name, _)| (*name).clone()).collect(),
                name: quantity.key.to_owned(),
                description: format!("{} of {range} {}{place}, where {} is usual", quantity.title, unit.symbol(), unit.number(median)),
                severity: if is_grave(alike[0].1) { Severity::Warning } else { Severity::Note },
                is_tie: false,
                advice: "Test it again while it is idle, and as root, so that more causes can be seen.\n$ sudo \"$(command -v gpuwhy)\" probe --load 60".to_owned(),
            });
        }
    }
}
