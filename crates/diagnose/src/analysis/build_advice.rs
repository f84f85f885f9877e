//! How to get a program that has machine code for a GPU.

use gpuwhy_evidence::Arch;

use crate::knowledge::architectures::{self, Architecture};

/// `Hopper (sm_90) needs CUDA 11.8 or newer.`
pub(crate) fn toolkits_for(known: &Architecture) -> String {
    let range = known
        .last_toolkit
        .as_ref()
        .map_or_else(|| "or newer".to_owned(), |last| format!("to {last}"));
    format!("{} ({}) needs CUDA {} {range}.", known.generation, known.arch, known.first_toolkit)
}

pub(crate) fn rebuild(archs: &[Arch]) -> String {
    let toolkits: String = archs
        .iter()
        .filter_map(|arch| Some(toolkits_for(architectures::find(*arch)?) + " "))
        .collect();
    toolkits + &settings(archs)
}

/// The same targets for nvcc, CMake and PyTorch.
pub(crate) fn settings(archs: &[Arch]) -> String {
    let joined = |separator: &str, form: fn(&Arch) -> String| {
        archs.iter().map(form).collect::<Vec<_>>().join(separator)
    };
    format!(
        "Install a build that has the machine code, or add it with your build tool's setting:\n\
         $ nvcc {} ...\n$ cmake -DCMAKE_CUDA_ARCHITECTURES={} ...\n$ export TORCH_CUDA_ARCH_LIST={}",
        joined(" ", |arch| format!("-gencode arch=compute_{0},code=sm_{0}", arch.number)),
        crate::words::shell(&joined(";", |arch| arch.number.to_string())),
        crate::words::shell(&joined(";", |arch| arch.dotted())),
    )
}
