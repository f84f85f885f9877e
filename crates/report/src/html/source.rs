//! A job's costly lines in their source, and its stacks as flame graphs.

use gpuwhy_diagnose::words;
use gpuwhy_evidence::{CallNode, Excerpt, Job, Line};
use itertools::Itertools;
use maud::{Markup, html};

use crate::lines::SHOWN_SECONDS;

/// A narrower frame could not be seen.
const MIN_SHARE: f64 = 0.004;
const MAX_DEPTH: usize = 100;
const ROW_REM: f64 = 1.35;

fn time(job: &Job, seconds: f64, part: &str) -> Markup {
    let percent = (100.0 * seconds / job.steady.seconds).clamp(0.0, 100.0);
    html! {
        @if seconds >= SHOWN_SECONDS {
            td.cost style={ "--share:" (format!("{percent:.0}")) "%;--part:var(" (part) ")" } { (words::seconds(seconds)) }
        } @else { td {} }
    }
}

fn row(job: &Job, number: &str, code: &str, lines: &[&Line]) -> Markup {
    let sum = |part: fn(&Line) -> f64| lines.iter().map(|line| part(line)).sum::<f64>();
    html! {
        tr.hot[!lines.is_empty()] {
            (time(job, sum(|line| line.gpu_seconds), "--busy"))
            (time(job, sum(|line| line.idle_seconds), "--idle"))
            td.soft { (number) }
            td.code {
                code { (code) }
                @if let Some(call) = lines.iter().find_map(|line| line.call.as_ref()) { span.soft { " → " (call) } }
            }
        }
    }
}

/// The files in order of their costliest line. A line whose source is not known has its function.
pub(super) fn listing(job: &Job) -> Markup {
    let is_at = |line: &Line, excerpt: &Excerpt, index: usize| {
        line.source.file == excerpt.file
            && line.source.line.map(u64::from) == Some(u64::from(excerpt.first_line) + index as u64)
    };
    html! {
        @for file in job.lines.iter().map(|line| &line.source.file).unique() {
            figure.long {
                figcaption { (file) }
                div.wide { table.source {
                    tr { th scope="col" { "GPU time" } th scope="col" { "GPU idle" } th scope="col" { "line" } th {} }
                    @for excerpt in job.excerpts.iter().filter(|excerpt| excerpt.file == *file) {
                        tbody {
                            @for (index, code) in excerpt.code.iter().enumerate() {
                                @let here = job.lines.iter().filter(|line| is_at(line, excerpt, index)).collect_vec();
                                (row(job, &(u64::from(excerpt.first_line) + index as u64).to_string(), code, &here))
                            }
                        }
                    }
                    @for line in job.lines.iter().filter(|line| line.source.file == *file && line.source.code.is_none()) {
                        (row(job, &line.source.line.iter().join(""), &format!("in {}", line.source.function), &[line]))
                    }
                } }
            }
        }
    }
}

pub(super) fn flame_graphs(job: &Job) -> Markup {
    html! {
        (flame_graph(job, "The stacks that launched the GPU's work", "--busy", |node| node.gpu_seconds))
        (flame_graph(job, "Where the job was while the GPU was idle", "--idle", |node| node.idle_seconds))
    }
}

fn flame_graph(job: &Job, title: &str, colour: &str, seconds: fn(&CallNode) -> f64) -> Markup {
    let all: f64 = job.call_tree.iter().filter(|node| node.depth == 0).map(seconds).sum();
    // For each depth, where its next frame starts.
    let (mut starts, mut frames) = (vec![0.0], Vec::new());
    for node in job.call_tree.iter().filter(|node| all > 0.0 && seconds(node) >= MIN_SHARE * all) {
        let depth = (node.depth as usize).min(starts.len() - 1).min(MAX_DEPTH);
        let start = starts[depth];
        starts.truncate(depth);
        starts.extend([start + seconds(node), start]);
        frames.push((node, depth, start));
    }
    let rows = frames.iter().map(|(_, depth, _)| depth + 1).max().unwrap_or(0);
    let percent = |seconds: f64| (100.0 * seconds / all).clamp(0.0, 100.0);
    html! {
        @if rows > 0 {
            figure {
                figcaption { (title) ", " (words::seconds(all)) " in all. Callers are above, and the job's own code is in colour." }
                div.flame style=(format!("height:{:.2}rem;--part:var({colour})", rows as f64 * ROW_REM)) {
                    @for (node, depth, start) in frames {
                        @let place = format!("top:{:.2}rem;left:{:.2}%;width:{:.2}%", depth as f64 * ROW_REM, percent(start), percent(seconds(node)).min(100.0 - percent(start)));
                        div.own[node.is_own] style=(place) title={ (node.name) ": " (words::seconds(seconds(node))) } { (node.name) }
                    }
                }
            }
        }
    }
}
