//! What `slower` and `more-memory` share: choosing the metric to report, and wording its change.

use gpuwhy_evidence::Quote;

use super::suspects::{self, Attribution};
use super::{Change, Context, Measured, MetricResult, label};
use crate::analysis::metrics::{self, MetricSpec, Role};
use crate::analysis::probe::wording;
use crate::analysis::{Unit, attributes};
use crate::finding::{Confidence, Draft, Severity};
use crate::words;

/// How many other regressions a summary mentions.
const MAX_MENTIONED: usize = 3;

/// One metric that is worse on one side, or may be.
pub(crate) struct Regression<'a> {
    pub metric: &'static MetricSpec,
    pub side: usize,
    pub measured: &'a Measured,
    result: &'a MetricResult,
    severity: Severity,
}

/// Time can move between start-up and the steady state, so a slower start counts only if the wall
/// time grew by at least half as much.
fn shows_in_wall_time(context: &Context, result: &MetricResult, side: usize) -> bool {
    let half = result.of(side).and_then(|part| Some(part.difference? / 2.0));
    ![&metrics::START_UP, &metrics::JIT].contains(&result.metric)
        || context.wall_time(side).and_then(|wall| wall.difference) > half
}

/// A process of the same name on another model of GPU is probably another job.
fn may_be_another_job(context: &Context, result: &MetricResult, side: usize) -> bool {
    let gpus = context.row(attributes::GPU).and_then(|row| row.both(result.sides[0], side));
    *result.metric == metrics::PROCESS && gpus.is_none_or(|(before, after)| before != after)
}

fn severity(context: &Context, result: &MetricResult, side: usize) -> Option<Severity> {
    let (metric, measured) = (result.metric, result.of(side)?);
    let is_minor = metric.role == Role::Detail || may_be_another_job(context, result, side);
    // With enough runs for a significance test, "unclear" is not worth a note.
    let is_untested = measured.change_interval_percent.is_none();
    match measured.verdict? {
        _ if result.mismatch(side).is_some() => None,
        Change::Worse if is_minor => Some(Severity::Note),
        Change::Worse => shows_in_wall_time(context, result, side).then_some(Severity::Warning),
        Change::Unclear if metric.role == Role::Primary && is_untested => {
            let looks_worse = measured.difference? * metric.unit.worse_sign() > 0.0;
            (looks_worse && metric.noise < metrics::HOST_NOISE).then_some(Severity::Note)
        }
        _ => None,
    }
}

/// The regressions in memory, or else those in speed; the most important first.
pub(crate) fn all<'a>(context: &'a Context, of_memory: bool) -> Vec<Regression<'a>> {
    let mut all = Vec::new();
    let is_wanted = |result: &&MetricResult| (result.metric.unit == Unit::Mib) == of_memory;
    for result in context.metrics.iter().filter(is_wanted) {
        for (&side, measured) in result.sides.iter().zip(&result.report.sides) {
            if let Some(severity) = severity(context, result, side) {
                all.push(Regression { metric: result.metric, side, measured, result, severity });
            }
        }
    }
    let rank = |Regression { severity, metric, .. }: &Regression| {
        (
            *severity,
            metric.unit == Unit::PerSecond,
            **metric == metrics::WALL,
            metric.role == Role::Primary,
        )
    };
    let size = |one: &Regression| one.measured.change_percent.map_or(f64::MAX, f64::abs);
    all.sort_by(|a, b| rank(b).cmp(&rank(a)).then(size(b).total_cmp(&size(a))));
    all
}

impl<'a> Regression<'a> {
    /// Whether it is the job's wall time or throughput, and not a part of it.
    pub(crate) fn is_of_whole_job(&self) -> bool {
        *self.metric == metrics::WALL || self.metric.unit == Unit::PerSecond
    }

