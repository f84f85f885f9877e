//! Chooses the ptxas with which `gpuwhy bake` compiles a file's PTX. The output needs a driver of
//! that ptxas's major release, so the newest ptxas is often the wrong one.

use gpuwhy_evidence::{Arch, Assembler, Version};

use crate::finding::ErrorWithFix;
use crate::knowledge::bugs::{self, Gpus};
use crate::knowledge::{architectures, toolkits};
use crate::words;

/// The pip packages with ptxas that a refusal can suggest: the last of CUDA 11, the last of 12
/// without a known bug, the last of 12, and one of 13.
const WHEELS: [(&str, &str); 4] = [
    ("nvidia-cuda-nvcc-cu11", "11.8.89"),
    ("nvidia-cuda-nvcc-cu12", "12.6.85"),
    ("nvidia-cuda-nvcc-cu12", "12.9.86"),
    ("nvidia-cuda-nvcc", "13.5.37"),
];

/// One file to compile for one GPU.
pub struct Task<'a> {
    pub file: &'a str,
    pub gpu: Arch,
    /// The version of the PTX to compile.
    pub ptx: &'a Version,
    /// The newest toolkit that built any part of the file.
    pub toolkit: Option<Version>,
    /// The oldest driver that the result has to run on, if the user named one.
    pub driver: Option<&'a Version>,
}

/// The toolkit that a file's cubins and its newest PTX point to.
pub fn toolkit_of(cubins: Option<Version>, ptx: Option<&Version>) -> Option<Version> {
    let of_ptx = ptx.and_then(|ptx| match toolkits::release_of_ptx(ptx) {
        Some(release) => Some(release.version.clone()),
        // Since CUDA 11, the two major versions are 4 apart.
        None => (ptx.major() >= 7).then(|| Version::new(&[ptx.major() + 4, ptx.field(1)])),
    });
    cubins.max(of_ptx)
}

/// The oldest driver branch that runs this toolkit's output.
fn branch_of(toolkit: &Version) -> Option<u32> {
    Some(toolkits::minimum_driver(toolkit)?.major())
}

