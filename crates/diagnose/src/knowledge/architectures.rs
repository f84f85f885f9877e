//! Which code runs on which GPU, and which toolkits can make it.

use std::sync::LazyLock;

use gpuwhy_evidence::{Arch, Suffix, Version, table};

pub struct Architecture {
    pub arch: Arch,
    pub generation: &'static str,
    pub first_toolkit: Version,
    pub last_toolkit: Option<Version>,
    /// The last driver branch that supports it.
    pub last_branch: Option<u32>,
}

/// Tegra parts run no machine code but their own, except for Orin with a new driver.
const TEGRA: [u32; 5] = [32, 53, 62, 72, 87];
pub(crate) const ORIN: u32 = 87;

static ARCHITECTURES: LazyLock<Vec<Architecture>> = LazyLock::new(|| {
    table::rows(include_str!("../../data/architectures.tsv"))
        .map(|[arch, generation, first_toolkit, last_toolkit, last_branch]| Architecture {
            arch: table::required(arch),
            generation,
            first_toolkit: table::required(first_toolkit),
            last_toolkit: table::optional(last_toolkit),
            last_branch: table::optional(last_branch),
        })
        .collect()
});

pub fn find(arch: Arch) -> Option<&'static Architecture> {
    ARCHITECTURES.iter().find(|known| known.arch.number == arch.number)
}

/// Thor was sm_101 until CUDA 13 named it sm_110. It is not of sm_100's family.
fn renamed(arch: Arch) -> Arch {
    Arch { number: if arch.number == 101 { 110 } else { arch.number }, ..arch }
}

fn fits_family(code: Arch, gpu: Arch) -> bool {
    let (code, gpu) = (renamed(code), renamed(gpu));
    match code.suffix {
        Suffix::Specific => code.number == gpu.number,
        _ => code.major() == gpu.major() && code.minor() <= gpu.minor(),
    }
}

/// Returns `runs(code, gpu)`: whether machine code built for `code` runs on `gpu`, under a driver
/// that supports this CUDA release. From 13.2, Orin also runs sm_80 and sm_86 code:
/// https://github.com/pytorch/pytorch/pull/186285
pub fn machine_code_rule(driver_cuda: Option<&Version>) -> fn(Arch, Arch) -> bool {
    match driver_cuda >= Some(&Version::new(&[13, 2])) {
        true => {
            |code, gpu| machine_code_runs(code, gpu) || gpu.number == ORIN && fits_family(code, gpu)
        }
        false => machine_code_runs,
    }
}

fn machine_code_runs(code: Arch, gpu: Arch) -> bool {
    match TEGRA.contains(&code.number) || TEGRA.contains(&gpu.number) {
        true => code.number == gpu.number,
        false => fits_family(code, gpu),
    }
}

pub fn ptx_compiles(code: Arch, gpu: Arch) -> bool {
    match code.suffix {
        Suffix::Plain => code.number <= gpu.number,
        Suffix::Specific | Suffix::Family => fits_family(code, gpu),
    }
}

impl Architecture {
    /// Whether this toolkit can compile for the architecture.
    pub(crate) fn is_target_of(&self, toolkit: &Version) -> bool {
        let release = toolkit.release();
        // A bare "12" may be any release of that series.
        let has_begun = self.first_toolkit <= release
            || toolkit.precision() == 1 && self.first_toolkit.major() == toolkit.major();
        has_begun && self.last_toolkit.as_ref().is_none_or(|last| release <= *last)
    }
}

/// Whether a toolkit can make any machine code that the GPU runs; `None` for an unknown GPU.
pub(crate) fn can_serve(toolkit: &Version, gpu: Arch) -> Option<bool> {
    find(gpu)?;
    let mut targets = ARCHITECTURES.iter().filter(|target| target.is_target_of(toolkit));
    Some(targets.any(|target| machine_code_runs(target.arch, gpu)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_runs_where() {
        let a = |text: &str| text.parse::<Arch>().unwrap();
        for (code, gpu, machine_code, ptx) in [
            ("86", "89", true, true),
            ("86", "80", false, false),
            ("86", "90", false, true),
            ("80", "87", false, true),
            ("90a", "90", true, true),
            ("90a", "100", false, false),
            ("100f", "103", true, true),
            ("100f", "120", false, false),
            ("101a", "110", true, true),
            ("101f", "110", true, true),
            ("100f", "101", false, false),
            ("101f", "103", false, false),
            ("100", "101", false, true),
        ] {
            assert_eq!(machine_code_runs(a(code), a(gpu)), machine_code, "{code} on {gpu}");
            assert_eq!(ptx_compiles(a(code), a(gpu)), ptx, "{code} on {gpu}");
        }
    }
}
