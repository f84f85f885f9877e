//! A recording of `run`, after gzip: replayed, diagnosed and shown.
#![no_main]

use gpuwhy_report::Report;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Ok((evidence, node)) = gpuwhy_profile::recording::replay(input) {
        gpuwhy_fuzz::render(&Report { node, ..Report::new("explain", vec![evidence]) }, input);
    }
});
