//! Saved reports: shown as they are, diagnosed again, compared, or taken as a fleet.
#![no_main]

use gpuwhy_diagnose::fleet::Node;
use gpuwhy_evidence::Snapshots;
use gpuwhy_report::{Report, saved};

fn explain(reports: Vec<Report>) -> Report {
    let (mut snapshots, mut kept) = (Snapshots::default(), Vec::new());
    for report in reports {
        kept.extend(report.findings_to_keep("input"));
        report.snapshots().for_each(|evidence| snapshots.add(evidence.clone()));
    }
    let mut report = Report::new("explain", snapshots.finish());
    report.add_findings(kept);
    report
}

fn fleet(reports: &[Report]) -> Report {
    // Four copies of the first report form a majority, from which the others may differ.
    let all = [&reports[0]; 4].into_iter().chain(&reports[1..]).enumerate();
    let nodes = all.map(|(number, report)| {
        let (findings, skipped) = (report.findings.clone(), report.skipped.clone());
        let name = format!("{}{number}", report.node.as_deref().unwrap_or_default());
        (name, Node::new(report.command.clone(), 0, &report.evidence, findings, skipped))
    });
    Report::of_fleet(nodes.collect(), Vec::new())
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut reports = match input.len() % 3 {
        0 => saved::parse_each(&saved::as_text(input)).into_iter().flatten().collect(),
        _ => saved::parse(&saved::as_text(input)).map(|(reports, _)| reports).unwrap_or_default(),
    };
    let report = match input.len() % 3 {
        _ if reports.is_empty() => return,
        0 => fleet(&reports),
        _ if reports.len() == 1 && reports[0].is_comparison_or_fleet() && input.len() % 3 == 1 => {
            reports.remove(0)
        }
        1 => explain(reports),
        _ => {
            let (first, last) = (reports[0].clone(), reports.pop().unwrap());
            let sides = [first, last].into_iter().flat_map(|report| report.into_sides("input"));
            Report::of_comparison(sides.collect(), None)
        }
    };
    report.why_incomplete();
    gpuwhy_fuzz::render(&report, input);
});

libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, most: usize, seed: u32| {
    match gpuwhy_fuzz::mutation::mutate(&data[..size], seed).filter(|new| new.len() <= most) {
        Some(new) => {
            data[..new.len()].copy_from_slice(&new);
            new.len()
        }
        None => libfuzzer_sys::fuzzer_mutate(data, size, most),
    }
});
