//! The time of a BLAS call by its size, on the CPU and the GPU. Both axes are logarithmic.

use gpuwhy_evidence::{BlasCurve, BlasPoint};
use maud::{Markup, html};

const LEFT: f64 = 52.0;
const RIGHT: f64 = 342.0;
const TOP: f64 = 8.0;
const BOTTOM: f64 = 190.0;
const MAX_LABELS: usize = 7;

struct Series {
    name: &'static str,
    /// Which of the page's colours.
    part: usize,
    dashes: &'static str,
    seconds: fn(&BlasPoint) -> Option<f64>,
}

const SERIES: [Series; 4] = [
    Series { name: "CPU", part: 2, dashes: "none", seconds: |own| Some(own.cpu_seconds) },
    Series {
        name: "always on the GPU",
        part: 4,
        dashes: "none",
        seconds: |own| own.forced_seconds.or(own.on_gpu.then_some(own.gpuwhy_seconds)),
    },
    Series {
        name: "NVBLAS at its best",
        part: 1,
        dashes: "2 3",
        seconds: |own| own.nvblas_seconds,
    },
    Series {
        name: "gpuwhy's choice",
        part: 3,
        dashes: "6 4",
        seconds: |own| Some(own.gpuwhy_seconds),
    },
];

fn decade(power: i32) -> String {
    let units = ["ns", "µs", "ms", "s"];
    let unit = (power.div_euclid(3) + 3).clamp(0, 3);
    format!("{} {}", 10f64.powi(power - 3 * (unit - 3)), units[unit as usize])
}

pub(crate) fn picture(curve: &BlasCurve) -> Markup {
    let points = |series: &Series| -> Vec<(u64, f64)> {
        let timed = curve.points.iter().filter_map(|own| Some((own.size, (series.seconds)(own)?)));
        timed.filter(|(size, seconds)| *size > 0 && (1e-9..1e6).contains(seconds)).collect()
    };
    let all: Vec<(u64, f64)> = SERIES.iter().flat_map(points).collect();
    let sizes = || all.iter().map(|(size, _)| *size);
    let Some((least, most)) = sizes().min().zip(sizes().max()).filter(|(a, b)| a < b) else {
        return html! {};
    };
    let powers = || all.iter().map(|(_, seconds)| seconds.log10().floor() as i32);
    let (low, high) = (powers().min().unwrap_or(0), powers().max().unwrap_or(0) + 1);
    let x = |size: u64| {
        let share = (size as f64 / least as f64).ln() / (most as f64 / least as f64).ln();
        format!("{:.1}", LEFT + (RIGHT - LEFT) * share)
    };
    let y = |power: f64| {
        format!("{:.1}", BOTTOM - (BOTTOM - TOP) * (power - f64::from(low)) / f64::from(high - low))
    };
    let crossover = curve.crossover.filter(|size| (least..=most).contains(size));
    let wins = crossover
        .map(|size| format!(" The GPU wins from {size}, at the dashed line."))
        .unwrap_or_default();
    let caption =
        format!("{}, {}: the time of a call by its size.{wins}", curve.routine, curve.shape);
    let drawn = || SERIES.iter().filter(|series| !points(series).is_empty());
    html! {
        figure {
            figcaption { (caption) }
            svg.curve role="img" aria-label=(caption) viewBox="0 0 360 210" {
                @for power in low..=high {
                    @let level = y(power.into());
                    line x1=(LEFT) x2=(RIGHT) y1=(level) y2=(level) {}
                    text x=(LEFT - 6.0) y=(level) dy="4" text-anchor="end" { (decade(power)) }
                }
                @for own in curve.points.iter().rev().step_by(curve.points.len().div_ceil(MAX_LABELS)).filter(|own| own.size > 0) {
                    text x=(x(own.size)) y=(BOTTOM + 15.0) text-anchor="middle" { (own.size) }
                }
                @if let Some(size) = crossover { line.crossover x1=(x(size)) x2=(x(size)) y1=(TOP) y2=(BOTTOM) {} }
                @for series in drawn() {
                    @let corners: Vec<String> = points(series).iter().map(|(size, time)| format!("{},{}", x(*size), y(time.log10()))).collect();
                    polyline points=(corners.join(" ")) style={ "stroke:var(--part-" (series.part) ")" } stroke-dasharray=(series.dashes) {}
                }
            }
            div.legend {
                @for series in drawn() { span { span.key style={ "background:var(--part-" (series.part) ")" } {} (series.name) } }
            }
        }
    }
}
