//! What `slower` and `more-memory` share: picking the figure to lead with, and saying how it changed.

use gpuwhy_evidence::Quote;

use super::suspects::{self, Attribution};
use super::{Change, Judged, Measured, Study, label};
use crate::analysis::attributes;
use crate::analysis::metrics::{self, Weight};
use crate::analysis::probe::wording;
use crate::finding::{Confidence, Draft, Severity};
use crate::{Unit, words};

/// One side's figure.
#[derive(Clone, Copy)]
pub(crate) struct Regression<'a> {
    pub figure: &'a Judged,
    pub side: usize,
    pub own: &'a Measured,
    pub severity: Severity,
}

/// Start-up and the steady state trade time with each other, so it must show in the whole too.
fn shows_in_the_whole(study: &Study, figure: &Judged, side: usize) -> bool {
    let half = figure.of(side).and_then(|own| own.difference).map(|own| own / 2.0);
    ![&metrics::START_UP, &metrics::JIT].contains(&figure.quantity)
        || study.wall_time(side).and_then(|own| own.difference) > half
}

/// A process's name says little. On another kind of GPU, it is probably another job.
fn may_be_another_job(study: &Study, figure: &Judged, side: usize) -> bool {
    let gpus = study.row(attributes::GPU).and_then(|row| row.both(figure.sides[0], side));
    *figure.quantity == metrics::PROCESS && gpus.is_none_or(|(theirs, own)| theirs != own)
}

fn severity(study: &Study, figure: &Judged, side: usize, own: &Measured) -> Option<Severity> {
    let weight = figure.quantity.weight;
    match own.verdict? {
        Change::Worse if weight == Weight::Detail || may_be_another_job(study, figure, side) => {
            Some(Severity::Note)
        }
        Change::Worse => shows_in_the_whole(study, figure, side).then_some(Severity::Warning),
        // Runs that were tested for significance have had their chance.
        Change::Unclear if weight == Weight::Decides && own.change_interval_percent.is_none() => {
            let is_larger =
                own.difference.is_some_and(|own| own * figure.quantity.unit.harm() > 0.0);
            (is_larger && figure.quantity.noise < metrics::HOST_NOISE).then_some(Severity::Note)
        }
        _ => None,
    }
}

/// Of memory or of speed; the gravest first.
pub(crate) fn all<'a>(study: &'a Study, of_memory: bool) -> Vec<Regression<'a>> {
    let figures = study.figures.iter().filter(|own| (own.quantity.unit == Unit::Mib) == of_memory);
    let mut all = Vec::new();
    for figure in figures {
        for (side, own) in figure.sides.iter().copied().zip(&figure.record.sides) {
            let severity = severity(study, figure, side, own);
            all.extend(severity.map(|severity| Regression { figure, side, own, severity }));
        }
    }
    all.sort_by(|a, b| {
        let rank = |own: &Regression| {
            let quantity = own.figure.quantity;
            (own.severity, *quantity == metrics::WALL, quantity.weight == Weight::Decides)
        };
        let size = |own: &Regression| own.own.change_percent.map_or(f64::MAX, f64::abs);
        rank(b).cmp(&rank(a)).then(size(b).total_cmp(&size(a)))
    });
    all
}

impl<'a> Regression<'a> {
    /// `wall time rose from 1.00 to 1.15 s (+15%)`.
    pub(crate) fn describe(&self) -> String {
        let (record, unit) = (&self.figure.record, self.figure.quantity.unit);
        format!(
            "{} {} from {} to {}{}",
            record.describe(),
            if unit.harm() > 0.0 { "rose" } else { "fell" },
            unit.number(record.sides[0].median),
            unit.show(self.own.median),
            self.own
                .change_percent
                .map(|own| format!(" ({})", words::change(own)))
                .unwrap_or_default()
        )
    }

