//! Where a job's time went, and when its GPUs were busy.

use gpuwhy_diagnose::analysis::job;
use gpuwhy_diagnose::words;
use gpuwhy_evidence::{Job, JobGpu};
use maud::{Markup, html};

use super::elements::table;

pub(crate) fn pictures(job: &Job) -> Markup {
    html! {
        @if let Some(split) = crate::job::split(job).filter(|_| job.wall_seconds > 0.0) {
            (table(&split))
            @for gpu in job.gpus.iter().filter(|gpu| !gpu.timeline_percent.is_empty()) { (timeline(job, gpu)) }
        }
    }
}

fn timeline(job: &Job, gpu: &JobGpu) -> Markup {
    let steps = gpu.timeline_percent.len();
    let heights =
        gpu.timeline_percent.iter().map(|percent| format!("V{}h1", 100u8.saturating_sub(*percent)));
    let outline = format!("M0 100{}V100z", heights.collect::<String>());
    let steady_from = format!("{:.2}", steps as f64 * job.start_up.seconds / job.wall_seconds);
    let name = job::label(gpu);
    let caption = format!("How busy {name} was, from 0 to 100%. Start-up ends at the dashed line.");
    html! {
        figure {
            figcaption { (caption) }
            svg.timeline role="img" aria-label=(caption) viewBox={ "0 0 " (steps) " 100" } preserveAspectRatio="none" {
                path d=(outline) {}
                line x1=(steady_from) x2=(steady_from) y1="0" y2="100" {}
            }
            div.ends { span { "0 s" } span { (words::seconds(job.wall_seconds)) } }
        }
    }
}
