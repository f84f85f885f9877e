//! The GPUs and the driver that a command works for: those named, or those present.

use gpuwhy_diagnose::analysis::{code, environment};
use gpuwhy_diagnose::knowledge::{architectures, gpus};
use gpuwhy_evidence::{Arch, Evidence, Fact, Gpu, Quote, Version};
use gpuwhy_host as host;
use gpuwhy_jit::Targets;
use gpuwhy_sys::Machine;

pub fn parse_gpu(text: &str) -> Result<Gpu, String> {
    let (text, quote) = (text.trim(), Quote::new("--gpu", text));
    if let Ok(arch) = text.parse::<Arch>() {
        // Only a prefix vouches for an unknown one: 750 is a GTX, and 12.4 a release of CUDA.
        let is_spelt_out = text.contains('_') && arch.number < 200;
        return match is_spelt_out || architectures::find(arch).is_some() {
            true => Ok(Gpu {
                compute_capability: Some(Arch::new(arch.number)),
                quote,
                ..Gpu::default()
            }),
            false => {
                Err("that is no known architecture; give one such as sm_90, or a name such as H100, and not a CUDA version"
                    .to_owned())
            }
        };
    }
    match gpus::by_name(text).and_then(|model| model.arch) {
        Some(arch) => Ok(Gpu { name: Some(text.to_owned()), compute_capability: Some(arch), quote, ..Gpu::default() }),
        None => Err("that name does not tell the architecture; give the full name, such as \"RTX 6000 Ada\", or the capability, such as 8.9".to_owned()),
    }
}

pub fn parse_driver(text: &str) -> Result<Version, String> {
    let version = text
        .trim()
        .parse::<Version>()
        .ok()
        .filter(|version| (300..1000).contains(&version.major()));
    version.ok_or_else(|| "give the driver's version as nvidia-smi shows it, such as 550.54.15, not a CUDA version".to_owned())
}

/// Another machine's GPU is not paired with this one's driver.
pub fn evidence(gpus: &[Gpu], driver: Option<&Version>) -> Evidence {
    let mut target = match gpus {
        [] => host::gpus(&Machine::current()),
        gpus => Evidence { gpus: gpus.to_vec(), ..Evidence::default() },
    };
    if let Some(version) = driver {
        target.driver.version = Some(Fact::new(
            version.clone(),
            Quote::new(environment::DRIVER_FLAG, version.to_string()),
        ));
    }
    target
}

pub fn with_rules(gpus: Vec<Arch>, with_driver: &Evidence) -> Targets {
    Targets {
        gpus,
        machine_code_runs: environment::machine_code_rule(with_driver),
        ptx_compiles: architectures::ptx_compiles,
        leaves_ptx_unused: code::leaves_ptx_unused,
    }
}
