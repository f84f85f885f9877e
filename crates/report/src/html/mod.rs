//! The report as one page that needs nothing else. maud escapes all that came from the input, and
//! the page's own policy forbids scripts and requests besides.

mod curve;
mod intervals;
mod job;
mod parts;
mod pci;

use gpuwhy_diagnose::compare::Comparison;
use gpuwhy_diagnose::{Finding, words};
use maud::{DOCTYPE, Markup, PreEscaped, html};

use crate::job::JobView;
use crate::snapshot::Snapshot;
use crate::{Report, comparison, fleet, inventory, pairs, qualifiers, quote_line};
pub(crate) use parts::{fix, prose, sources};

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
        p.lead { (report.tally()) }
        @if let Some(sentence) = report.conclusion() { p { (prose(&sentence)) } }
        @if let Some(command) = report.next_command() { pre.command { (command) } }
        @if let Some(found) = &report.comparison { (parts::labelled(&comparison::sides(report, found))) }
        @if !report.findings.is_empty() {
            h2 { "Findings" }
            @for one in &report.findings { (finding(one, report)) }
        }
        @if let Some(found) = &report.comparison {
            (compared(report, found))
        } @else {
            @for own in Snapshot::all(report) { (snapshot(report, &own)) }
        }
        @for group in report.fleet.iter().flat_map(|own| &own.groups) {
            (section(&group.describe(), parts::labelled(&fleet::lines(group))))
        }
        @if !report.skipped.is_empty() {
            h2 { "Not checked" }
            ul { @for (checks, reason) in report.skipped_by_reason() { li { b { (checks) ": " } (prose(&reason)) } } }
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
            @if !quotes.is_empty() { pre.evidence { (quotes.join("\n")) } }
            (fix(&finding.fix))
            (sources(&finding.references))
        }
    }
}

/// A heading, unless there is nothing to put under it.
fn section(heading: &str, content: Markup) -> Markup {
    html! { @if !content.0.is_empty() { h2 { (heading) } (content) } }
}

fn snapshot(report: &Report, snapshot: &Snapshot) -> Markup {
    let Snapshot { number, evidence, lines, job: view, grid } = snapshot;
    let is_own = |finding: &&Finding| finding.snapshot.is_none_or(|own| own == number.unwrap_or(1));
    let findings: Vec<&Finding> = report.findings.iter().filter(is_own).collect();
    let matrices = crate::probe::rates(evidence).into_iter().chain(pairs::pasted(evidence));
    html! {
        @if let Some(number) = number { h2 { "Snapshot " (number) } }
        (section("The job", html! { @if let Some(view) = view { (job::pictures(view.job)) (parts::labelled(&view.lines)) } }))
        (section("GPU code", html! { @if let Some(grid) = grid { (parts::grid(grid)) } }))
        (section("Measurements", html! {
            @for matrix in matrices { (parts::heat_map(&matrix)) }
            @for own in evidence.blas.iter().flat_map(|blas| &blas.curves) { (curve::picture(own)) }
            @for table in crate::blas::tables(evidence).iter().chain(&crate::probe::tables(evidence)) { (parts::table(table)) }
        }))
        (section("PCIe", pci::tree(evidence, &findings)))
        (section("What was seen", parts::labelled(lines)))
    }
}

fn differences(found: &Comparison) -> Markup {
    let (shown, more) = comparison::differences(found);
    html! {
        div.wide { table {
            tr { th {} @for side in &found.sides { th.words scope="col" { (side.label) } } }
            @for own in shown {
                tr {
                    th.words scope="row" { (own.name) }
                    @for value in &own.values {
                        td.words.soft[value.is_none()].changed[value.is_some() && Some(value) != own.values.first()] { (comparison::value(value)) }
                    }
                }
            }
        } }
        @if more > 0 { p.soft { "The JSON has " (words::count(more, "more difference")) "." } }
    }
}

fn compared(report: &Report, found: &Comparison) -> Markup {
    html! {
        (section("What was measured", html! {
            (intervals::picture(found))
            @if let Some(table) = comparison::table(found) { (parts::table(&table)) }
            (parts::labelled(&comparison::notes(report, found)))
        }))
        (section("What differs", match found.differences.is_empty() {
            true => parts::labelled(&comparison::difference_lines(found)),
            false => differences(found),
        }))
        @for (side, evidence) in found.sides.iter().zip(report.snapshots()) {
            (section(&format!("Side {}", side.label), html! {
                @if let Some(view) = JobView::of(evidence) { (job::pictures(view.job)) }
                (parts::labelled(&inventory::lines(evidence, side.node.as_deref())))
            }))
        }
    }
}
