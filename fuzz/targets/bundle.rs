//! Importing a bundle. An input is a bundle, or, if it starts with `0`, members to pack into one.
#![no_main]

use gpuwhy_fuzz::{file_with, files_below, origin};
use gpuwhy_jit::cache::bundle::Bundle;
use gpuwhy_jit::cache::{Store, entries};
use gpuwhy_sys::copy_hashed;

const SEPARATOR: u8 = 0xfe;
/// In the first member, each of these becomes the checksum of the next of the others.
const CHECKSUM: &str = "CHECKSUM";

/// A member is its type in tar's terms, its name, a line break and its contents.
fn pack(members: &[u8]) -> Option<Vec<u8>> {
    let members = members.split(|byte| *byte == SEPARATOR).map(|member| {
        let mut parts = member.splitn(2, |byte| *byte == b'\n');
        Some((parts.next()?.split_first()?, parts.next()?.to_vec()))
    });
    let mut members: Vec<_> = members.collect::<Option<_>>()?;
    let mut manifest = String::from_utf8_lossy(&members[0].1).into_owned();
    for (_, contents) in &members[1..] {
        let (_, checksum) = copy_hashed(&mut &contents[..], &mut std::io::sink()).ok()?;
        manifest = manifest.replacen(CHECKSUM, &checksum, 1);
    }
    members[0].1 = manifest.into();
    let mut archive = tar::Builder::new(Vec::new());
    for ((kind, name), contents) in members {
        let mut header = tar::Header::new_ustar();
        header.as_old_mut().name.get_mut(..name.len())?.copy_from_slice(name);
        header.as_old_mut().linkflag = [*kind];
        header.set_size(contents.len() as u64);
        header.set_cksum();
        archive.append(&header, &*contents).ok()?;
    }
    archive.into_inner().ok()
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let packed = input.starts_with(b"0").then(|| pack(input)).flatten();
    let Ok(mut bundle) = Bundle::open(file_with(packed.as_deref().unwrap_or(input))) else {
        return;
    };
    if bundle.retain_usable(&origin(), None).is_err() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    // Deep enough that a file that escaped the cache would still be found.
    let cache = folder.path().join("a/b/c/d/cache");
    let mut store = Store::new(&cache, 1 << 30, false);
    assert!(bundle.new_bytes(&mut store) > 0);
    bundle.unpack_into(&mut store).expect("a valid bundle unpacks");
    let imported: Vec<_> = entries(&cache).collect();
    assert!(imported.iter().all(|entry| entry.stamp().is_some_and(|stamp| stamp.is_complete)));
    assert_eq!(imported.len() as u64, store.added);
    assert_eq!(
        files_below(folder.path()).len(),
        imported.len() + 1,
        "there is more than the entries and the index"
    );
    assert_eq!(bundle.new_bytes(&mut store), 0);
});
