//! Builds and describes the report of `fleet`. An odd node differs from the rest of its group.

use gpuwhy_diagnose::fleet::{self, Fleet, Group, Node, hostlist};
use gpuwhy_diagnose::words;
use gpuwhy_evidence::Absence;
use itertools::Itertools;

use crate::Report;
use crate::layout::Lines;

const MAX_VALUE_CHARS: usize = 100;
const MAX_ODD_LINES: usize = 40;

impl Report {
    pub fn of_fleet(nodes: Vec<(String, Node)>, absent: Vec<(String, Absence)>) -> Self {
        let (fleet, diagnosis) = fleet::judge(nodes, absent);
        let (findings, skipped) = (diagnosis.findings, diagnosis.skipped);
        Self { findings, skipped, fleet: Some(fleet), ..Self::empty("fleet") }
    }
}

pub(crate) fn lines(group: &Group) -> Lines {
    let mut usual = group.environment.iter().map(|setting| {
        let value = words::shortened(&setting.usual, MAX_VALUE_CHARS);
        let (text, nodes) = (format!("{} {value}", setting.name), setting.nodes);
        if nodes < group.nodes.len() { format!("{text} (on {nodes})") } else { text }
    });
    let speeds = group.metrics.iter();
    let mut speeds =
        speeds.map(|speed| format!("{} {}", speed.title, speed.unit.show(speed.median)));
    let mut lines = Lines::default();
    lines.add("Nodes", [hostlist::brief(&group.nodes)]);
    lines.add("Usual", [usual.join(", ")]);
    lines.add("Speeds", [speeds.join(", ")]);
    for outlier in group.outliers.iter().take(MAX_ODD_LINES) {
        lines.add("Odd", [format!("{}: {}", hostlist::brief(&outlier.nodes), outlier.description)]);
    }
    let more = group.outliers.len().saturating_sub(MAX_ODD_LINES);
    lines.add("Odd", (more > 0).then(|| format!("{more} more, which are in the JSON")));
    lines
}

/// How many nodes are odd, unreachable and skipped.
pub(crate) fn counts(fleet: &Fleet) -> [(&'static str, usize); 3] {
    let outliers = fleet.groups.iter().flat_map(|group| &group.outliers);
    let odd = words::distinct(outliers.flat_map(|outlier| &outlier.nodes)).len();
    let absent = |unreachable: bool| {
        let entries =
            fleet.absent.iter().filter(|entry| entry.absence.is_unreachable == unreachable);
        entries.map(|entry| entry.nodes.len()).sum()
    };
    [("odd", odd), ("unreachable", absent(true)), ("skipped", absent(false))]
}

pub(crate) fn summary(fleet: &Fleet, has_problem: bool) -> String {
    let clause =
        |(state, count)| format!("{count} {} {state}", if count == 1 { "is" } else { "are" });
    let others = words::list(counts(fleet).into_iter().filter(|(_, count)| *count > 0).map(clause));
    let has_compared = fleet.groups.iter().any(|group| group.gpus > 0 && group.nodes.len() > 1);
    let rest = match others.as_str() {
        "" if has_compared && !has_problem => ", and none is odd".to_owned(),
        "" => others,
        _ => format!("; {others}"),
    };
    format!("{} answered{rest}.", words::count(fleet.answered(), "node"))
}
