//! A cache of one entry and an index: it is read, exported, and then added to.
#![no_main]

use std::fs::File;

use gpuwhy_fuzz::{file_with, origin};
use gpuwhy_jit::cache::bundle::{Bundle, export};
use gpuwhy_jit::cache::{Store, entries, is_indexed};

const BUNDLE: &[u8] = include_bytes!("../../tests/fixtures/cache-bundle-1.tar.gz");
/// The bundle's entry fits, but not beside much else.
const LIMIT_BYTES: u64 = 6000;

// The first byte is the index's length, and the entry follows the index.
libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let parts = input.split_first().and_then(|(at, rest)| rest.split_at_checked((*at).into()));
    let Some((index, entry)) = parts else { return };
    let folder = tempfile::tempdir().unwrap();
    let (cache, packed) = (folder.path().join("cache"), folder.path().join("bundle"));
    std::fs::create_dir_all(cache.join("0/0")).unwrap();
    std::fs::write(cache.join("0/0/00000000000001"), entry).unwrap();
    std::fs::write(cache.join("index"), index).unwrap();

    let entry = entries(&cache).next().unwrap();
    let is_complete = entry.stamp().is_some_and(|stamp| stamp.is_complete);
    assert!(!is_complete || entry.ptx_bytes() < Some(entry.size_bytes));
    let exported = export(&cache, &packed, (origin(), None), None, &mut Default::default());
    assert_eq!(exported.is_ok(), is_complete);
    assert!(!is_complete || Bundle::open(File::open(packed).unwrap()).is_ok());

    let may_evict = input.len().is_multiple_of(2);
    let mut store = Store::new(&cache, LIMIT_BYTES, may_evict);
    match Bundle::open(file_with(BUNDLE)).unwrap().unpack_into(&mut store) {
        Ok(()) => assert!(store.added == 1 && is_indexed(&cache) == Some(true)),
        Err(_) => assert!(!may_evict && std::fs::read(cache.join("index")).unwrap() == index),
    }
    assert!(entry.path.exists() || store.evicted > 0, "an entry was lost");
});
