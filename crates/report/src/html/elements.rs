//! Prose, lists and tables as HTML.

use gpuwhy_diagnose::Reference;
use maud::{Markup, html};

use crate::finding::{Step, is_link, steps};
use crate::grid::Grid;
use crate::layout::{Lines, Table};
use crate::pairs::Matrix;

/// Text between backticks is code.
pub(crate) fn prose(text: &str) -> Markup {
    let parts: Vec<&str> = text.split('`').collect();
    html! {
        @if parts.len().is_multiple_of(2) { (text) } @else {
            @for (position, part) in parts.iter().enumerate() {
                @if position % 2 == 0 { (part) } @else { code { (part) } }
            }
        }
    }
}

pub(crate) fn fix(fix: &str) -> Markup {
    let label = |position: usize| html! { @if position == 0 { b { "What to do: " } } };
    html! {
        @for (position, step) in steps(fix).enumerate() {
            @match step {
                Step::Prose(text) => p { (label(position)) (prose(text)) },
                Step::Command(command) => { (label(position)) pre.command { (command) } },
            }
        }
    }
}

pub(crate) fn sources(references: &[Reference]) -> Markup {
    html! {
        @if !references.is_empty() {
            ul.sources {
                @for Reference { url, kind } in references {
                    li { "Source (" (kind) "): " @if is_link(url) { a href=(url) { (url) } } @else { (url) } }
                }
            }
        }
    }
}

pub(crate) fn labelled(Lines(lines): &Lines) -> Markup {
    html! {
        @if !lines.is_empty() {
            dl {
                @for (position, (label, text)) in lines.iter().enumerate() {
                    dt { @if position == 0 || lines[position - 1].0 != *label { (label) } }
                    dd { (text) }
                }
            }
        }
    }
}

/// Colour only repeats what the cell's text says, for readers who cannot see it.
pub(super) fn colour_class(cell: &str) -> Option<&'static str> {
    match cell {
        "fails" | "worse" | "hung" | "failed" => Some("error"),
        "jit" | "partial" | "unclear" => Some("warning"),
        "native" | "better" => Some("good"),
        _ => cell.ends_with('!').then_some("error"),
    }
}

fn details(sentences: &[String], columns: usize) -> Markup {
    html! { @if !sentences.is_empty() { tr { td.details colspan=(columns) { (sentences.join("; ")) } } } }
}

pub(crate) fn table(table: &Table) -> Markup {
    let columns = table.headings.len();
    html! {
        figure.long {
            @if let Some(title) = &table.title { figcaption { (title) } }
            div.wide { table {
                thead { tr { @for heading in &table.headings { th scope="col" { (heading) } } } }
                @for row in &table.rows {
                    @match row.as_heading() {
                        Some(heading) => tr { th.words colspan=(columns) { (heading) } },
                        None => tr { @for cell in &row.cells { td class=[colour_class(cell)] { (cell) } } },
                    }
                    (details(&row.details, columns))
                }
            } }
        }
    }
}

pub(crate) fn grid(grid: &Grid) -> Markup {
    let columns = grid.headings.len() + 1;
    html! {
        div.wide { table {
            thead { tr { th { "File" } @for heading in &grid.headings { th scope="col" { (heading) } } } }
            @for rows in grid.rows.chunk_by(|a, b| a.folder == b.folder) {
                @if !rows[0].folder.is_empty() { tr { td.words.soft colspan=(columns) { (rows[0].folder) } } }
                @for row in rows {
                    tr { td.words { (row.name.trim_start()) } @for cell in &row.cells { td class=[colour_class(cell)] { (cell) } } }
                    (details(&row.details, columns))
                }
            }
        } }
        @for line in &grid.legend { p.soft { (line) } }
    }
}

/// The strongest shade on which text stays readable, in both light and dark mode.
const MAX_SHADE: f64 = 0.65;

pub(crate) fn heat_map(matrix: &Matrix) -> Markup {
    let rates = matrix.cells.iter().flatten().filter_map(|cell| cell.rate);
    let fastest = rates.fold(f64::MIN_POSITIVE, f64::max);
    let shade = |rate: f64| format!("--shade:{:.2}", MAX_SHADE * rate / fastest);
    html! {
        figure {
            figcaption { (matrix.title) ". More colour is faster." }
            div.wide { table.heat {
                tr { th {} @for (number, _) in &matrix.gpus { th scope="col" { (number) } } }
                @for ((number, name), cells) in matrix.gpus.iter().zip(&matrix.cells) {
                    tr {
                        th scope="row" title=(name) { (number) }
                        @for cell in cells { td class=[cell.is_faulty.then_some("error")] style=[cell.rate.map(shade)] { (cell.text) } }
                    }
                }
            } }
        }
    }
}
