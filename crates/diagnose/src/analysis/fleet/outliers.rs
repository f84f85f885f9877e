//! What is usual in a group of nodes with the same hardware, and which nodes differ from it.

use std::cmp::Reverse;

use gpuwhy_evidence::{Version, upper_median};

use super::{Group, Member, Node, Outlier, Usual, UsualMetric, grouped, hostlist, merge, names};
use crate::analysis::attributes::{self, Attribute, Layer};
use crate::analysis::metrics::{HOST_NOISE, MetricSpec, Samples, TEST_NOISE};
use crate::analysis::probe::wording;
use crate::analysis::statistics;
use crate::finding::Severity::{Note, Warning};
use crate::words;

/// Healthy nodes often differ in these, so a difference is only a note.
const HARMLESS: [&str; 3] = [attributes::KERNEL, "persistence", "MIG"];
const NOT_FOUND: &str = "not found";
/// Fewer nodes say nothing about how much healthy ones vary.
const MANY_NODES: usize = 8;
/// A node that is worse by this share is an outlier, however much the group varies.
const ALWAYS_OUTLIER: f64 = 0.3;
/// How often chance alone may make some metric of some node an outlier.
const FALSE_ALARM_RATE: f64 = 0.01;

const FIND_LOST_GPU: &str = "Unless it was built with fewer, look for a lost GPU on that node.\n$ sudo \"$(command -v gpuwhy)\" check";
const MAKE_ALIKE: &str = "Unless the difference is intended, make these nodes like the others; until then a job can behave differently there.";
const TEST_AGAIN: &str = "Test it again while it is idle, and as root, so that more causes can be seen.\n$ sudo \"$(command -v gpuwhy)\" probe --load 60";

pub(super) fn of(members: &[Member]) -> Group {
    let usual = members[0].1;
    let (model, gpus) = (usual.model.clone(), usual.gpus);
    let mut group = Group { model, gpus, nodes: names(members), ..Group::default() };
    group.nodes.sort_by(|a, b| hostlist::order(a).cmp(&hostlist::order(b)));
    missing_gpus(members, &mut group);
    // Nodes without a GPU would differ in everything else too.
    let members: Vec<Member> = members.iter().copied().filter(|(_, node)| node.gpus > 0).collect();
    by_attributes(&members, &mut group);
    by_findings(&members, &mut group);
    by_metrics(&members, &mut group);
    group
}

fn missing_gpus(members: &[Member], group: &mut Group) {
    let usual = group.gpus;
    // Slurm's count, if it is higher. With MIG it counts instances, and so says nothing.
    let listed = |node: &Node| {
        let has_mig = node.attributes.iter().any(|mode| mode.name == "MIG" && mode.value != "off");
        Some(node.listed_gpus).filter(|count| *count > node.gpus && !has_mig)
    };
    let fewer =
        members.iter().copied().filter(|(_, node)| node.gpus < usual || listed(node).is_some());
    for alike in grouped(fewer, |(_, node)| (node.gpus, listed(node))) {
        let (count, listed) = (alike[0].1.gpus, listed(alike[0].1));
        let against =
            listed.map_or(format!("{usual} is usual"), |listed| format!("Slurm lists {listed}"));
        // Half as many GPUs may mean a smaller machine, unless such nodes are rare.
        let is_doubtful =
            listed.is_none() && count > 0 && 2 * count <= usual && 10 * alike.len() > members.len();
        group.outliers.push(Outlier {
            nodes: names(&alike),
            name: attributes::GPU_COUNT.to_owned(),
            description: format!("{}, where {against}", words::count(count, "GPU")),
            severity: if is_doubtful { Note } else { Warning },
            is_tie: false,
            advice: FIND_LOST_GPU.to_owned(),
        });
    }
}

