//! What a comparison could not check, and why.

use gpuwhy_evidence::{Evidence, ExitStatus, FindingId, Run, Skipped};

use super::work::WorkMismatch;
use super::{Change, Context, label, outputs};
use crate::analysis::metrics::{self, MetricSpec, Role};
use crate::analysis::{Unit, attributes, masked};
use crate::words;

const CHECKS: [FindingId; 3] = [FindingId::Slower, FindingId::MoreMemory, FindingId::OutputDiffers];

impl Context<'_> {
    pub(crate) fn skipped(&self) -> Vec<Skipped> {
        let mut all = Vec::new();
        for side in 0..self.sides.len() {
            match why_incomparable(self, side) {
                Some(reason) => all.extend(CHECKS.map(|check| Skipped::new(check, &reason))),
                None => all.extend([missing(self, side), caveats(self, side)].concat()),
            }
        }
        let has_run = self.sides.iter().all(|side| side.evidence.job.is_some());
        let compared = || self.metrics.iter().filter(|result| *result.metric != metrics::HOST);
        for check in CHECKS {
            let was_checked = match check {
                FindingId::OutputDiffers => !self.outputs.is_empty(),
                _ => compared().any(|result| check_of(result.metric) == check),
            };
            if was_checked || all.iter().any(|skipped| skipped.check == check) {
                continue;
            }
            let reason = if check == FindingId::MoreMemory && has_run {
                "no GPU memory was seen in use"
            } else {
                "the sides share no such metric; save a report on each with `gpuwhy run --report FILE.json --output-file RESULT -- COMMAND`"
            };
            all.push(Skipped::new(check, reason));
        }
        all
    }
}

fn check_of(metric: &MetricSpec) -> FindingId {
    if metric.unit == Unit::Mib { FindingId::MoreMemory } else { FindingId::Slower }
}

/// Why the metrics of a side's job do not count.
pub(super) fn untimed(evidence: &Evidence) -> Option<String> {
    if let Some(repeats) = &evidence.repeats {
        let Some(run) = &repeats.failure else {
            return repeats.runs.is_empty().then(|| "it had no timed run".to_owned());
        };
        return Some(format!("run {} {}", run.number, words::exit_status(run.exit_status)));
    }
    let exit_status = match &evidence.job {
        Some(job) if job.launcher.is_some() => return Some("its job ran elsewhere".to_owned()),
        Some(job) => job.exit_status,
        None => evidence.blas.as_ref()?.job.as_ref()?.exit_status,
    };
    match exit_status {
        Some(ExitStatus::Code(0)) => None,
        Some(_) => Some(format!("its job {}", words::exit_status(exit_status))),
        None => Some("its job was not profiled from start to end".to_owned()),
    }
}

fn why_incomparable(context: &Context, side: usize) -> Option<String> {
    if let Some(reason) = untimed(&context.sides[side].evidence) {
        return Some(format!("{} is not measured, since {reason}", label(side)));
    }
    let baseline = context.baseline_of(side).filter(|_| !context.shares_anything(side))?;
    let is_blank = |side: &usize| !context.sides[*side].evidence.is_informative();
    Some(match [baseline, side].into_iter().find(is_blank).map(label) {
        Some(blank) => format!(
            "nothing was recognised in {blank}; give the output of `nvidia-smi`, or a saved report"
        ),
        None => format!("{} shows nothing that {} shows too", label(side), label(baseline)),
    })
}

/// The output files that were named for a side or its baseline, but that it did not always write.
fn unwritten(context: &Context, side: usize) -> String {
    let runs = |side: usize| metrics::runs(&context.sides[side].evidence);
    let written = outputs::written(&runs(side));
    let group = context.groups.iter().find(|group| group.contains(&side));
    let is_matched = |path: &String| {
        group.into_iter().flatten().any(|other| {
            let theirs = outputs::written(&runs(*other));
            theirs.contains(path) && outputs::counterpart(path, &theirs, &written).is_some()
        })
    };
    let all = runs(side).into_iter().chain(context.baseline_of(side).into_iter().flat_map(runs));
    let named = words::distinct(all.flat_map(|run| run.outputs).map(|output| output.path));
    words::list(named.iter().filter(|path| *path != Run::STANDARD_OUTPUT && !is_matched(path)))
}

/// The baseline's main metrics that a side lacks. Between different kinds of report, such as a job
/// and a probe, they count only if no metric at all is shared.
fn unmeasured(context: &Context, side: usize, baseline: usize) -> Vec<&'static MetricSpec> {
    let [before, after] = [baseline, side].map(|side| &context.sides[side].evidence);
    let results = context.metrics.iter().filter(|result| result.sides.contains(&side));
    let shared: Vec<_> = results.map(|result| result.metric).collect();
    let is_same_kind = before.job.is_some() && after.job.is_some()
        || before.probe.is_some() && after.probe.is_some();
    let is_missing = |metric: &&MetricSpec| {
        let is_main = metric.role == Role::Primary || **metric == metrics::GPU_TIME;
        (is_same_kind || shared.is_empty()) && is_main && !shared.contains(metric)
    };
    metrics::of(before, false).iter().map(|samples| samples.metric).filter(is_missing).collect()
}

