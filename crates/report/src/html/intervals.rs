//! Plots each side's change from the baseline, with its confidence interval, on one scale.

use gpuwhy_diagnose::compare::{Comparison, Measured};
use gpuwhy_diagnose::words;
use maud::{Markup, html};

use super::elements::colour_class;
use crate::comparison;

/// The scale is linear up to about here and logarithmic beyond, so that a metric that has grown
/// tenfold does not squeeze the others into a dot.
const LINEAR_PERCENT: f64 = 25.0;

pub(crate) fn picture(compared: &Comparison) -> Markup {
    let changed =
        || comparison::shown_metrics(compared).flat_map(|metric| metric.sides.iter().skip(1));
    let percents = |side: &Measured| {
        side.change_interval_percent.into_iter().flatten().chain(side.change_percent)
    };
    let ends = || changed().flat_map(percents);
    let threshold = compared.threshold_percent;
    let min_extent = (2.0 * threshold).max(5.0);
    let low = ends().fold(-min_extent, f64::min).max(-100.0);
    let high = ends().fold(min_extent, f64::max);
    // Round both ends outwards, to multiples of 5%.
    let [low, high] = [low, high].map(|end| (end.abs() / 5.0).ceil() * 5.0 * end.signum());
    let scaled = |percent: f64| (percent.clamp(low, high) / LINEAR_PERCENT).asinh();
    let position =
        |percent: f64| 100.0 * (scaled(percent) - scaled(low)) / (scaled(high) - scaled(low));
    let x = |percent: f64| format!("{:.2}%", position(percent));
    html! {
        @if changed().next().is_some() {
            figure.long {
                figcaption {
                    "Change from the baseline. The band is the threshold of " (threshold) "%"
                    @if changed().any(|side| side.change_interval_percent.is_some()) { ", and a line is a 95% interval" } "."
                    @if high.max(-low) > LINEAR_PERCENT { " Large changes are on a logarithmic scale." }
                }
                div.intervals {
                    @for metric in comparison::shown_metrics(compared) {
                        div.name { (words::capitalised(&metric.describe())) }
                        @for side in metric.sides.iter().skip(1) {
                            @let verdict = comparison::verdict(side);
                            span.soft { (side.side) }
                            svg class=[colour_class(verdict)] aria-hidden="true" {
                                rect x=(x(-threshold)) width=(format!("{:.2}%", position(threshold) - position(-threshold))) height="100%" {}
                                line.zero x1=(x(0.0)) x2=(x(0.0)) y1="0" y2="100%" {}
                                @if let Some([from, to]) = side.change_interval_percent { line x1=(x(from)) x2=(x(to)) y1="50%" y2="50%" {} }
                                // Growth from zero has no percentage, so it goes at the far right.
                                @let off_scale = side.difference.filter(|by| *by > 0.0 && by.is_finite()).map_or(0.0, |_| high);
                                circle cx=(x(side.change_percent.unwrap_or(off_scale))) cy="50%" r="4" {}
                            }
                            span { (comparison::change(metric.unit, side)) " " b class=[colour_class(verdict)] { (verdict) } }
                        }
                    }
                    span {}
                    div.ends { span { (format!("{low:+.0}%")) } span { (format!("{high:+.0}%")) } }
                }
            }
        }
    }
}
