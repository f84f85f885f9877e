//! Which CUPTI to use. A process can have only one at work, so the job's own comes first.

use std::ffi::c_void;

use crate::maps::Mapping;

pub const PROFILER: &str = "the job uses a profiler of its own";
const SONAMES: [&str; 11] = [
    "libcupti.so.13",
    "libcupti.so.12",
    "libcupti.so.11.8",
    "libcupti.so.11.7",
    "libcupti.so.11.6",
    "libcupti.so.11.5",
    "libcupti.so.11.4",
    "libcupti.so.11.3",
    "libcupti.so.11.2",
    "libcupti.so.11.1",
    "libcupti.so.11.0",
];
/// From the folder of a CUDA library: in a toolkit or in wheels since 13, in older wheels, and in
/// older toolkits by either of their paths.
const NEARBY: [&str; 4] =
    [".", "../../cuda_cupti/lib", "../extras/CUPTI/lib64", "../../../extras/CUPTI/lib64"];

/// The files to try, best first.
pub fn candidates(mappings: &[Mapping], fallbacks: &[String]) -> Result<Vec<String>, String> {
    if let Some(loaded) = mappings.iter().find(|mapping| mapping.is_library("libcupti")) {
        return match is_called_from(mappings, &loaded.path) {
            true => Err(PROFILER.to_owned()),
            false => Ok(vec![loaded.path.clone()]),
        };
    }
    if mappings.iter().any(|mapping| mapping.is_library("libtorch_cuda")) {
        return Err("this PyTorch may have CUPTI built in, and a second would break its profiler"
            .to_owned());
    }
    let mut folders: Vec<&str> = ["libcudart.so", "libcublas.so", "libnvrtc.so"]
        .iter()
        .filter_map(|name| mappings.iter().find(|mapping| mapping.is_library(name)))
        .filter_map(|mapping| Some(mapping.path.rsplit_once('/')?.0))
        .collect();
    folders.dedup();
    let nearby = folders.iter().flat_map(|folder| NEARBY.map(|way| format!("{folder}/{way}")));
    let own = nearby.flat_map(|folder| SONAMES.map(|name| format!("{folder}/{name}")));
    Ok(own.chain(fallbacks.iter().cloned()).collect())
}

/// Whether cuInit was called by CUPTI itself, on behalf of a profiler that is just starting.
fn is_called_from(mappings: &[Mapping], library: &str) -> bool {
    let mut frames = [std::ptr::null_mut::<c_void>(); 64];
    // SAFETY: it writes at most the number of frames that it is given.
    let count = unsafe { libc::backtrace(frames.as_mut_ptr(), frames.len() as i32) };
    let own = mappings.iter().filter(|mapping| mapping.path == library);
    own.into_iter().any(|mapping| {
        frames.iter().take(count as usize).any(|frame| mapping.addresses.contains(&frame.addr()))
    })
}