impl Task<'_> {
    /// The driver branch that the file needs on this GPU anyway; `None` for an unknown GPU.
    fn needed_branch(&self) -> Option<u32> {
        let of_gpu = toolkits::release(&architectures::find(self.gpu)?.first_toolkit);
        let of_file = self.toolkit.as_ref().and_then(branch_of);
        Some(of_gpu.map(|release| release.branch).max(of_file).unwrap_or(0))
    }

    fn needs_newer_driver(&self, version: &Version) -> bool {
        let is_file_toolkit = self.toolkit.as_ref().is_some_and(|used| version.release() <= *used);
        let is_newer = |needed: u32| branch_of(version).is_none_or(|branch| branch > needed);
        !is_file_toolkit && self.needed_branch().is_some_and(is_newer)
    }

    fn is_allowed(&self, version: &Version) -> bool {
        let is_new_enough = |driver: &Version| match branch_of(version) {
            Some(branch) => branch <= driver.major(),
            None => toolkits::newest_for(driver).is_none(),
        };
        !self.needs_newer_driver(version) || self.driver.is_some_and(is_new_enough)
    }

    /// Why that ptxas cannot do it at all.
    fn why_unable(&self, version: &Version) -> Option<String> {
        if architectures::find(self.gpu).is_some_and(|known| !known.is_target_of(version)) {
            return Some(format!("has no {}", self.gpu));
        }
        let reads = toolkits::release(version).map(|release| &release.ptx);
        reads.filter(|newest| *newest < self.ptx).map(|_| format!("cannot read PTX {}", self.ptx))
    }

    fn has_known_bug(&self, version: &Version) -> bool {
        let mut bugs =
            bugs::ALL.iter().filter(|bug| bug.component == "nvcc" && bug.covers(version));
        bugs.any(|bug| match &bug.gpus {
            Gpus::Only(names) => names.contains(&self.gpu.to_string().as_str()),
            _ => true,
        })
    }

    /// Of the usable versions, prefers in turn: no newer driver needed, no known bug, newest.
    fn best<T>(&self, all: impl Iterator<Item = (T, Version)>) -> Option<(T, Version)> {
        all.filter(|(_, version)| self.why_unable(version).is_none()).min_by_key(|(_, version)| {
            let newer_major = self.needs_newer_driver(version).then(|| version.major());
            (newer_major, self.has_known_bug(version), std::cmp::Reverse(version.clone()))
        })
    }

    pub fn choose(&self, found: &[Assembler]) -> Result<Assembler, ErrorWithFix> {
        match self.best(found.iter().map(|ptxas| (ptxas, ptxas.version.clone()))) {
            Some((assembler, version)) if self.is_allowed(&version) => Ok(assembler.clone()),
            best => Err(self.refusal(found, best.map(|(_, version)| version))),
        }
    }

    fn refusal(&self, found: &[Assembler], too_new: Option<Version>) -> ErrorWithFix {
        let driver_for = |version: &Version| {
            branch_of(version).map_or("VERSION".to_owned(), |branch| branch.to_string())
        };
        let verdict = |Assembler { path, version }: &Assembler| {
            let why = self.why_unable(version).unwrap_or_else(|| {
                let needed = self.needed_branch().unwrap_or(0);
                let raised = driver_for(version);
                format!("would raise the driver that it needs from {needed} to {raised}")
            });
            format!("{version} ({path}) {why}")
        };
        let (file, gpu, ptx) = (self.file, self.gpu, self.ptx);
        let verdicts = words::join(found.iter().map(verdict), "; ");
        let reason = match found {
            [] => format!("baking {file} needs NVIDIA's ptxas, and none was found"),
            _ => format!("no ptxas here suits {file} on {gpu}: {verdicts}"),
        };
        let wheels =
            WHEELS.iter().filter_map(|(name, version)| Some((name, version.parse().ok()?)));
        let allow = |version: &Version| {
            let driver = driver_for(version);
            format!(
                "add --driver {driver}, if every machine that is to run it has that driver or a newer one"
            )
        };
        let install = |name: &str, version: &Version| {
            format!(
                "$ python3 -m pip install --no-deps --target ~/.local/share/gpuwhy/ptxas-{version} {name}=={version}"
            )
        };
        let fix = match (self.best(wheels), too_new) {
            (Some((name, version)), too_new) if self.is_allowed(&version) => {
                let other = words::optional("\nOr ", too_new.as_ref().map(allow), ".");
                let command = install(name, &version);
                format!("Install one that suits, and run this again:\n{command}{other}")
            }
            (_, Some(too_new)) => {
                format!("Name the ptxas of an older toolkit with --ptxas. Or {}.", allow(&too_new))
            }
            (Some((name, version)), None) => {
                format!("Install this one, and {}:\n{}", allow(&version), install(name, &version))
            }
            (None, None) => format!(
                "No wheel from NVIDIA has one for PTX {ptx} and {gpu}. Name a toolkit's ptxas with --ptxas."
            ),
        };
        ErrorWithFix { reason, fix }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(gpu: u32, ptx: &str, driver: Option<&str>, found: &str) -> Result<String, String> {
        let version = |text: &str| text.parse::<Version>().unwrap();
        let (ptx, driver) = (version(ptx), driver.map(version));
        let toolkit = toolkit_of(None, Some(&ptx));
        let task =
            Task { file: "x", gpu: Arch::new(gpu), ptx: &ptx, toolkit, driver: driver.as_ref() };
        let assembler = |text: &str| Assembler { path: "p".to_owned(), version: version(text) };
        let found: Vec<_> = found.split_whitespace().map(assembler).collect();
        task.choose(&found)
            .map(|ptxas| ptxas.version.to_string())
            .map_err(|refusal| refusal.reason + "\n" + &refusal.fix)
    }

    #[test]
    fn the_choice_asks_no_more_of_the_driver_than_the_file_and_the_gpu_do() {
        let all = "11.8.89 12.6.85 12.9.86 13.0.88 13.5.37";
        for (gpu, ptx, driver, found, expected) in [
            (90, "7.7", None, all, "11.8.89"),
            (90, "7.7", Some("580"), all, "11.8.89"),
            (90, "7.7", Some("580.65"), "13.0.88", "13.0.88"),
            (70, "8.4", None, all, "12.6.85"),
            (70, "8.7", None, all, "12.9.86"),
            (120, "7.7", None, all, "12.9.86"),
            (80, "6.4", None, all, "11.8.89"),
            (90, "9.0", None, all, "13.5.37"),
            (90, "9.5", None, all, "13.5.37"),
        ] {
            assert_eq!(
                chosen(gpu, ptx, driver, found).as_deref(),
                Ok(expected),
                "sm_{gpu}, PTX {ptx}"
            );
        }
    }

    #[test]
    fn a_refusal_says_why_and_what_to_install() {
        for (gpu, ptx, driver, found, words) in [
            (90, "7.7", None, "13.0.88", &["from 520 to 580", "cu11==11.8.89", "--driver 580"][..]),
            (90, "7.7", Some("535"), "13.0.88", &["cu11==11.8.89"]),
            (70, "8.4", Some("580"), "13.0.88", &["has no sm_70", "cu12==12.6.85"]),
            (90, "8.8", None, "12.6.85", &["cannot read PTX 8.8", "cu12==12.9.86"]),
            (70, "6.0", None, "", &["none was found", "--driver 450", "cu11==11.8.89"]),
            (70, "9.0", None, "", &["No wheel"]),
        ] {
            let said = chosen(gpu, ptx, driver, found).unwrap_err();
            assert!(words.iter().all(|word| said.contains(word)), "{said}");
        }
    }
}
