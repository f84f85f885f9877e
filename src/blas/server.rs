//! The hidden command with which the library starts its GPU process.

use std::io;
use std::process::Command;

use gpuwhy_engine::Host;
use gpuwhy_gather::host::{self, Machine};
use gpuwhy_offload::protocol::SERVER_COMMAND;

pub fn serve(version: u32, is_detached: bool) -> io::Result<()> {
    host::close_inherited_descriptors();
    if !is_detached {
        let mut again = Command::new(std::env::current_exe()?);
        return again.args([SERVER_COMMAND, &version.to_string(), "--detached"]).spawn().map(drop);
    }
    drop(std::fs::write("/proc/self/comm", "gpuwhy-blas"));
    let host = Host {
        cublas_files: gpuwhy_gather::blas::cublas_files,
        free_memory_bytes: || host::limits(&Machine::current(), None).memory_bytes,
    };
    gpuwhy_engine::serve(version, &host)
}
