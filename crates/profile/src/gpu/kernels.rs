//! Time by kernel.

use std::collections::HashMap;

use cpp_demangle::{DemangleOptions, Symbol};
use gpuwhy_evidence::Kernel;

const MAX_NAMES: usize = 4096;
const OTHERS: &str = "(other kernels)";
const REPORTED: usize = 30;
const MAX_NAME_CHARS: usize = 300;

#[derive(Clone, Copy, Default)]
struct Total {
    launches: u64,
    seconds: f64,
    /// With the untraced time that its windows stand for.
    weighted_seconds: f64,
}

#[derive(Default)]
pub(crate) struct Kernels(HashMap<String, Total>);

impl Kernels {
    fn total(&mut self, name: &str) -> &mut Total {
        let fits = self.0.len() < MAX_NAMES || self.0.contains_key(name);
        self.0.entry(if fits { name } else { OTHERS }.to_owned()).or_default()
    }

    pub(crate) fn add(&mut self, name: &str, launches: u64, seconds: f64) {
        let total = self.total(name);
        total.launches += launches;
        total.seconds += seconds;
    }

    /// Adds a window that stands for `weight` times its own length.
    pub(crate) fn absorb(&mut self, window: Self, weight: f64) {
        for (name, part) in window.0 {
            self.add(&name, part.launches, part.seconds);
            self.total(&name).weighted_seconds += part.seconds * weight;
        }
    }

    /// The dearest, each with its share of `busy_seconds`.
    pub(crate) fn top(&self, busy_seconds: f64) -> Vec<Kernel> {
        let all: f64 = self.0.values().map(|total| total.weighted_seconds).sum();
        let mut kernels: Vec<_> =
            self.0.iter().filter(|(_, own)| own.weighted_seconds > 0.0).collect();
        kernels.sort_by(|a, b| {
            b.1.weighted_seconds.total_cmp(&a.1.weighted_seconds).then(a.0.cmp(b.0))
        });
        let kernel = |(name, total): (&String, &Total)| Kernel {
            name: readable_kernel_name(name),
            seconds: busy_seconds * total.weighted_seconds / all,
            mean_microseconds: 1e6 * total.seconds / total.launches as f64,
            traced_launches: total.launches,
        };
        kernels.into_iter().take(REPORTED).map(kernel).collect()
    }
}

pub fn readable_kernel_name(name: &str) -> String {
    let options = DemangleOptions::new().no_params().no_return_type();
    let symbol = name.starts_with("_Z").then(|| Symbol::new(name).ok()).flatten();
    let demangled = symbol.and_then(|symbol| symbol.demangle_with_options(&options).ok());
    demangled.as_deref().unwrap_or(name).chars().take(MAX_NAME_CHARS).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_window_stands_for_the_time_around_it() {
        let mut all = Kernels::default();
        for (name, seconds, weight) in [("warm_up", 1.0, 1.0), ("_Z4stepIfEvPT_", 0.1, 30.0)] {
            let mut window = Kernels::default();
            window.add(name, 10, seconds);
            all.absorb(window, weight);
        }
        let top = all.top(8.0);
        assert_eq!(
            (top[0].name.as_str(), top[0].seconds, top[1].seconds),
            ("step<float>", 6.0, 2.0)
        );
    }
}
