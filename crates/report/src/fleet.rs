//! A fleet, laid out once for every format.

use gpuwhy_diagnose::fleet::{self, Fleet, Group, Node, hostlist};
use gpuwhy_diagnose::words;
use gpuwhy_evidence::Absence;

use crate::Report;

const VALUE_CHARS: usize = 100;
const MAX_ODD_LINES: usize = 40;

impl Report {
    pub fn of_fleet(nodes: Vec<(String, Node)>, absent: Vec<(String, Absence)>) -> Self {
        let (fleet, diagnosis) = fleet::judge(nodes, absent);
        Self {
            findings: diagnosis.findings,
            skipped: diagnosis.skipped,
            fleet: Some(fleet),
            ..Self::empty("fleet")
        }
    }
}

pub(crate) fn lines(group: &Group) -> Vec<(&'static str, String)> {
    let stack = group.stack.iter().map(|own| {
        let share = if own.nodes < group.nodes.len() {
            format!(" (on {})", own.nodes)
        } else {
            String::new()
        };
        format!("{} {}{share}", own.name, words::shortened(&own.usual, VALUE_CHARS))
    });
    let figures =
        group.figures.iter().map(|own| format!("{} {}", own.title, own.unit.show(own.median)));
    let mut lines = vec![
        ("Nodes", hostlist::brief(&group.nodes)),
        ("Usual", stack.collect::<Vec<_>>().join(", ")),
        ("Speeds", figures.collect::<Vec<_>>().join(", ")),
    ];
    let odd = group.oddities.iter().take(MAX_ODD_LINES);
    lines.extend(
        odd.map(|own| ("Odd", format!("{}: {}", hostlist::brief(&own.nodes), own.description))),
    );
    let more = group.oddities.len().saturating_sub(MAX_ODD_LINES);
    lines.extend((more > 0).then(|| ("Odd", format!("{more} more, which are in the JSON"))));
    lines.retain(|(_, text)| !text.is_empty());
    lines
}

/// How many nodes are odd, unreachable and skipped.
pub(crate) fn counts(fleet: &Fleet) -> [(&'static str, usize); 3] {
    let oddities = fleet.groups.iter().flat_map(|group| &group.oddities);
    let absent = |is_unreachable: bool| {
        fleet
            .absent
            .iter()
            .filter(|own| own.absence.is_unreachable == is_unreachable)
            .map(|own| own.nodes.len())
            .sum()
    };
    [
        ("odd", words::distinct(oddities.flat_map(|own| &own.nodes)).len()),
        ("unreachable", absent(true)),
        ("skipped", absent(false)),
    ]
}

pub(crate) fn summary(fleet: &Fleet, has_alarm: bool) -> String {
    let others = counts(fleet).into_iter().filter(|(_, count)| *count > 0);
    let others = words::list(others.map(|(state, count)| {
        format!("{count} {} {state}", if count == 1 { "is" } else { "are" })
    }));
    let rest = match others.as_str() {
        "" if !has_alarm
            && fleet.groups.iter().any(|group| group.gpus > 0 && group.nodes.len() > 1) =>
        {
            ", and none is odd".to_owned()
        }
        "" => others,
        _ => format!("; {others}"),
    };
    format!("{} answered{rest}.", words::count(fleet.answered(), "node"))
}
