//! The GPUs and the driver that a command works for: those named, or those present.

use gpuwhy_diagnose::analysis::{code, environment};
use gpuwhy_diagnose::knowledge::{architectures, gpus};
use gpuwhy_evidence::{Arch, Evidence, Fact, Gpu, Quote, Version};
use gpuwhy_host as host;
use gpuwhy_jit::Targets;
use gpuwhy_sys::Machine;

const UNKNOWN_ARCH: &str = "that is not a known architecture; give one such as sm_90, or a name such as H100, and not a CUDA version";
const UNKNOWN_NAME: &str = "that name does not tell the architecture; give the full name, such as \"RTX 6000 Ada\", or the capability, such as 8.9";
const NOT_A_DRIVER: &str =
    "give the driver's version as nvidia-smi shows it, such as 550.54.15, not a CUDA version";

pub fn parse_gpu(text: &str) -> Result<Gpu, &'static str> {
    let (text, quote) = (text.trim(), Quote::new("--gpu", text));
    let (name, arch) = match text.parse::<Arch>() {
        // An unknown architecture needs its `sm_` prefix: 750 is a GTX, and 12.4 a CUDA version.
        Ok(arch)
            if architectures::find(arch).is_some() || text.contains('_') && arch.number < 200 =>
        {
            (None, Arch::new(arch.number))
        }
        Ok(_) => return Err(UNKNOWN_ARCH),
        Err(_) => (Some(text), gpus::by_name(text).and_then(|gpu| gpu.arch).ok_or(UNKNOWN_NAME)?),
    };
    Ok(Gpu { name: name.map(Into::into), compute_capability: Some(arch), quote, ..Gpu::default() })
}

pub fn parse_driver(text: &str) -> Result<Version, &'static str> {
    let version = text.trim().parse::<Version>().ok();
    version.filter(|version| (300..1000).contains(&version.major())).ok_or(NOT_A_DRIVER)
}

/// GPUs named with `--gpu` may be another machine's, so they do not get this machine's driver.
pub fn evidence(gpus: &[Gpu], driver: Option<&Version>) -> Evidence {
    let mut target = match gpus {
        [] => host::gpus(&Machine::current()),
        gpus => Evidence { gpus: gpus.to_vec(), ..Evidence::default() },
    };
    if let Some(version) = driver {
        let quote = Quote::new(environment::DRIVER_FLAG, version.to_string());
        target.driver.version = Some(Fact::new(version.clone(), quote));
    }
    target
}

/// Pairs the GPUs with the compatibility rules for the driver in `evidence`.
pub fn compile_targets(gpus: Vec<Arch>, evidence: &Evidence) -> Targets {
    Targets {
        gpus,
        machine_code_runs: environment::machine_code_rule(evidence),
        ptx_compiles: architectures::ptx_compiles,
        leaves_ptx_unused: code::leaves_ptx_unused,
    }
}