    fn quote(&self, study: &Study, at: usize) -> Quote {
        let (own, unit) = (&self.figure.record.sides[at], self.figure.quantity.unit);
        let source = study.source(self.figure.sides[at]);
        if let Some(quote) = &self.figure.quotes[at] {
            return Quote::new(source, format!("{}: {}", own.side, quote.text));
        }
        let mut text = format!("{}: {}", own.side, unit.show(own.median));
        text.extend(own.place.iter().map(|place| format!(" on {place}")));
        text.extend((own.runs > 1).then(|| format!(", the median of {} runs", own.runs)));
        text.extend(
            own.change_interval_percent
                .map(|ends| format!("; {} at 95% confidence", wording::range(ends, words::change))),
        );
        Quote::new(source, text)
    }

    /// The finding without its suspects. `details` go on from the first sentence.
    pub(crate) fn draft(&self, study: &Study, details: &str) -> Draft {
        let is_same = |own: &&Judged| {
            own.quantity == self.figure.quantity && own.record.subject == self.figure.record.subject
        };
        let alike = study
            .figures
            .iter()
            .filter(is_same)
            .flat_map(|own| own.sides_that_are(self.own.verdict.as_slice()));
        let others = alike.filter(|side| *side != self.side);
        let also = match words::list(others.map(label)) {
            sides if sides.is_empty() => sides,
            sides => format!(", and also in {sides}"),
        };
        let is_tested = self.own.change_interval_percent.is_some();
        let is_unclear = self.own.verdict == Some(Change::Unclear);
        let doubt = match *self.figure.quantity == metrics::PROCESS {
            true => ", if it is the same job",
            false if is_unclear => ", which so few measurements cannot tell from noise",
            false => "",
        };
        let noise = 100.0 * self.figure.quantity.noise;
        let confidence = match self.own.change_percent {
            _ if may_be_another_job(study, self.figure, self.side) => Confidence::Possible,
            _ if is_tested => Confidence::Certain,
            Some(change) if is_unclear || change.abs() < 2.0 * noise => Confidence::Possible,
            _ => Confidence::Likely,
        };
        let summary = format!("{} in {}{also}{doubt}{details}", self.describe(), label(self.side));
        let quotes = (0..self.figure.sides.len()).map(|at| self.quote(study, at));
        let draft = Draft::new(self.severity, confidence, summary).quotes(quotes);
        if *self.figure.quantity == metrics::WALL && confidence == Confidence::Possible {
            return draft.fix("First make sure with repeated runs.\n$ gpuwhy compare --run 'OLD COMMAND' --run 'NEW COMMAND'");
        }
        draft
    }

    /// A side that may be worse neither accuses nor clears.
    pub(crate) fn attribute(&self, study: &'a Study) -> Attribution<'a> {
        let mut good = vec![self.figure.sides[0]];
        good.extend(self.figure.sides_that_are(&[Change::Same, Change::Better]));
        suspects::attribute(study, &good, &self.figure.sides_that_are(self.own.verdict.as_slice()))
    }

    /// The other figures that are worse, as a clause.
    pub(crate) fn beside(&self, others: impl Iterator<Item = Self>) -> String {
        let is_news = |other: &Self| {
            other.own.verdict == Some(Change::Worse)
                && (other.figure.quantity != self.figure.quantity
                    || other.figure.record.subject != self.figure.record.subject)
        };
        let is_here = |other: &Self| other.figure.sides[0] == self.figure.sides[0];
        let mut seen = Vec::new();
        let mut text = String::new();
        let mut others: Vec<Self> = others.filter(is_news).collect();
        others.sort_by_key(|other| (other.side != self.side, !is_here(other)));
        for other in others {
            let key = (other.figure.quantity.key, &other.figure.record.subject);
            if !seen.contains(&key) && seen.len() < 3 {
                seen.push(key);
                text += &format!("; {}", other.describe());
                text.extend(
                    (other.side != self.side).then(|| format!(" in {}", label(other.side))),
                );
            }
        }
        text
    }
}
