//! The report as one self-contained page. maud escapes everything that came from the input, and
//! the page's content security policy also forbids scripts and requests.

mod curve;
mod elements;
mod intervals;
mod job;
mod pci;
mod source;

use gpuwhy_diagnose::analysis::job::profiled;
use gpuwhy_diagnose::compare::Comparison;
use gpuwhy_diagnose::{Finding, words};
use maud::{DOCTYPE, Markup, PreEscaped, html};

pub(crate) use self::elements::{fix, prose, sources};
use self::elements::{labelled, table};
use crate::finding::{fix_with_gain, qualifiers, quote_line};
use crate::layout::Lines;
use crate::snapshot::Snapshot;
use crate::{Report, blas, comparison, fleet, inventory, lines, pairs, probe};

const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'";

pub(crate) fn page(title: &str, body: Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                title { (title) }
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta name="referrer" content="no-referrer";
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body { h1 { (title) } (body) }
        }
    };
    page.into_string() + "\n"
}

pub(crate) fn render(report: &Report) -> String {
    let body = html! {
        p.soft { "Made by gpuwhy " (report.tool_version) " at " (report.time) }
        p.lead { (report.summary()) }
        @if let Some(sentence) = report.conclusion() { p { (prose(&sentence)) } }
        @if let Some(command) = report.next_command() { pre.command { (command) } }
        @if let Some(compared) = &report.comparison { (labelled(&comparison::sides(report, compared))) }
        @if !report.findings.is_empty() {
            h2 { "Findings" }
            @for one in &report.findings { (finding(one, report)) }
        }
        @if let Some(compared) = &report.comparison {
            (comparison_sections(report, compared))
        } @else {
            @for machine in Snapshot::all(report) { (snapshot(report, &machine)) }
        }
        @for group in report.fleet.iter().flat_map(|fleet| &fleet.groups) {
            (section(&group.describe(), labelled(&fleet::lines(group))))
        }
        @if !report.skipped.is_empty() {
            h2 { "Not checked" }
            ul { @for (checks, reason) in report.skipped_by_reason() { li { b { (checks) ": " } (prose(reason)) } } }
        }
    };
    page(&format!("gpuwhy {}", report.command), body)
}

fn finding(finding: &Finding, report: &Report) -> Markup {
    let quotes: Vec<String> = finding.evidence.iter().map(quote_line).collect();
    html! {
        article class=(finding.severity) {
            h3 {
                span.severity { (finding.severity) } ": " (finding.id) " "
                span.soft { "(" (qualifiers(finding, report)) ")" }
            }
            p { (finding.summary) }
            @if !finding.locations.is_empty() { pre { (lines::of_finding(finding).join("\n")) } }
            @if !quotes.is_empty() { pre.evidence { (quotes.join("\n")) } }
            (fix(&fix_with_gain(finding)))
            (sources(&finding.references))
        }
    }
}

/// A heading, unless there is nothing to put under it.
fn section(heading: &str, content: Markup) -> Markup {
    html! { @if !content.0.is_empty() { h2 { (heading) } (content) } }
}

fn snapshot(report: &Report, snapshot: &Snapshot) -> Markup {
    let Snapshot { number, evidence, inventory, job, grid } = snapshot;
    let is_here = |finding: &&Finding| finding.snapshot.is_none_or(|of| of == number.unwrap_or(1));
    let findings: Vec<&Finding> = report.findings.iter().filter(is_here).collect();
    let matrices = probe::rates(evidence).into_iter().chain(pairs::pasted(evidence));
    html! {
        @if let Some(number) = number { h2 { "Snapshot " (number) } }
        (section("The lines", html! { @if let Some(job) = job { (source::listing(job)) (source::flame_graphs(job)) } }))
        (section("The job", html! { @if let Some(job) = job { (job::pictures(job)) (labelled(&crate::job::all_lines(job, evidence))) } }))
        (section("GPU code", html! { @if let Some(grid) = grid { (elements::grid(grid)) } }))
        (section("Measurements", html! {
            @for matrix in matrices { (elements::heat_map(&matrix)) }
            @for timings in evidence.blas.iter().flat_map(|blas| &blas.curves) { (curve::picture(timings)) }
            @for one in blas::tables(evidence).iter().chain(&probe::tables(evidence)) { (table(one)) }
        }))
        (section("PCIe", pci::tree(evidence, &findings)))
        (section("What was seen", labelled(inventory)))
    }
}

fn differences(compared: &Comparison) -> Markup {
    let (shown, more) = comparison::differences(compared);
    html! {
        div.wide { table {
            tr { th {} @for side in &compared.sides { th.words scope="col" { (side.label) } } }
            @for difference in shown {
                tr {
                    th.words scope="row" { (difference.name) }
                    @for value in &difference.values {
                        td.words.soft[value.is_none()].changed[value.is_some() && Some(value) != difference.values.first()] { (comparison::describe_value(value)) }
                    }
                }
            }
        } }
        @if more > 0 { p.soft { "The JSON has " (words::count(more, "more difference")) "." } }
    }
}

fn comparison_sections(report: &Report, compared: &Comparison) -> Markup {
    html! {
        (section("What was measured", html! {
            (intervals::picture(compared))
            @if let Some(metrics) = comparison::table(compared) { (table(&metrics)) }
            (labelled(&comparison::with_notes(Lines::default(), report, compared)))
        }))
        (section("What differs", match compared.differences.is_empty() {
            true => labelled(&comparison::difference_lines(compared)),
            false => differences(compared),
        }))
        @for (side, evidence) in compared.sides.iter().zip(report.snapshots()) {
            (section(&format!("Side {}", side.label), html! {
                @if let Some(job) = profiled(evidence) { (job::pictures(job)) }
                (labelled(&inventory::lines(evidence, side.node.as_deref())))
            }))
        }
    }
}
