//! Each change against the baseline, on one scale.

use gpuwhy_diagnose::compare::{Change, Comparison, Measured};
use gpuwhy_diagnose::words;
use maud::{Markup, html};

use crate::comparison;

/// The scale is linear up to about here and logarithmic beyond, so that a figure that has grown
/// tenfold does not squeeze the others into a dot.
const LINEAR_PERCENT: f64 = 25.0;

fn tone(own: &Measured) -> Option<&'static str> {
    match own.verdict? {
        Change::Worse => Some("error"),
        Change::Better => Some("good"),
        Change::Unclear => Some("warning"),
        Change::Same => None,
    }
}

pub(crate) fn picture(found: &Comparison) -> Markup {
    let changed = || comparison::shown(found).flat_map(|own| own.sides.iter().skip(1));
    let ends = changed().flat_map(|own| {
        own.change_interval_percent.into_iter().flatten().chain(own.change_percent)
    });
    let threshold = found.threshold_percent;
    let reach = (2.0 * threshold).max(5.0);
    let [low, high] = ends.fold([-reach, reach], |[low, high], own| [low.min(own), high.max(own)]);
    let [low, high] =
        [low.max(-100.0), high].map(|end| (end.abs() / 5.0).ceil() * 5.0 * end.signum());
    let scaled = |percent: f64| (percent.clamp(low, high) / LINEAR_PERCENT).asinh();
    let place =
        |percent: f64| 100.0 * (scaled(percent) - scaled(low)) / (scaled(high) - scaled(low));
    let x = |percent: f64| format!("{:.2}%", place(percent));
    html! {
        @if changed().next().is_some() {
            figure.long {
                figcaption {
                    "Change from the baseline. The band is the threshold of " (threshold) "%"
                    @if changed().any(|own| own.change_interval_percent.is_some()) { ", and a line is a 95% interval" } "."
                    @if high.max(-low) > LINEAR_PERCENT { " Large changes are on a logarithmic scale." }
                }
                div.intervals {
                    @for figure in comparison::shown(found) {
                        div.name { (words::capitalised(&figure.describe())) }
                        @for own in figure.sides.iter().skip(1) {
                            span.soft { (own.side) }
                            svg class=[tone(own)] aria-hidden="true" {
                                rect x=(x(-threshold)) width=(format!("{:.2}%", place(threshold) - place(-threshold))) height="100%" {}
                                line.zero x1=(x(0.0)) x2=(x(0.0)) y1="0" y2="100%" {}
                                @if let Some([from, to]) = own.change_interval_percent { line x1=(x(from)) x2=(x(to)) y1="50%" y2="50%" {} }
                                @let beyond = own.difference.filter(|own| *own > 0.0 && own.is_finite()).map_or(0.0, |_| high);
                                circle cx=(x(own.change_percent.unwrap_or(beyond))) cy="50%" r="4" {}
                            }
                            span { (comparison::change(figure.unit, own)) " " b class=[tone(own)] { (comparison::verdict(own)) } }
                        }
                    }
                    span {}
                    div.ends { span { (format!("{low:+.0}%")) } span { (format!("{high:+.0}%")) } }
                }
            }
        }
    }
}
