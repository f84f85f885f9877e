//! The report as Markdown, for an issue or an administrator. Text from the input is escaped.

use gpuwhy_diagnose::{Finding, Reference};
use itertools::Itertools;

use crate::finding::{Step, fix_with_gain, is_link, qualifiers, quote_line, steps};
use crate::grid::Grid;
use crate::layout::{Lines, Row, Table};
use crate::snapshot::Snapshot;
use crate::{Report, comparison, fleet, inventory, job, lines};

const LABEL_WIDTH: usize = 8;

/// Also escapes what GitHub would turn into a link, a mention or a formula.
fn escape(text: &str) -> String {
    let mut escaped = String::new();
    let chars: Vec<char> = text.trim().chars().collect();
    for (position, &c) in chars.iter().enumerate() {
        let is_word = |at: usize| chars.get(at).is_some_and(|c| c.is_alphanumeric());
        let is_markup = match c {
            _ if r"\`*[]<>&|~#@$!".contains(c) => true,
            // Inside a word, as in CUDA_CACHE_PATH, it has no effect.
            '_' => !(is_word(position.wrapping_sub(1)) && is_word(position + 1)),
            '-' | '+' | '=' => position == 0,
            '.' => chars[..position].ends_with(&['w'; 3]),
            ':' => chars.get(position + 1) == Some(&'/'),
            _ => false,
        };
        escaped.extend(is_markup.then_some('\\'));
        escaped.push(c);
    }
    escaped
}

/// Like [`escape`], but text between backticks stays code.
pub(crate) fn prose(text: &str) -> String {
    let parts: Vec<&str> = text.split('`').collect();
    if parts.len().is_multiple_of(2) || text.contains("``") {
        return escape(text);
    }
    let part = |(position, part): (usize, &&str)| match position % 2 {
        0 => part.replace(part.trim(), &escape(part)),
        _ => format!("`{part}`"),
    };
    parts.iter().enumerate().map(part).collect::<String>().trim().to_owned()
}

/// The fence is longer than any run of backticks inside it.
pub(crate) fn code_block(language: &str, text: &str) -> String {
    let longest = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(3.max(longest + 1));
    format!("{fence}{language}\n{text}\n{fence}\n\n")
}

pub(crate) fn render(report: &Report) -> String {
    let mut out = format!("# gpuwhy {}\n\n", escape(&report.command));
    let (version, time) = (escape(&report.tool_version), escape(&report.time));
    out += &format!("{} Made by gpuwhy {version} at {time}.\n\n", report.summary());
    out.extend(report.conclusion().map(|sentence| format!("**{}**\n\n", prose(&sentence))));
    out.extend(report.next_command().map(|command| code_block("sh", &command)));
    out.extend(report.comparison.iter().map(|all| labelled(&comparison::sides(report, all))));
    out.extend(report.findings.iter().map(|one| finding(one, report)));
    if let Some(compared) = &report.comparison {
        out += "## What was measured\n\n";
        out.extend(comparison::table(compared).iter().map(table));
        let differences = comparison::difference_lines(compared);
        out += &labelled(&comparison::with_notes(differences, report, compared));
        for (side, evidence) in compared.sides.iter().zip(report.snapshots()) {
            let lines = inventory::lines(evidence, side.node.as_deref());
            out += &section(&format!("Side {}", side.label), &lines);
        }
    } else {
        out.extend(Snapshot::all(report).map(snapshot));
    }
    let groups = report.fleet.iter().flat_map(|fleet| &fleet.groups);
    out.extend(groups.map(|group| section(&group.describe(), &fleet::lines(group))));
    out += if report.skipped.is_empty() { "" } else { "## Not checked\n\n" };
    for (checks, reason) in report.skipped_by_reason() {
        out += &format!("- **{}:** {}\n", escape(&checks), prose(reason));
    }
    out.trim_end().to_owned() + "\n"
}

