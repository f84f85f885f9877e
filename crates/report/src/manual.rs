//! The manual pages of the findings, which `gpuwhy rules` prints and docs/findings.md holds.

use gpuwhy_diagnose::{Example, RULES, Rule};
use serde_json::json;

use crate::text::{self, BOLD};
use crate::wrap::paragraph;
use crate::{Format, html, markdown};

/// One rule's page, or with `None` all the pages. For all of them, text gives only the titles.
pub fn render(rule: Option<&'static Rule>, format: Format) -> String {
    let mut rules = rule.map_or_else(|| RULES.to_vec(), |rule| vec![rule]);
    rules.sort_by_key(|rule| rule.id.as_str());
    match (format, rule) {
        (Format::Text, Some(rule)) => text_page(rule),
        (Format::Text, None) => {
            let line =
                |rule: &&Rule| paragraph(&format!("{:27}", rule.id), &" ".repeat(27), rule.title);
            rules.iter().map(line).collect()
        }
        (Format::Markdown, Some(rule)) => markdown_heading() + &markdown_page(rule),
        (Format::Markdown, None) => {
            let row = |rule: &&Rule| format!("| [`{0}`](#{0}) | {1} |\n", rule.id, rule.title);
            let mut out = markdown_heading() + "| Id | Meaning |\n|---|---|\n";
            out.extend(rules.iter().map(row));
            out.extend(rules.iter().map(|rule| format!("\n{}", markdown_page(rule))));
            out
        }
        (Format::Html, _) => {
            html::page("gpuwhy findings", maud::html! { @for rule in rules { (html_page(rule)) } })
        }
        (Format::Prometheus, _) => crate::prometheus::rules(&rules),
        (Format::Json, _) => {
            let page = |rule: &&Rule| {
                let (Example::Pasted(example) | Example::Live(example)) = rule.example;
                json!({
                    "id": rule.id.as_str(), "title": rule.title, "detects": rule.detects, "matters": rule.matters,
                    "example": example, "fix": rule.fix, "references": rule.sources,
                })
            };
            format!("{:#}\n", json!(rules.iter().map(page).collect::<Vec<_>>()))
        }
    }
}

fn text_page(rule: &Rule) -> String {
    let indented = |text| paragraph("  ", "  ", text);
    let example = match rule.example {
        Example::Pasted(text) => {
            text.lines().map(|line| paragraph("  | ", "  |   ", line)).collect()
        }
        Example::Live(text) => indented(text),
    };
    let sections = [
        (rule.id.as_str(), indented(rule.title)),
        ("What is detected", indented(rule.detects)),
        ("Why it matters", indented(rule.matters)),
        ("Example", example),
        ("What to do", text::fix_steps("  ", rule.fix) + &text::sources(rule.sources)),
    ];
    sections.map(|(heading, body)| format!("{BOLD}{heading}{BOLD:#}\n{body}")).join("\n")
}

fn markdown_heading() -> String {
    let version = env!("CARGO_PKG_VERSION");
    format!(
        "# gpuwhy findings\n\nMade by gpuwhy {version}, with `gpuwhy rules --format markdown`.\n\n"
    )
}

fn markdown_page(rule: &Rule) -> String {
    let mut out = format!("## {}\n\n{}.\n\n", rule.id, rule.title);
    out += &format!("**What is detected:** {}\n\n", markdown::prose(rule.detects));
    out += &format!("**Why it matters:** {}\n\n", markdown::prose(rule.matters));
    out += &match rule.example {
        Example::Pasted(text) => format!("**Example:**\n\n{}", markdown::code_block("text", text)),
        Example::Live(text) => {
            format!("**Example** (not from pasted text): {}\n\n", markdown::prose(text))
        }
    };
    out += &(markdown::fix(rule.fix) + &markdown::sources(rule.sources));
    out.trim_end().to_owned() + "\n"
}

fn html_page(rule: &Rule) -> maud::Markup {
    maud::html! {
        h2 id=(rule.id.as_str()) { (rule.id.as_str()) }
        p.lead { (rule.title) }
        p { b { "What is detected: " } (html::prose(rule.detects)) }
        p { b { "Why it matters: " } (html::prose(rule.matters)) }
        @match rule.example {
            Example::Pasted(text) => { b { "Example:" } pre { (text) } },
            Example::Live(text) => p { b { "Example: " } (html::prose(text)) },
        }
        (html::fix(rule.fix))
        (html::sources(rule.sources))
    }
}
