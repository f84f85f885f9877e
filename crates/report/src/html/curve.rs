//! Plots the time of a BLAS call against its size on log-log axes, for the CPU and the GPU.

use gpuwhy_evidence::{BlasCurve, BlasPoint};
use maud::{Markup, html};

// The edges of the plot, in the units of the SVG's view box.
const LEFT: f64 = 52.0;
const RIGHT: f64 = 342.0;
const TOP: f64 = 8.0;
const BOTTOM: f64 = 190.0;
const MAX_LABELS: usize = 7;

type Time = fn(&BlasPoint) -> Option<f64>;

struct Series {
    name: &'static str,
    /// The N of the colour `--part-N` in style.css.
    colour: usize,
    dashes: &'static str,
    seconds: Time,
}

const SERIES: [Series; 4] = [
    series("CPU", 2, "none", |point| Some(point.cpu_seconds)),
    series("always on the GPU", 4, "none", |point| {
        point.forced_seconds.or(point.on_gpu.then_some(point.gpuwhy_seconds))
    }),
    series("NVBLAS at its best", 1, "2 3", |point| point.nvblas_seconds),
    series("gpuwhy's choice", 3, "6 4", |point| Some(point.gpuwhy_seconds)),
];

const fn series(name: &'static str, colour: usize, dashes: &'static str, seconds: Time) -> Series {
    Series { name, colour, dashes, seconds }
}

/// `10 µs` for -5.
fn axis_label(power: i32) -> String {
    let units = ["ns", "µs", "ms", "s"];
    let unit = (power.div_euclid(3) + 3).clamp(0, 3);
    format!("{} {}", 10f64.powi(power - 3 * (unit - 3)), units[unit as usize])
}

pub(crate) fn picture(curve: &BlasCurve) -> Markup {
    let points = |series: &Series| -> Vec<(u64, f64)> {
        let timed =
            curve.points.iter().filter_map(|point| Some((point.size, (series.seconds)(point)?)));
        timed.filter(|(size, seconds)| *size > 0 && (1e-9..1e6).contains(seconds)).collect()
    };
    let all: Vec<(u64, f64)> = SERIES.iter().flat_map(points).collect();
    let sizes = || all.iter().map(|(size, _)| *size);
    let Some((smallest, largest)) = sizes().min().zip(sizes().max()).filter(|(a, b)| a < b) else {
        return html! {};
    };
    let powers = || all.iter().map(|(_, seconds)| seconds.log10().floor() as i32);
    let (low, high) = (powers().min().unwrap_or(0), powers().max().unwrap_or(0) + 1);
    let x = |size: u64| {
        let share = (size as f64 / smallest as f64).ln() / (largest as f64 / smallest as f64).ln();
        format!("{:.1}", LEFT + (RIGHT - LEFT) * share)
    };
    let y = |power: f64| {
        format!("{:.1}", BOTTOM - (BOTTOM - TOP) * (power - f64::from(low)) / f64::from(high - low))
    };
    let crossover = curve.crossover.filter(|size| (smallest..=largest).contains(size));
    let mut caption =
        format!("{}, {}: the time of a call by its size.", curve.routine, curve.shape);
    caption.extend(crossover.map(|size| format!(" The GPU wins from {size}, at the dashed line.")));
    let drawn = || SERIES.iter().filter(|series| !points(series).is_empty());
    html! {
        figure {
            figcaption { (caption) }
            svg.curve role="img" aria-label=(caption) viewBox="0 0 360 210" {
                @for power in low..=high {
                    @let level = y(power.into());
                    line x1=(LEFT) x2=(RIGHT) y1=(level) y2=(level) {}
                    text x=(LEFT - 6.0) y=(level) dy="4" text-anchor="end" { (axis_label(power)) }
                }
                @for point in curve.points.iter().rev().step_by(curve.points.len().div_ceil(MAX_LABELS)).filter(|point| point.size > 0) {
                    text x=(x(point.size)) y=(BOTTOM + 15.0) text-anchor="middle" { (point.size) }
                }
                @if let Some(size) = crossover { line.crossover x1=(x(size)) x2=(x(size)) y1=(TOP) y2=(BOTTOM) {} }
                @for series in drawn() {
                    @let vertices: Vec<String> = points(series).iter().map(|(size, time)| format!("{},{}", x(*size), y(time.log10()))).collect();
                    polyline points=(vertices.join(" ")) style={ "stroke:var(--part-" (series.colour) ")" } stroke-dasharray=(series.dashes) {}
                }
            }
            div.legend {
                @for series in drawn() { span { span.key style={ "background:var(--part-" (series.colour) ")" } {} (series.name) } }
            }
        }
    }
}
