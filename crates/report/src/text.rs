//! The report for a terminal.

use std::ops::Range;

use anstyle::{AnsiColor, Style};
use gpuwhy_diagnose::compare::Comparison;
use gpuwhy_diagnose::{Finding, Reference, Severity};
use textwrap::core::display_width;

use crate::grid::Grid;
use crate::job::JobView;
use crate::snapshot::Snapshot;
use crate::table::Table;
use crate::wrap::{WIDTH, paragraph};
use crate::{Report, Step, comparison, fleet, qualifiers, quote_line, steps};

const LABEL: usize = 11;
/// These are long, and have their label once.
const LISTS: [&str; 10] = [
    "Odd", "Differs", "Findings", "CPU BLAS", "Stored", "JIT", "Kernels", "Entries", "Warmed",
    "Packed",
];
pub(crate) const BOLD: Style = Style::new().bold();
const DIM: Style = Style::new().dimmed();

/// A paragraph in one style.
fn styled(out: &mut String, style: Style, first: &str, rest: &str, text: &str) {
    let mut lines = String::new();
    paragraph(&mut lines, first, rest, text);
    *out += &format!("{style}{}{style:#}\n", lines.trim_end());
}

pub(crate) fn render(report: &Report) -> String {
    let mut out = String::new();
    match &report.comparison {
        Some(found) => compared(&mut out, report, found),
        None => Snapshot::all(report).for_each(|own| snapshot(&mut out, &own)),
    }
    for group in report.fleet.iter().flat_map(|own| &own.groups) {
        styled(&mut out, BOLD, "", "", &group.describe());
        labelled(&mut out, &fleet::lines(group));
        out.push('\n');
    }
    report.findings.iter().for_each(|one| finding(&mut out, one, report));
    if !report.skipped.is_empty() {
        out += &format!("{BOLD}Not checked{BOLD:#}\n");
        for (checks, reason) in report.skipped_by_reason() {
            paragraph(&mut out, "  ", "    ", &format!("{checks}: {reason}"));
        }
        out.push('\n');
    }
    let hint =
        if report.findings.is_empty() { "" } else { " `gpuwhy rules ID` explains a finding." };
    match report.conclusion() {
        Some(conclusion) => {
            if !report.findings.is_empty() {
                paragraph(&mut out, "", "", &(report.tally() + hint));
            }
            styled(&mut out, BOLD, "", "", &conclusion);
            if let Some(command) = report.next_command() {
                out += &format!("    {command}\n");
            }
        }
        None => paragraph(&mut out, "", "", &(report.tally() + hint)),
    }
    out
}

fn snapshot(out: &mut String, snapshot: &Snapshot) {
    out.extend(snapshot.number.map(|number| format!("{BOLD}Snapshot {number}{BOLD:#}\n")));
    labelled(out, &snapshot.lines);
    *out += if snapshot.lines.is_empty() { "" } else { "\n" };
    snapshot.job.iter().for_each(|view| job(out, view));
    snapshot.grid.iter().for_each(|found| grid(out, found));
    snapshot.tables().iter().for_each(|found| table(out, found));
}

fn compared(out: &mut String, report: &Report, found: &Comparison) {
    labelled(out, &comparison::sides(report, found));
    out.push('\n');
    comparison::table(found).iter().for_each(|own| table(out, own));
    let lines = [comparison::difference_lines(found), comparison::notes(report, found)].concat();
    labelled(out, &lines);
    *out += if lines.is_empty() { "" } else { "\n" };
}

fn labelled(out: &mut String, lines: &[(impl AsRef<str>, String)]) {
    let mut last = "";
    for (label, text) in lines {
        let label = label.as_ref();
        let is_list =
            LISTS.contains(&label) || label.ends_with(" said") || crate::probe::is_label(label);
        let shown = if label == last && is_list { "" } else { label };
        paragraph(out, &format!("{shown:LABEL$}"), &" ".repeat(LABEL), text);
        last = label;
    }
}

fn job(out: &mut String, view: &JobView) {
    for (label, line) in view.pictures() {
        *out += format!("{label:LABEL$}{line}").trim_end();
        out.push('\n');
    }
    labelled(out, &view.lines);
    *out += if out.ends_with("\n\n") { "" } else { "\n" };
}

/// Splits columns of these widths into runs that each fit into `room`.
fn blocks(widths: &[usize], room: usize) -> Vec<Range<usize>> {
    let mut blocks: Vec<Range<usize>> = Vec::new();
    for column in 0..widths.len() {
        match blocks.last_mut() {
            Some(last) if widths[last.start..=column].iter().sum::<usize>() <= room => {
                last.end += 1
            }
            _ => blocks.push(column..column + 1),
        }
    }
    blocks
}

