//! The report for a terminal.

use std::sync::LazyLock;

use anstyle::{AnsiColor, Style};
use gpuwhy_diagnose::compare::Comparison;
use gpuwhy_diagnose::{Finding, Reference, Severity};
use regex::Regex;

use crate::grid::Grid;
use crate::job::JobView;
use crate::table::Table;
use crate::{Report, Step, comparison, fleet, inventory, qualifiers, quote_line, steps};

const WIDTH: usize = 80;
const LABEL: usize = 11;
/// These are long, and have their label once.
const LISTS: [&str; 10] = [
    "Odd",
    "Differs",
    "Only some",
    "CPU BLAS",
    "Stored",
    "JIT",
    "Kernels",
    "Entries",
    "Warmed",
    "Packed",
];
pub const BOLD: Style = Style::new().bold();
const DIM: Style = Style::new().dimmed();

const NO_BREAK: char = '\u{202f}';
static BEFORE_UNIT: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"([0-9]) ((?:s|ms|µs|MiB|GiB)(?-u:\b))").expect("a valid pattern")
});

/// Wraps at spaces only, so that paths and addresses can still be copied.
pub fn paragraph(out: &mut String, first: &str, rest: &str, text: &str) {
    let options = textwrap::Options::new(WIDTH)
        .break_words(false)
        .word_splitter(textwrap::WordSplitter::NoHyphenation);
    let joined = BEFORE_UNIT.replace_all(text, format!("${{1}}{NO_BREAK}${{2}}"));
    let options = options.initial_indent(first).subsequent_indent(rest);
    *out += &textwrap::fill(&joined, options).replace(NO_BREAK, " ");
    out.push('\n');
}

pub fn render(report: &Report) -> String {
    let mut out = String::new();
    match &report.comparison {
        Some(found) => compared(&mut out, report, found),
        None => snapshots(&mut out, report),
    }
    for group in report.fleet.iter().flat_map(|own| &own.groups) {
        out += &format!("{BOLD}{}{BOLD:#}\n", group.describe());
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
            let mut sentence = String::new();
            paragraph(&mut sentence, "", "", &conclusion);
            out += &format!("{BOLD}{}{BOLD:#}\n", sentence.trim_end());
            if let Some(command) = report.next_command() {
                out += &format!("    {command}\n");
            }
        }
        None => paragraph(&mut out, "", "", &(report.tally() + hint)),
    }
    out
}

fn snapshots(out: &mut String, report: &Report) {
    for (number, evidence) in (1..).zip(report.snapshots()) {
        if !report.other_snapshots.is_empty() {
            *out += &format!("{BOLD}Snapshot {number}{BOLD:#}\n");
        }
        let lines = inventory::lines(evidence, report.node.as_deref());
        labelled(out, &lines);
        *out += if lines.is_empty() { "" } else { "\n" };
        match JobView::of(evidence) {
            Some(view) => job(out, &view),
            None => Grid::of(evidence).iter().for_each(|found| grid(out, found)),
        }
        crate::table::of(evidence).iter().for_each(|found| table(out, found));
    }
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
    out.push('\n');
}

fn grid(out: &mut String, grid: &Grid) {
    const CELL: usize = 7;
    let room = WIDTH.saturating_sub(CELL * grid.headings.len()).max(4);
    let longest = grid.rows.iter().map(|row| row.name.chars().count()).max().unwrap_or(0);
    let name_width = (longest.max(4) + 2).min(room);
    let cells = |cells: &[String]| {
        let cell = |text: &String| {
            let style = match text.as_str() {
                "jit" => AnsiColor::Yellow.on_default(),
                "fails" => AnsiColor::Red.on_default(),
                _ => Style::new(),
            };
            format!("{style}{text}{style:#}{}", " ".repeat(CELL.saturating_sub(text.len()).max(1)))
        };
        cells.iter().map(cell).collect::<String>().trim_end().to_owned()
    };
    *out += &format!("{BOLD}{:name_width$}{}{BOLD:#}\n", "File", cells(&grid.headings));
    let mut folder = "";
    for row in &grid.rows {
        if row.folder != folder {
            folder = &row.folder;
            *out += &format!("{DIM}{folder}{DIM:#}\n");
        }
        // A name too long for its column has a line to itself.
        let own_line = if row.name.chars().count() < name_width {
            String::new()
        } else {
            format!("\n{:name_width$}", "")
        };
        *out += &format!("{:name_width$}{own_line}{}\n", row.name, cells(&row.cells));
        row.details.iter().for_each(|detail| paragraph(out, "    ", "      ", detail));
    }
    grid.legend.iter().for_each(|line| paragraph(out, "", "", line));
    out.push('\n');
}

/// The first column is aligned left, and the others right.
fn table(out: &mut String, table: &Table) {
    table.title.iter().for_each(|title| paragraph(out, "", "", title));
    let line = |cells: &[String]| {
        let cell = |(column, text): (usize, &String)| {
            let rows = table.rows.iter().filter(|row| row.as_heading().is_none());
            let all = rows.map(|row| &row.cells).chain([&table.headings]);
            let widths = all.filter_map(|cells| Some(cells.get(column)?.chars().count()));
            let width = widths.max().unwrap_or(0);
            if column == 0 { format!("{text:width$}") } else { format!("  {text:>width$}") }
        };
        cells.iter().enumerate().map(cell).collect::<String>().trim_end().to_owned()
    };
    *out += &format!("{BOLD}{}{BOLD:#}\n", line(&table.headings));
    for row in &table.rows {
        match row.as_heading() {
            Some(heading) => paragraph(out, "", "", heading),
            None => *out += &(line(&row.cells) + "\n"),
        }
        row.details.iter().for_each(|detail| paragraph(out, "    ", "      ", detail));
    }
    out.push('\n');
}

fn finding(out: &mut String, finding: &Finding, report: &Report) {
    let colour = match finding.severity {
        Severity::Error => AnsiColor::Red,
        Severity::Warning => AnsiColor::Yellow,
        Severity::Note => AnsiColor::Cyan,
    };
    let style = colour.on_default().bold();
    *out += &format!(
        "{style}{}{style:#}: {BOLD}{}{BOLD:#} ({})\n",
        finding.severity,
        finding.id,
        qualifiers(finding, report)
    );
    paragraph(out, "  ", "  ", &finding.summary);
    for quote in &finding.evidence {
        let mut quoted = String::new();
        paragraph(&mut quoted, "  | ", "  |   ", &quote_line(quote));
        *out += &format!("{DIM}{}{DIM:#}\n", quoted.trim_end());
    }
    fix(out, &finding.fix);
    // A note's sources are in its manual page and in the other formats.
    if finding.severity > Severity::Note || finding.id.ends_with("known-bug") {
        sources(out, &finding.references);
    }
    out.push('\n');
}

pub fn fix(out: &mut String, fix: &str) {
    for (position, step) in steps(fix).enumerate() {
        match step {
            Step::Prose(text) => {
                paragraph(out, if position == 0 { "  Fix: " } else { "  " }, "  ", text)
            }
            Step::Command(command) => {
                *out += &format!(
                    "{} {BOLD}{command}{BOLD:#}\n",
                    if position == 0 { "  Fix:" } else { "     " }
                )
            }
        }
    }
}

pub fn sources(out: &mut String, references: &[Reference]) {
    for reference in references {
        paragraph(out, "  ", "    ", &format!("Source ({}): {}", reference.kind, reference.url));
    }
}