fn snapshot(snapshot: Snapshot) -> String {
    let heading = snapshot.number.map(|number| format!("Snapshot {number}"));
    let mut out = section(heading.as_deref().unwrap_or("What was seen"), &snapshot.inventory);
    if let Some(job) = snapshot.job {
        out += "## The job\n\n";
        let pictures = job::pictures(job, LABEL_WIDTH);
        out.extend((!pictures.is_empty()).then(|| code_block("text", pictures.trim_end())));
        out.extend(job::split(job).iter().map(table));
        out += &labelled(&job::all_lines(job, snapshot.evidence));
    }
    out.extend(snapshot.grid.iter().map(grid));
    out.extend(snapshot.tables().iter().map(table));
    out
}

/// A heading and its lines, or nothing if there are no lines.
fn section(heading: &str, lines: &Lines) -> String {
    if lines.0.is_empty() {
        return String::new();
    }
    format!("## {}\n\n{}", escape(heading), labelled(lines))
}

fn labelled(Lines(lines): &Lines) -> String {
    let items = lines.iter().map(|(label, text)| (escape(label), escape(text)));
    items.map(|(label, text)| format!("- **{label}:** {text}\n")).collect::<String>() + "\n"
}

fn grid(grid: &Grid) -> String {
    let rows = grid.rows.iter().map(|row| {
        let path = format!("{}{}", row.folder, row.name.trim_start());
        Row { details: row.details.clone(), ..Row::new(path, row.cells.clone()) }
    });
    let headings = [&["File".to_owned()], grid.headings.as_slice()].concat();
    let legend: String = grid.legend.iter().map(|line| format!("{line}\n\n")).collect();
    table(&Table::new(None, &headings, rows.collect())) + &legend
}

fn table(table: &Table) -> String {
    let mut out: String = table.title.iter().map(|title| escape(title) + "\n\n").collect();
    let details = table.rows.iter().any(|row| !row.details.is_empty()).then_some("Details");
    let headings: Vec<&str> = table.headings.iter().map(String::as_str).chain(details).collect();
    out += &format!("| {} |\n|{}\n", headings.join(" | "), "---|".repeat(headings.len()));
    for row in &table.rows {
        let cells = row.cells.iter().cloned().chain(details.map(|_| row.details.join("; ")));
        let cells: Vec<String> = cells.map(|cell| escape(&cell)).collect();
        out += &match row.as_heading() {
            Some(_) => format!("| **{}** |{}\n", cells[0], " |".repeat(headings.len() - 1)),
            None => format!("| {} |\n", cells.join(" | ")),
        };
    }
    out + "\n"
}

fn finding(finding: &Finding, report: &Report) -> String {
    let (id, qualifiers) = (escape(&finding.id), escape(&qualifiers(finding, report)));
    let mut out = format!("## {}: {id} ({qualifiers})\n\n", finding.severity);
    out += &format!("**What was found:** {}\n\n", escape(&finding.summary));
    if !finding.locations.is_empty() {
        out += &code_block("text", &lines::of_finding(finding).join("\n"));
    }
    if !finding.evidence.is_empty() {
        let quotes = finding.evidence.iter().map(quote_line).join("\n");
        out += &format!("**Evidence:**\n\n{}", code_block("text", &quotes));
    }
    out + &fix(&fix_with_gain(finding)) + &sources(&finding.references)
}

/// Consecutive commands share a code block.
pub(crate) fn fix(fix: &str) -> String {
    let mut steps = steps(fix).peekable();
    let mut out = String::from(match steps.peek() {
        Some(Step::Prose(_)) => "**What to do:** ",
        Some(Step::Command(_)) => "**What to do:**\n\n",
        None => "",
    });
    let mut commands = Vec::new();
    while let Some(step) = steps.next() {
        match step {
            Step::Prose(text) => out += &format!("{}\n\n", prose(text)),
            Step::Command(command) => commands.push(command),
        }
        if !commands.is_empty() && !matches!(steps.peek(), Some(Step::Command(_))) {
            out += &code_block("sh", &std::mem::take(&mut commands).join("\n"));
        }
    }
    out
}

pub(crate) fn sources(references: &[Reference]) -> String {
    let item = |Reference { url, kind }: &Reference| {
        let link = if is_link(url) { format!("<{url}>") } else { escape(url) };
        format!("- Source ({kind}): {link}\n")
    };
    references.iter().map(item).collect::<String>() + if references.is_empty() { "" } else { "\n" }
}
