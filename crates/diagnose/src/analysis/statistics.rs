//! Rank-based statistics, which assume no distribution: timings are skewed and have outliers.

use itertools::Itertools;

/// Scales a median absolute deviation (MAD) to the standard deviation of normal data.
const DEVIATIONS_PER_MAD: f64 = 1.4826;
/// Iglewicz and Hoaglin's limit for the modified z-score.
const OUTLIER_SCORE: f64 = 3.5;
/// An outlier must also be this share off the median, or very steady runs would have many.
const OUTLIER_SHARE: f64 = 0.05;

fn sorted(values: impl IntoIterator<Item = f64>) -> Vec<f64> {
    values.into_iter().sorted_by(f64::total_cmp).collect()
}

pub(crate) fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let values = sorted(values);
    let above = values.get(values.len() / 2)?;
    Some(values[(values.len() - 1) / 2].midpoint(*above))
}

/// A standard deviation from the MAD, which outliers do not change.
pub(crate) fn spread(values: &[f64], centre: f64) -> f64 {
    let deviations = sorted(values.iter().map(|value| (value - centre).abs()));
    deviations.get(values.len().saturating_sub(1) / 2).map_or(0.0, |mad| DEVIATIONS_PER_MAD * mad)
}

pub(crate) fn outliers(values: &[f64]) -> Vec<f64> {
    let Some(centre) = median(values.to_vec()).filter(|_| values.len() >= 5) else {
        return Vec::new();
    };
    let limit = (OUTLIER_SCORE * spread(values, centre)).max(OUTLIER_SHARE * centre);
    values.iter().copied().filter(|value| (value - centre).abs() > limit).collect()
}

/// The normal quantile that gives this many two-sided tests a joint false-positive rate of 5%
/// (Bonferroni). The approximation is conservative, and within 1%, up to 100 tests.
fn quantile(tests: usize) -> f64 {
    (3.8416 + 1.8 * (tests.max(1) as f64).ln()).sqrt()
}

/// From the `outer`-th smallest to the `outer`-th largest; none if the data are too few for that.
fn between(ordered: &[f64], outer: f64) -> Option<[f64; 2]> {
    let skipped = (outer as usize).checked_sub(1)?;
    Some([*ordered.get(skipped)?, *ordered.iter().nth_back(skipped)?])
}

/// The median's 95% confidence interval by the sign test, which needs six values.
pub(crate) fn median_interval(values: &[f64]) -> Option<[f64; 2]> {
    let count = values.len() as f64;
    between(&sorted(values.to_vec()), (count + 1.0 - quantile(1) * count.sqrt()) / 2.0)
}

/// How much larger one side's values are than the other's: the Hodges-Lehmann estimate.
pub(crate) struct Shift {
    pub estimate: f64,
    pub interval: Option<[f64; 2]>,
}

fn shift(candidates: Vec<f64>, variance: f64, tests: usize) -> Shift {
    let ordered = sorted(candidates);
    let outer = ordered.len() as f64 / 2.0 - quantile(tests) * variance.sqrt();
    Shift { interval: between(&ordered, outer), estimate: median(ordered).unwrap_or_default() }
}

/// With the Mann-Whitney interval, which needs four values a side.
pub(crate) fn unpaired(before: &[f64], after: &[f64], tests: usize) -> Shift {
    let differences = after.iter().flat_map(|new| before.iter().map(move |old| new - old));
    let [m, n] = [before.len(), after.len()].map(|count| count as f64);
    shift(differences.collect(), m * n * (m + n + 1.0) / 12.0, tests)
}

/// With the Wilcoxon signed-rank interval, which needs six pairs. Whatever slows both runs of a
/// pair cancels out.
fn paired(before: &[f64], after: &[f64], tests: usize) -> Shift {
    let steps: Vec<f64> = after.iter().zip(before).map(|(new, old)| new - old).collect();
    let means = (steps.iter().enumerate())
        .flat_map(|(at, one)| steps[at..].iter().map(move |other| one.midpoint(*other)));
    let n = steps.len() as f64;
    shift(means.collect(), n * (n + 1.0) * (2.0 * n + 1.0) / 24.0, tests)
}

/// For interleaved runs, takes the narrower interval. Pairing helps when a machine drifts, and
/// hurts when it jumps between speeds. The width does not depend on the shift, so the choice is
/// unbiased.
pub(crate) fn interleaved(before: &[f64], after: &[f64], tests: usize) -> Shift {
    let width = |shift: &Shift| shift.interval.map_or(f64::INFINITY, |[low, high]| high - low);
    let [plain, paired] = [unpaired, paired].map(|test| test(before, after, tests));
    if width(&paired) < width(&plain) { paired } else { plain }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn steps(count: u32) -> Vec<f64> {
        (1..=count).map(f64::from).collect()
    }

    #[test]
    fn the_median_has_the_interval_of_the_binomial_tables() {
        let all = [5, 6, 10, 20, 30].map(|count| median_interval(&steps(count)));
        let tables = [[1.0, 6.0], [2.0, 9.0], [6.0, 15.0], [10.0, 21.0]].map(Some);
        assert_eq!((all[0], &all[1..]), (None, &tables[..]));
    }

    #[test]
    fn too_few_runs_give_no_interval() {
        let has = |test: fn(&[f64], &[f64], usize) -> Shift, count| {
            test(&steps(count), &steps(count), 1).interval.is_some()
        };
        assert_eq!([has(unpaired, 3), has(unpaired, 4)], [false, true]);
        assert_eq!([has(paired, 5), has(paired, 6)], [false, true]);
    }

    /// Without a real shift, every choice of signs is equally likely.
    #[test]
    fn chance_alone_excludes_zero_at_most_once_in_twenty() {
        for count in 6..=12 {
            let excludes_zero = |signs: &u32| {
                let sign = |at: u32| if signs >> at & 1 == 1 { 1.0 } else { -1.0 };
                let after: Vec<f64> = (0..count).map(|at| sign(at) * f64::from(at + 1)).collect();
                let [low, high] = paired(&vec![0.0; after.len()], &after, 1).interval.unwrap();
                low > 0.0 || high < 0.0
            };
            let share =
                (0..1 << count).filter(excludes_zero).count() as f64 / 2f64.powi(count as _);
            assert!((0.01..=0.05).contains(&share), "{count} pairs: {share}");
        }
    }

    #[test]
    fn pairing_sees_through_drift_and_an_outlier() {
        let before = [10.0, 10.5, 13.0, 15.0, 14.0, 10.0, 9.5, 12.0, 16.0, 11.0];
        let mut after = before.map(|seconds| seconds + 1.0);
        after[5] = 60.0;
        assert!(unpaired(&before, &after, 1).interval.unwrap()[0] < 0.0);
        let found = paired(&before, &after, 1);
        assert_eq!((found.estimate, found.interval.unwrap()[0]), (1.0, 1.0));
        assert_eq!(outliers(&after), [60.0]);
    }
}
