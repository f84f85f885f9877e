//! Which CUPTI to use. A process can have only one at work, so the job's own comes first.

use std::collections::BTreeSet;
use std::ffi::c_void;

use crate::cupti::Library;
use crate::maps::{self, Mapping};

pub(crate) const PROFILER: &str = "the job uses a profiler of its own";
/// What follows `libcupti.so.` in the library's name, newest first.
const RELEASES: [&str; 11] =
    ["13", "12", "11.8", "11.7", "11.6", "11.5", "11.4", "11.3", "11.2", "11.1", "11.0"];
/// From the folder of a CUDA library: in a toolkit or in wheels since 13, in older wheels, and in
/// older toolkits by either of their paths.
const NEARBY: [&str; 4] =
    [".", "../../cuda_cupti/lib", "../extras/CUPTI/lib64", "../../../extras/CUPTI/lib64"];

/// From a folder of Python packages: the wheels since CUDA 13, older ones, and conda's own.
const IN_SITE: [&str; 3] = ["nvidia/cu13/lib", "nvidia/cuda_cupti/lib", "../.."];

/// The files to try, best first.
pub(crate) fn candidates(
    mappings: &[Mapping],
    fallbacks: &[String],
) -> Result<Vec<String>, String> {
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
    let beside_cuda = ["libcudart.so", "libcublas.so", "libnvrtc.so"]
        .iter()
        .filter_map(|name| mappings.iter().find(|mapping| mapping.is_library(name)))
        .filter_map(|mapping| Some(mapping.path.rsplit_once('/')?.0))
        .flat_map(|folder| NEARBY.map(|way| format!("{folder}/{way}")));
    // A framework that is imported later gets whichever file of that name is loaded, and may fail
    // with an older one. So the wheels that it would use come before a toolkit.
    let (wheels, toolkit): (Vec<_>, Vec<_>) =
        beside_cuda.partition(|folder| folder.contains("-packages/"));
    let sites = site_folders(mappings);
    let in_sites = sites.iter().flat_map(|site| IN_SITE.map(|way| format!("{site}/{way}")));
    let folders = wheels.into_iter().chain(in_sites).chain(toolkit);
    let files =
        folders.flat_map(|folder| RELEASES.map(|end| format!("{folder}/libcupti.so.{end}")));
    Ok(files.chain(fallbacks.iter().cloned()).collect())
}

/// CUPTI 11 does not report such a runtime's launches. Windows would close in the middle of them,
/// and a later profiler would get one correlation id for each thread.
pub(crate) fn mixes_cupti_11_with_a_newer_runtime() -> bool {
    let is_loaded = |release| Library::is_loaded(&format!("libcupti.so.{release}"));
    RELEASES.iter().any(|release| release.starts_with("11.") && is_loaded(release))
        && ["libcudart.so.12", "libcudart.so.13"].into_iter().any(Library::is_loaded)
}

/// Where a Python job has its packages, by those that it has loaded and by its interpreter.
fn site_folders(mappings: &[Mapping]) -> BTreeSet<String> {
    let paths = || mappings.iter().map(|mapping| mapping.path.as_str());
    let loaded =
        paths().filter_map(|path| Some(format!("{}-packages", path.split_once("-packages/")?.0)));
    let minor = paths().find_map(|path| path.split_once("/lib/python3.")?.1.split('/').next());
    let command = maps::read("/proc/self/cmdline".as_ref()).unwrap_or_default();
    let command = String::from_utf8_lossy(&command);
    let interpreter =
        command.split('\0').next().and_then(|path| Some(path.rsplit_once("bin/")?.0.to_owned()));
    let prefixes =
        interpreter.into_iter().chain(std::env::var("VIRTUAL_ENV").map(|prefix| prefix + "/"));
    let implied =
        prefixes.filter_map(|prefix| Some(format!("{prefix}lib/python3.{}/site-packages", minor?)));
    loaded.chain(implied).collect()
}

/// Whether cuInit was called by CUPTI itself, on behalf of a profiler that is just starting.
fn is_called_from(mappings: &[Mapping], library: &str) -> bool {
    let mut frames = [std::ptr::null_mut::<c_void>(); 64];
    // SAFETY: it writes at most the number of frames that it is given.
    let count = unsafe { libc::backtrace(frames.as_mut_ptr(), frames.len() as i32) };
    let mut of_library = mappings.iter().filter(|mapping| mapping.path == library);
    of_library.any(|mapping| {
        frames.iter().take(count as usize).any(|frame| mapping.addresses.contains(&frame.addr()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn position(paths: &[&str], wanted: &str) -> usize {
        let mapping = |path: &&str| Mapping {
            addresses: 0..0,
            protection: 0,
            offset: 0,
            path: path.to_string(),
        };
        let all =
            candidates(&paths.iter().map(mapping).collect::<Vec<_>>(), &["/system".to_owned()]);
        all.unwrap().iter().position(|file| file == wanted).unwrap()
    }

    #[test]
    fn the_jobs_wheels_come_before_a_toolkit_and_the_system() {
        let loaded =
            ["/cuda/lib64/libcudart.so.12", "/v/lib/python3.12/site-packages/cupy/core.so"];
        let wheel = "/v/lib/python3.12/site-packages/nvidia/cuda_cupti/lib/libcupti.so.12";
        let order = [wheel, "/cuda/lib64/../extras/CUPTI/lib64/libcupti.so.12", "/system"];
        assert!(order.map(|file| position(&loaded, file)).is_sorted());
        assert_eq!(position(&[loaded[0], "/own/libcupti.so.12"], "/own/libcupti.so.12"), 0);
    }
}
