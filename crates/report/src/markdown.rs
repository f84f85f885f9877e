//! The report for an issue or an administrator. Whatever came from the input stays text.

use gpuwhy_diagnose::compare::Comparison;
use gpuwhy_diagnose::{Finding, Reference};

use crate::grid::Grid;
use crate::job::JobView;
use crate::snapshot::Snapshot;
use crate::table::Table;
use crate::{Report, Step, comparison, fleet, inventory, is_link, qualifiers, quote_line, steps};

fn escape(text: &str) -> String {
    let mut escaped = String::new();
    let chars: Vec<char> = text.trim().chars().collect();
    for (position, &c) in chars.iter().enumerate() {
        let is_word = |at: usize| chars.get(at).is_some_and(|c| c.is_alphanumeric());
        let is_markup = match c {
            '\\' | '`' | '*' | '[' | ']' | '<' | '>' | '&' | '|' | '~' | '#' | '@' | '$' | '!' => {
                true
            }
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
    out += &format!(
        "{} Made by gpuwhy {} at {}.\n\n",
        report.tally(),
        escape(&report.tool_version),
        escape(&report.time)
    );
    out.extend(report.conclusion().map(|sentence| format!("**{}**\n\n", prose(&sentence))));
    out.extend(report.next_command().map(|command| code_block("sh", &command)));
    report
        .comparison
        .iter()
        .for_each(|found| labelled(&mut out, &comparison::sides(report, found)));
    report.findings.iter().for_each(|one| finding(&mut out, one, report));
    match &report.comparison {
        Some(found) => compared(&mut out, report, found),
        None => Snapshot::all(report).for_each(|own| snapshot(&mut out, &own)),
    }
    for group in report.fleet.iter().flat_map(|own| &own.groups) {
        out += &format!("## {}\n\n", escape(&group.describe()));
        labelled(&mut out, &fleet::lines(group));
    }
    if !report.skipped.is_empty() {
        out += "## Not checked\n\n";
        out.extend(
            report
                .skipped_by_reason()
                .iter()
                .map(|(checks, reason)| format!("- **{}:** {}\n", escape(checks), prose(reason))),
        );
    }
    out.trim_end().to_owned() + "\n"
}

fn snapshot(out: &mut String, snapshot: &Snapshot) {
    if !snapshot.lines.is_empty() {
        *out += &match snapshot.number {
            Some(number) => format!("## Snapshot {number}\n\n"),
            None => "## What was seen\n\n".to_owned(),
        };
        labelled(out, &snapshot.lines);
    }
    snapshot.job.iter().for_each(|view| job(out, view));
    snapshot.grid.iter().for_each(|found| grid(out, found));
    snapshot.tables().iter().for_each(|found| table(out, found));
}

fn compared(out: &mut String, report: &Report, found: &Comparison) {
    *out += "## What was measured\n\n";
    comparison::table(found).iter().for_each(|own| table(out, own));
    labelled(
        out,
        &[comparison::difference_lines(found), comparison::notes(report, found)].concat(),
    );
    for (side, evidence) in found.sides.iter().zip(report.snapshots()) {
        let lines = inventory::lines(evidence, side.node.as_deref());
        if !lines.is_empty() {
            *out += &format!("## Side {}\n\n", escape(&side.label));
            labelled(out, &lines);
        }
    }
}

fn labelled(out: &mut String, lines: &[(impl AsRef<str>, String)]) {
    out.extend(
        lines
            .iter()
            .map(|(label, text)| format!("- **{}:** {}\n", escape(label.as_ref()), escape(text))),
    );
    out.push('\n');
}

fn job(out: &mut String, view: &JobView) {
    *out += "## The job\n\n";
    let pictures: Vec<String> = view
        .pictures()
        .iter()
        .map(|(label, line)| format!("{label:8}{line}").trim_end().to_owned())
        .collect();
    if !pictures.is_empty() {
        *out += &code_block("text", pictures.join("\n").trim_end());
    }
    labelled(out, &view.lines);
}

fn grid(out: &mut String, grid: &Grid) {
    *out += &format!(
        "| File | {} | Details |\n|{}\n",
        grid.headings.join(" | "),
        "---|".repeat(grid.headings.len() + 2)
    );
    for row in &grid.rows {
        let path = escape(&format!("{}{}", row.folder, row.name.trim_start()));
        *out += &format!(
            "| {path} | {} | {} |\n",
            row.cells.join(" | "),
            escape(&row.details.join(". "))
        );
    }
    out.push('\n');
    out.extend(grid.legend.iter().map(|line| format!("{line}\n\n")));
}

fn table(out: &mut String, table: &Table) {
    out.extend(table.title.iter().map(|title| format!("{}\n\n", escape(title))));
    let details = table.rows.iter().any(|row| !row.details.is_empty()).then_some("Details");
    let headings: Vec<&str> = table.headings.iter().map(String::as_str).chain(details).collect();
    *out += &format!("| {} |\n|{}\n", headings.join(" | "), "---|".repeat(headings.len()));
    for row in &table.rows {
        if let Some(heading) = row.as_heading() {
            *out += &format!("| **{}** |{}\n", escape(heading), " |".repeat(headings.len() - 1));
            continue;
        }
        let cells = row.cells.iter().cloned().chain(details.map(|_| row.details.join("; ")));
        *out +=
            &format!("| {} |\n", cells.map(|cell| escape(&cell)).collect::<Vec<_>>().join(" | "));
    }
    out.push('\n');
}

fn finding(out: &mut String, finding: &Finding, report: &Report) {
    *out += &format!(
        "## {}: {} ({})\n\n**What was found:** {}\n\n",
        finding.severity,
        escape(&finding.id),
        escape(&qualifiers(finding, report)),
        escape(&finding.summary)
    );
    if !finding.evidence.is_empty() {
        *out += "**Evidence:**\n\n";
        *out += &code_block(
            "text",
            &finding.evidence.iter().map(quote_line).collect::<Vec<_>>().join("\n"),
        );
    }
    fix(out, &finding.fix);
    sources(out, &finding.references);
}

pub(crate) fn fix(out: &mut String, fix: &str) {
    let mut steps = steps(fix).peekable();
    *out += match steps.peek() {
        Some(Step::Prose(_)) => "**What to do:** ",
        Some(Step::Command(_)) => "**What to do:**\n\n",
        None => "",
    };
    let mut commands = Vec::new();
    while let Some(step) = steps.next() {
        match step {
            Step::Prose(text) => *out += &format!("{}\n\n", prose(text)),
            Step::Command(command) => commands.push(command),
        }
        if !commands.is_empty() && !matches!(steps.peek(), Some(Step::Command(_))) {
            *out += &code_block("sh", &std::mem::take(&mut commands).join("\n"));
        }
    }
}

pub(crate) fn sources(out: &mut String, references: &[Reference]) {
    for Reference { url, kind } in references {
        *out += &format!(
            "- Source ({kind}): {}\n",
            if is_link(url) { format!("<{url}>") } else { escape(url) }
        );
    }
    *out += if references.is_empty() { "" } else { "\n" };
}
