//! Any file with GPU code, listed as a file and as a stream, and its PTX unpacked.
#![no_main]

use std::cell::RefCell;
use std::ops::Range;

use gpuwhy_fatbin::{
    Entry, Forward, Keeper, Kind, Positioned, list, list_keeping, read_ptx, write,
};

#[derive(Default)]
struct Kept(RefCell<Vec<u8>>);

impl Keeper for Kept {
    fn wants(&self, _: &[Entry]) -> bool {
        true
    }

    fn keep(&self, code: &[u8]) -> std::io::Result<Range<u64>> {
        let mut all = self.0.borrow_mut();
        all.extend(code);
        Ok((all.len() - code.len()) as u64..all.len() as u64)
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (file, length, kept) = (gpuwhy_fuzz::file_with(input), input.len() as u64, Kept::default());
    for stream_length in [length, u64::MAX] {
        drop(list(&mut Forward::new(input), stream_length, true));
    }
    let listing = list_keeping(&mut Positioned::new(&file, 0..length), length, true, Some(&kept));
    for container in listing.iter().flat_map(|listing| &listing.containers) {
        assert!(container.span.end <= length, "a container lies outside the file");
        let Some(Range { start, end }) = container.kept else { continue };
        for entry in container.entries.iter().filter(|entry| entry.kind == Kind::Ptx) {
            let ptx = read_ptx(&kept.0.borrow()[start as usize..end as usize], entry);
            assert!(ptx.ok().is_none_or(|ptx| ptx.text.len() as u64 <= entry.bytes));
        }
    }
    if let Some(entry) = write::cubin_entry(input, 100, None, false) {
        let whole = [&write::container_header(entry.len() as u64)[..], &entry].concat();
        let listing = list(&mut Forward::new(&*whole), u64::MAX, true).expect("it can be read");
        assert_eq!(listing.containers[0].entries[0].arch, 100);
    }
});
