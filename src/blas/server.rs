//! The hidden command with which the library starts its GPU process.

use std::io;
use std::process::Command;

use gpuwhy_blas_core::protocol::SERVER_COMMAND;
use gpuwhy_blas_server::Host;
use gpuwhy_host as host;
use gpuwhy_sys::Machine;

pub fn serve(version: u32, is_detached: bool) -> io::Result<()> {
    gpuwhy_sys::process::close_inherited_descriptors();
    // Start a second copy and exit, so that the GPU process is not a child of the user's program.
    if !is_detached {
        let mut again = Command::new(std::env::current_exe()?);
        return again.args([SERVER_COMMAND, &version.to_string(), "--detached"]).spawn().map(drop);
    }
    drop(std::fs::write("/proc/self/comm", "gpuwhy-blas"));
    let host = Host {
        cublas_files: gpuwhy_blas_tools::cublas_files,
        free_memory_bytes: || host::limits(&Machine::current(), None).memory_bytes,
    };
    gpuwhy_blas_server::serve(version, &host)
}