fn grid(out: &mut String, grid: &Grid) {
    const LEAST_NAME: usize = 6;
    let width = |column: usize| {
        let cells = grid.rows.iter().map(|row| &row.cells).chain([&grid.headings]);
        cells.map(|cells| display_width(&cells[column]) + 1).fold("native ".len(), usize::max)
    };
    let widths: Vec<usize> = (0..grid.headings.len()).map(width).collect();
    let longest = grid.rows.iter().map(|row| display_width(&row.name) + 2);
    let longest = longest.fold(LEAST_NAME, usize::max);
    for block in blocks(&widths, WIDTH - LEAST_NAME) {
        let name_width = longest.min(WIDTH.saturating_sub(widths[block.clone()].iter().sum()));
        let cells = |cells: &[String]| {
            let cell = |column: usize| {
                let text = &cells[column];
                let style = match text.as_str() {
                    "jit" | "partial" => AnsiColor::Yellow.on_default(),
                    "fails" => AnsiColor::Red.on_default(),
                    _ => Style::new(),
                };
                format!("{style}{text}{style:#}{}", padding(text, widths[column]))
            };
            block.clone().map(cell).collect::<String>().trim_end().to_owned()
        };
        *out += if block.start > 0 { "\n" } else { "" };
        *out += &format!("{BOLD}{:name_width$}{}{BOLD:#}\n", "File", cells(&grid.headings));
        let mut folder = "";
        for row in &grid.rows {
            if row.folder != folder {
                folder = &row.folder;
                styled(out, DIM, "", "", folder);
            }
            // A name too long for its column has a line to itself.
            let mut name = row.name.as_str();
            if display_width(name) >= name_width {
                paragraph(out, "", "  ", std::mem::take(&mut name));
            }
            *out += &format!("{name}{}{}\n", padding(name, name_width), cells(&row.cells));
            if block.end == widths.len() {
                details(out, &row.details);
            }
        }
    }
    grid.legend.iter().for_each(|line| paragraph(out, "", "", line));
    out.push('\n');
}

fn padding(text: &str, width: usize) -> String {
    " ".repeat(width.saturating_sub(display_width(text)))
}

fn details(out: &mut String, sentences: &[String]) {
    sentences.iter().for_each(|sentence| paragraph(out, "    ", "      ", sentence));
}

/// The first column is aligned left, and the others right. Those that do not fit follow below.
fn table(out: &mut String, table: &Table) {
    const GAP: usize = 2;
    table.title.iter().for_each(|title| paragraph(out, "", "", title));
    let width = |column: usize| {
        let rows = table.rows.iter().filter(|row| row.as_heading().is_none());
        let all = rows.map(|row| &row.cells).chain([&table.headings]);
        all.filter_map(|cells| Some(display_width(cells.get(column)?))).max().unwrap_or(0)
    };
    let first_width = width(0);
    let widths: Vec<usize> = (1..table.headings.len()).map(|column| GAP + width(column)).collect();
    for block in blocks(&widths, WIDTH.saturating_sub(first_width)) {
        let line = |cells: &[String]| {
            let mut line = cells[0].clone() + &padding(&cells[0], first_width);
            for (text, width) in cells[1..].iter().zip(&widths).take(block.end).skip(block.start) {
                line += &(padding(text, *width) + text);
            }
            line.trim_end().to_owned()
        };
        *out += &format!("{BOLD}{}{BOLD:#}\n", line(&table.headings));
        for row in &table.rows {
            match row.as_heading() {
                Some(heading) => paragraph(out, "", "", heading),
                None => *out += &(line(&row.cells) + "\n"),
            }
            if block.end == widths.len() {
                details(out, &row.details);
            }
        }
        out.push('\n');
    }
}

fn finding(out: &mut String, finding: &Finding, report: &Report) {
    let colour = match finding.severity {
        Severity::Error => AnsiColor::Red,
        Severity::Warning => AnsiColor::Yellow,
        Severity::Note => AnsiColor::Cyan,
    };
    let style = colour.on_default().bold();
    let Finding { severity, id, .. } = finding;
    let heading = format!("{style}{severity}{style:#}: {BOLD}{id}{BOLD:#}");
    paragraph(out, "", "    ", &format!("{heading} ({})", qualifiers(finding, report)));
    paragraph(out, "  ", "  ", &finding.summary);
    for quote in &finding.evidence {
        styled(out, DIM, "  | ", "  |   ", &quote_line(quote));
    }
    fix(out, &finding.fix);
    // A note's sources are in its manual page and in the other formats.
    if finding.severity > Severity::Note || finding.is_known_bug() {
        sources(out, &finding.references);
    }
    out.push('\n');
}

pub fn fix(out: &mut String, fix: &str) {
    advice(out, "  Fix: ", fix);
}

/// Each command stays on one line, to be pasted.
pub(crate) fn advice(out: &mut String, opening: &str, fix: &str) {
    for (position, step) in steps(fix).enumerate() {
        let indent = |usual| if position == 0 { opening } else { usual };
        match step {
            Step::Prose(text) => paragraph(out, indent("  "), "  ", text),
            Step::Command(command) => {
                *out += &format!("{}{BOLD}{command}{BOLD:#}\n", indent("      "))
            }
        }
    }
}

pub(crate) fn sources(out: &mut String, references: &[Reference]) {
    for reference in references {
        paragraph(out, "  ", "    ", &format!("Source ({}): {}", reference.kind, reference.url));
    }
}