    /// `wall time rose from 1.00 to 1.15 s (+15%)`.
    fn describe(&self) -> String {
        let (report, unit) = (&self.result.report, self.metric.unit);
        let verb = if unit.worse_sign() > 0.0 { "rose" } else { "fell" };
        let (from, to) = (unit.number(report.sides[0].median), unit.show(self.measured.median));
        let percent = words::optional(" (", self.measured.change_percent.map(words::change), ")");
        format!("{} {verb} from {from} to {to}{percent}", report.describe())
    }

    fn quote(&self, context: &Context, at: usize) -> Quote {
        let measured = &self.result.report.sides[at];
        let source = context.source(self.result.sides[at]);
        if let Some(quote) = &self.result.quotes[at] {
            return Quote::new(source, format!("{}: {}", measured.side, quote.text));
        }
        let mut text = format!("{}: {}", measured.side, self.metric.unit.show(measured.median));
        text += &words::optional(" on ", measured.place.as_ref(), "");
        text.extend((measured.runs > 1).then(|| format!(", the median of {} runs", measured.runs)));
        let range =
            measured.change_interval_percent.map(|ends| wording::range(ends, words::change));
        Quote::new(source, text + &words::optional("; ", range, " at 95% confidence"))
    }

    /// The finding without its suspects. `details` continues the summary's first sentence.
    pub(crate) fn draft(&self, context: &Context, details: &str) -> Draft {
        let Measured { verdict, change_percent, change_interval_percent, .. } = *self.measured;
        let alike = context.metrics.iter().filter(|result| result.is_same_metric(self.result));
        let sides = alike.flat_map(|result| result.sides_that_are(verdict.as_slice()));
        let others = words::list(sides.filter(|side| *side != self.side).map(label));
        let also = words::optional(", and also in ", Some(others), "");
        let is_unclear = verdict == Some(Change::Unclear);
        let caveat = match *self.metric == metrics::PROCESS {
            true => ", if it is the same job",
            false if is_unclear => ", which so few measurements cannot tell from noise",
            false => "",
        };
        let noise = 100.0 * self.metric.noise;
        let confidence = match change_percent {
            _ if may_be_another_job(context, self.result, self.side) => Confidence::Possible,
            _ if change_interval_percent.is_some() => Confidence::Certain,
            Some(change) if is_unclear || change.abs() < 2.0 * noise => Confidence::Possible,
            _ => Confidence::Likely,
        };
        let summary = format!("{} in {}{also}{caveat}{details}", self.describe(), label(self.side));
        let quotes = (0..self.result.sides.len()).map(|at| self.quote(context, at));
        let draft = Draft::new(self.severity, confidence, summary).quotes(quotes);
        let needs_repeats = self.is_of_whole_job() && confidence == Confidence::Possible;
        let fix = "First make sure with repeated runs.\n$ gpuwhy compare --run 'OLD COMMAND' --run 'NEW COMMAND'";
        draft.when(needs_repeats, |draft| draft.fix(fix))
    }

    /// Finds the suspects from the bad sides, which have this verdict, and those that are no worse.
    pub(crate) fn suspects(&self, context: &'a Context) -> Attribution<'a> {
        let mut good = vec![self.result.sides[0]];
        good.extend(self.result.sides_that_are(&[Change::Same, Change::Better]));
        let bad = self.result.sides_that_are(self.measured.verdict.as_slice());
        suspects::find(context, &good, &bad)
    }

    /// Clauses about the other metrics that are worse, those of the same side first.
    pub(crate) fn mention(&self, others: impl IntoIterator<Item = &'a Self>) -> String {
        let mut others = Vec::from_iter(others);
        others.retain(|other| other.measured.verdict == Some(Change::Worse));
        let baseline = self.result.sides[0];
        others.sort_by_key(|other| (other.side != self.side, other.result.sides[0] != baseline));
        let (mut seen, mut text) = (vec![self.result], String::new());
        for other in others {
            let is_new = seen.iter().all(|known| !known.is_same_metric(other.result));
            if is_new && seen.len() <= MAX_MENTIONED {
                seen.push(other.result);
                let place = (other.side != self.side).then(|| label(other.side));
                text += &format!("; {}{}", other.describe(), words::optional(" in ", place, ""));
            }
        }
        text
    }
}
