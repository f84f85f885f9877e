//! Which code runs on which GPU, and which toolkits can make it.

use std::sync::LazyLock;

use gpuwhy_evidence::{Arch, Suffix, Version, table};

pub struct Architecture {
    pub arch: Arch,
    pub generation: &'static str,
    pub first_toolkit: Version,
    pub last_toolkit: Option<Version>,
    pub last_branch: Option<u32>,
}

/// Tegra parts run no machine code but their own.
const TEGRA: [u32; 5] = [32, 53, 62, 72, 87];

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

pub fn machine_code_runs(code: Arch, gpu: Arch) -> bool {
    let exact = code.suffix == Suffix::Specific
        || TEGRA.contains(&code.number)
        || TEGRA.contains(&gpu.number);
    if exact {
        code.number == gpu.number
    } else {
        code.major() == gpu.major() && code.minor() <= gpu.minor()
    }
}

pub fn ptx_compiles(code: Arch, gpu: Arch) -> bool {
    // Thor was sm_101 until CUDA 13 named it sm_110.
    let renamed = Arch { number: if code.number == 101 { 110 } else { code.number }, ..code };
    match code.suffix {
        Suffix::Plain => code.number <= gpu.number,
        Suffix::Specific => renamed.number == gpu.number || code.number == gpu.number,
        Suffix::Family => renamed.major() == gpu.major() && renamed.minor() <= gpu.minor(),
    }
}

impl Architecture {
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
    Some(
        ARCHITECTURES
            .iter()
            .any(|target| target.is_target_of(toolkit) && machine_code_runs(target.arch, gpu)),
    )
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
            ("101a", "110", false, true),
        ] {
            assert_eq!(machine_code_runs(a(code), a(gpu)), machine_code, "{code} on {gpu}");
            assert_eq!(ptx_compiles(a(code), a(gpu)), ptx, "{code} on {gpu}");
        }
    }
}