/// Whether the wall time was judged worse or better, which matters even if the work differs.
fn wall_time_changed(context: &Context, side: usize) -> bool {
    let verdict = context.wall_time(side).and_then(|wall| wall.verdict);
    matches!(verdict, Some(Change::Worse | Change::Better))
}

/// Why a side's work may differ from its baseline's, and whether that leaves its speed unjudged.
fn work_mismatch(context: &Context, side: usize) -> Option<(String, bool)> {
    let mismatch = context.metrics.iter().find_map(|result| result.mismatch(side))?;
    let is_judged = context.throughput(side).is_some() || wall_time_changed(context, side);
    let (name, baseline) = (label(side), label(context.baseline_of(side)?));
    let why = match mismatch {
        WorkMismatch::MoreWork(factor) => {
            let reason = format!(
                "{name} seems to have done {factor:.2} times the work of {baseline}, so it is judged by its throughput, not its total times"
            );
            return Some((reason, false));
        }
        WorkMismatch::OtherStep { looks_worse } => {
            let reason = format!(
                "the kernels do not show that a step is the same work in {name} as in {baseline}, and the batch size may have changed; print a rate such as `1234 samples/s`, and use `gpuwhy compare --run`"
            );
            let has_gpu_time = context.metrics.iter().all(|result| {
                *result.metric != metrics::GPU_TIME || result.mismatch(side).is_none()
            });
            return Some((reason, !is_judged && (looks_worse || !has_gpu_time)));
        }
        WorkMismatch::Measured(factor) => format!(
            "{name} launched the same kernels {factor:.2} times as often as {baseline}, so they did"
        ),
        WorkMismatch::Suspected => format!(
            "{name} and {baseline} took about as long, and no kernels that they share show the number of steps, so they may have done"
        ),
    };
    let fix =
        if is_judged { "" } else { "; give both the same number of steps, not the same time" };
    let reason =
        format!("{why} different amounts of work, and their GPU times cannot be compared{fix}");
    Some((reason, !is_judged))
}

/// What a side that ran fails to show. Any of it keeps `--fail-on` from passing.
pub(super) fn missing(context: &Context, side: usize) -> Vec<Skipped> {
    let (name, mut all) = (label(side), Vec::new());
    if untimed(&context.sides[side].evidence).is_some() {
        return all;
    }
    if let Some(baseline) = context.baseline_of(side) {
        let missing = unmeasured(context, side, baseline);
        let titles = words::list(missing.iter().map(|metric| metric.title.trim_end_matches(" of")));
        let reason = format!("{name} does not show {titles}, as {} does", label(baseline));
        all.extend(missing.iter().map(|metric| Skipped::new(check_of(metric), &reason)));
    }
    if let Some((reason, true)) = work_mismatch(context, side) {
        all.push(Skipped::new(FindingId::Slower, reason));
    }
    let files = unwritten(context, side);
    if !files.is_empty() {
        let reason = format!("not every run of {name} wrote {files}");
        all.push(Skipped::new(FindingId::OutputDiffers, reason));
    }
    all
}

/// What stays uncertain about a side, without keeping `--fail-on` from passing.
fn caveats(context: &Context, side: usize) -> Vec<Skipped> {
    let (name, evidence, mut all) = (label(side), &context.sides[side].evidence, Vec::new());
    if let Some(launcher) = evidence.job.as_ref().and_then(|job| job.launcher.as_ref()) {
        let reason = format!("{} starts the job where its GPU cannot be profiled", launcher.name);
        all.push(Skipped::new(FindingId::MoreMemory, reason));
    }
    let throughput = context.throughput(side);
    if let Some(speed) = throughput.or(context.wall_time(side))
        && speed.verdict == Some(Change::Unclear)
        && speed.runs > 1
    {
        let worst = |[low, high]: [f64; 2]| if throughput.is_some() { -low } else { high };
        let most =
            speed.change_interval_percent.map(|ends| format!(" by up to {:.0}%", worst(ends)));
        let reason =
            format!("{name} may be slower{}; more runs would tell", most.unwrap_or_default());
        all.push(Skipped::new(FindingId::Slower, reason));
    }
    if let Some(baseline) = context.baseline_of(side)
        && masked::may_differ_unseen(&context.sides[baseline].evidence, evidence)
    {
        let reason = format!(
            "{} and {name} may differ in masked values, which can be compared only between reports of one user; `--identify` keeps them",
            label(baseline)
        );
        all.push(Skipped::new(attributes::ARGUMENTS, reason));
    }
    match work_mismatch(context, side) {
        Some((reason, false)) if throughput.is_some() => {
            all.push(Skipped::new("total times", reason))
        }
        Some((reason, false)) => all.push(Skipped::new(FindingId::Slower, reason)),
        _ => {}
    }
    all
}
