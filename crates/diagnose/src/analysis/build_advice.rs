//! How to get a program that has machine code for a GPU.

use gpuwhy_evidence::Arch;

use crate::knowledge::architectures::{self, Architecture};
use crate::words;

/// `Hopper (sm_90) needs CUDA 11.8 or newer.`
pub(crate) fn toolkits_for(known: &Architecture) -> String {
    let Architecture { generation, arch, first_toolkit, last_toolkit, .. } = known;
    let range = last_toolkit.as_ref().map_or("or newer".to_owned(), |last| format!("to {last}"));
    format!("{generation} ({arch}) needs CUDA {first_toolkit} {range}.")
}

/// The toolkits that can build for these GPUs, and the settings.
pub(crate) fn rebuild(archs: &[Arch]) -> String {
    let known = archs.iter().filter_map(|arch| architectures::find(*arch));
    known.map(|known| toolkits_for(known) + " ").chain([settings(archs)]).collect()
}

/// The same targets for nvcc, CMake and PyTorch.
pub(crate) fn settings(archs: &[Arch]) -> String {
    let gencode = |arch: &Arch| format!("-gencode arch=compute_{0},code=sm_{0}", arch.number);
    format!(
        "Install a build that has the machine code, or add it with your build tool's setting:\n\
         $ nvcc {} ...\n$ cmake -DCMAKE_CUDA_ARCHITECTURES={} ...\n$ export TORCH_CUDA_ARCH_LIST={}",
        words::join(archs.iter().map(gencode), " "),
        words::shell(&words::join(archs.iter().map(|arch| arch.number), ";")),
        words::shell(&words::join(archs.iter().map(|arch| arch.dotted()), ";")),
    )
}
