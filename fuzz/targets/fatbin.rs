//! Any file with GPU code, listed as a file and as a stream, and its PTX unpacked.
#![no_main]

use std::cell::RefCell;
use std::ops::Range;

use gpuwhy_fatbin::{Entry, FileInput, Kind, PtxSink, StreamInput, list, read_ptx, write};

#[derive(Default)]
struct MemorySink(RefCell<Vec<u8>>);

impl PtxSink for MemorySink {
    fn wants(&self, _: &[Entry]) -> bool {
        true
    }

    fn store(&self, code: &[u8]) -> std::io::Result<Range<u64>> {
        let mut all = self.0.borrow_mut();
        all.extend(code);
        Ok((all.len() - code.len()) as u64..all.len() as u64)
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (file, length, sink) =
        (gpuwhy_fuzz::file_with(input), input.len() as u64, MemorySink::default());
    for stream_length in [length, u64::MAX] {
        drop(list(&mut StreamInput::new(input), stream_length, true, None));
    }
    let listing = list(&mut FileInput::new(&file, 0..length), length, true, Some(&sink));
    for container in listing.iter().flat_map(|listing| &listing.containers) {
        assert!(container.span.end <= length, "a container lies outside the file");
        let Some(Range { start, end }) = container.stored_ptx else { continue };
        for entry in container.entries.iter().filter(|entry| entry.kind == Kind::Ptx) {
            let ptx = read_ptx(&sink.0.borrow()[start as usize..end as usize], entry);
            assert!(ptx.ok().is_none_or(|ptx| ptx.text.len() as u64 <= entry.bytes));
        }
    }
    if let Some(entry) = write::cubin_entry(input, 100, None, false) {
        let whole = write::container(&entry);
        let listing =
            list(&mut StreamInput::new(&*whole), u64::MAX, true, None).expect("it can be read");
        assert_eq!(listing.containers[0].entries[0].arch, 100);
    }
});
