//! Debug logging to standard error, by `-v` or `RUST_LOG`.

use std::io::Write;
use std::time::Instant;

use gpuwhy_evidence::redact::printable;
use log::LevelFilter;

pub fn start(is_verbose: bool) {
    let mut logger = env_logger::Builder::from_default_env();
    if is_verbose {
        logger.filter_module("gpuwhy", LevelFilter::Debug);
    }
    let (started, pid) = (Instant::now(), std::process::id());
    logger.format(move |out, record| {
        let (seconds, message) = (started.elapsed().as_secs_f64(), record.args().to_string());
        writeln!(out, "[{pid} {seconds:.3}s {}] {}", record.target(), printable(&message))
    });
    logger.init();
}
