//! Which cuBLAS, cuRAND and cuDNN a job started from this shell would load.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use gpuwhy_evidence::{Api, ApiError, Evidence, Library, Quote, TriedLibrary, error_codes};

use gpuwhy_host::libraries::{BY_ENVIRONMENT, toolkit_files};
use gpuwhy_sys::Machine;

const APIS: [Api; 3] = [Api::Cublas, Api::Curand, Api::Cudnn];

/// Of several major versions, the Python environment's, or else the newest.
pub(crate) fn installed(machine: &Machine, evidence: &Evidence) -> Vec<TriedLibrary> {
    let find = |api: Api| {
        let stem = format!("lib{}", api.to_string().to_lowercase());
        let rank = |library: &&Library| {
            let is_own =
                library.hides.is_some() || library.found_by.as_deref() == Some(BY_ENVIRONMENT);
            (is_own, major(&library.name))
        };
        let picked = evidence.libraries.iter().filter(|own| own.stem() == stem && !own.stub);
        let path =
            picked.max_by_key(rank).and_then(|library| library.path.clone()).or_else(|| {
                Some(toolkit_files(machine, &format!("{stem}.so.")).first()?.to_str()?.to_owned())
            })?;
        Some(TriedLibrary { api, path })
    };
    APIS.into_iter().filter_map(find).collect()
}

fn major(file: &str) -> Option<u32> {
    file.rsplit_once(".so.")?.1.split('.').next()?.parse().ok()
}

/// A framework would have loaded the libraries' neighbours. Their folders come last, so that they
/// hide nothing that the user has put on the path.
pub(crate) fn search_path(machine: &Machine, libraries: &[TriedLibrary]) -> Option<OsString> {
    let own = machine.raw_variable("LD_LIBRARY_PATH").filter(|path| !path.is_empty());
    let folders = libraries.iter().filter_map(|library| Path::new(&library.path).parent());
    // A system folder could bring another libcuda ahead of the loader's choice.
    let folders = folders.filter(|folder| !folder.join("libcuda.so.1").exists()).map(PathBuf::from);
    let all = own.iter().flat_map(std::env::split_paths).chain(folders);
    std::env::join_paths(all).ok().filter(|path| !path.is_empty())
}

/// In today's numbering, which cuDNN took up with version 9.
pub(crate) fn error(library: Option<&TriedLibrary>, status: u32, quote: Quote) -> ApiError {
    let api = library.map_or(Api::Cuda, |library| library.api);
    let is_old = api == Api::Cudnn && library.and_then(|own| major(&own.path)) < Some(9);
    let renumbered = error_codes()
        .iter()
        .find(|known| is_old && (known.api, known.old_code) == (api, Some(status)));
    let code = renumbered.map_or(status, |known| known.code);
    ApiError { api, code, at_start: true, outdated: false, quote }
}