fn by_attributes(members: &[Member], group: &mut Group) {
    let all = members.iter().enumerate().flat_map(|(position, (_, node))| {
        node.attributes.iter().map(move |attribute| (position, attribute))
    });
    for having in grouped(all, |(_, attribute)| &attribute.name) {
        let Attribute { name, layer, .. } = having[0].1;
        let absent = match layer {
            Layer::Variable => Some(attributes::UNSET),
            Layer::Library | Layer::Toolkit => Some(NOT_FOUND),
            _ => None,
        };
        let mut values: Vec<Option<&str>> =
            members.iter().map(|(_, node)| absent.filter(|_| node.is_complete)).collect();
        having.iter().for_each(|(position, attribute)| values[*position] = Some(&attribute.value));
        let known =
            members.iter().zip(values).filter_map(|((node, _), value)| Some((*node, value?)));
        let mut by_value = grouped(known, |(_, value)| *value);
        // The usual value is the most common; in a tie, the one that is installed, and newest.
        by_value.sort_by_cached_key(|nodes| {
            Reverse((nodes.len(), nodes[0].1 != NOT_FOUND, nodes[0].1.parse::<Version>().ok()))
        });
        let shown: usize = by_value.iter().map(Vec::len).sum();
        // A variable that differs on most nodes holds something like the node's name.
        if *layer == Layer::Variable && shown >= MANY_NODES && 2 * by_value.len() > shown {
            continue;
        }
        let ((example, usual), count) = (by_value[0][0], by_value[0].len());
        if Some(usual) != absent {
            group.environment.push(Usual {
                name: name.clone(),
                usual: usual.to_owned(),
                nodes: count,
            });
        }
        let is_harmless = HARMLESS.contains(&name.as_str()) || attributes::is_search_path(name);
        let others =
            if count == 1 { format!("{example} has") } else { format!("{count} others have") };
        let usual = words::shortened(if Some(usual) == absent { "none" } else { usual }, 120);
        for nodes in &by_value[1..] {
            let value = words::shortened(nodes[0].1, 120);
            group.outliers.push(Outlier {
                nodes: names(nodes),
                name: name.clone(),
                description: format!("{name} {value}, where {others} {usual}"),
                severity: if is_harmless { Note } else { Warning },
                is_tie: nodes.len() == count,
                advice: MAKE_ALIKE.to_owned(),
            });
        }
    }
}

/// Nodes with a warning or error that at least as many others were checked for and lack.
fn by_findings(members: &[Member], group: &mut Group) {
    let all = merge::with_names(members, |node| &node.findings);
    for having in grouped(all.filter(|(_, found)| found.severity > Note), |(_, found)| &found.id) {
        let id = &having[0].1.id;
        let is_clear = |(_, node): &&Member| {
            node.findings.iter().all(|finding| finding.id != *id || finding.severity == Note)
                && node.skipped.iter().all(|skipped| skipped.check != *id)
        };
        let nodes = words::distinct(having.iter().map(|(name, _)| name));
        let others = match members.iter().filter(is_clear).count() {
            clear if clear < nodes.len() => continue,
            1 => "the other has".to_owned(),
            clear => format!("{clear} others have"),
        };
        group.outliers.push(Outlier {
            nodes,
            name: id.clone(),
            description: format!("{id}, which {others} not"),
            severity: Warning,
            is_tie: false,
            advice: format!("See {id} above."),
        });
    }
}

fn by_metrics(members: &[Member], group: &mut Group) {
    let all = merge::with_names(members, |node| &node.samples);
    let by_metric = grouped(all, |(_, samples)| samples.metric.key);
    let tests: usize = by_metric.iter().map(Vec::len).sum();
    // Beyond this many standard deviations, the normal tail is under FALSE_ALARM_RATE / tests.
    let deviations = (2.0 * (tests as f64 / FALSE_ALARM_RATE).ln()).sqrt();
    for all in by_metric {
        let MetricSpec { key, title, unit, noise, floor, .. } = *all[0].1.metric;
        let sign = unit.worse_sign();
        let values: Vec<f64> = all.iter().map(|(_, samples)| samples.values[0]).collect();
        // With an even number of nodes, this takes the better of the two in the middle.
        let higher_is_better = values.iter().map(|value| -sign * value);
        let median = -sign * upper_median(higher_is_better).unwrap_or_default();
        group.metrics.push(UsualMetric { name: key.into(), title: title.into(), unit, median });
        let least = if noise < HOST_NOISE { TEST_NOISE } else { noise };
        let spread =
            if values.len() < MANY_NODES { 0.0 } else { statistics::spread(&values, median) };
        let limit =
            (deviations * spread).min(ALWAYS_OUTLIER * median).max(least * median).max(floor);
        let worse_by = |samples: &Samples| sign * (samples.values[0] - median);
        let outliers = all.iter().copied().filter(|(_, samples)| worse_by(samples) > limit);
        // What a busy host could explain is only a note.
        let is_severe =
            |samples: &Samples| worse_by(samples) > noise * median && noise < HOST_NOISE;
        for alike in grouped(outliers, |(_, samples)| is_severe(samples)) {
            let (first, symbol, usual) = (alike[0].1, unit.symbol(), unit.number(median));
            let values = alike.iter().map(|(_, samples)| samples.values[0]);
            let range = wording::range(values, |value| unit.number(value));
            let is_one_place = alike.iter().all(|(_, samples)| samples.place == first.place);
            let place = words::optional(" (", first.place.as_ref().filter(|_| is_one_place), ")");
            group.outliers.push(Outlier {
                nodes: names(&alike),
                name: key.to_owned(),
                description: format!("{title} of {range} {symbol}{place}, where {usual} is usual"),
                severity: if is_severe(first) { Warning } else { Note },
                is_tie: false,
                advice: TEST_AGAIN.to_owned(),
            });
        }
    }
}
