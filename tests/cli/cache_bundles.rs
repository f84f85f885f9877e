//! `cache export` and `cache import`.

use proptest::prelude::*;
use serde_json::json;

use crate::cache::machine_with_libraries;
use crate::support::*;
use crate::toolkit::*;

/// Written on an H100 with driver 580.178.04, from tests/kernels/main.cu. It is never regenerated.
const FORMAT_1: &[u8] = include_bytes!("../fixtures/cache-bundle-1.tar.gz");

fn bundle_of(files: &str) -> Vec<u8> {
    let folder = machine_with_libraries();
    folder.shell(&format!("gpuwhy cache warm {files}; gpuwhy cache export bundle"));
    folder.read("bundle")
}

fn with_bundle(bundle: &[u8]) -> Folder {
    let folder = machine_with_libraries();
    folder.0.write("work/bundle", bundle);
    folder
}

#[test]
fn export_lists_what_it_packs_and_omits_stale_entries_and_those_of_other_programs() {
    let folder = machine_with_libraries();
    folder.cache("warm a.so b.so");
    let folder = folder.and("FAKE_COMPILER", "Feb  2 202610:00:00");
    assert!(folder.cache("export bundle").stderr.contains("another driver"));
    folder.cache("warm a.so b.so");
    let all = folder.cache("export bundle").json()["evidence"]["cache"].clone();
    assert!(all["packed"].as_array().unwrap().len() == 2 && all["entries_left_out"] == 2);
    let one =
        folder.cache("export bundle --for b.so").json()["evidence"]["cache"]["packed"].clone();
    assert_eq!(json!([one[0]["file"], one[0]["kernel"], one[1]]), json!(["b.so", "larger", null]));
    assert_eq!(
        folder.output("tar tf bundle"),
        format!("manifest.json\ncache/{}\n", one[0]["name"].as_str().unwrap())
    );
    folder.shell("tar czf app.tar.gz a.so");
    for file in ["a.so", "app.tar.gz"] {
        assert!(folder.cache(&format!("export {file}")).stderr.contains("is not a bundle"));
    }
}

#[test]
fn import_merges_and_can_be_repeated() {
    let folder = with_bundle(&bundle_of("a.so"));
    folder.cache("warm b.so");
    for expected in [[1, 0], [0, 1]] {
        let work = folder.cache("import bundle").json()["evidence"]["cache"].clone();
        assert_eq!(json!([work["entries_added"], work["entries_present"]]), json!(expected));
        folder.assert_indexed();
    }
    assert!(folder.run("cache warm a.so b.so").stdout.contains("already has all"));
}

#[test]
fn import_evicts_only_when_asked() {
    let folder = with_bundle(&bundle_of("b.so"));
    folder.cache("warm a.so");
    let (before, folder) = (folder.tree("cache"), folder.and("CUDA_CACHE_MAXSIZE", "600"));
    assert!(
        folder.cache("import bundle").stderr.contains("does not fit")
            && folder.tree("cache") == before
    );
    assert_eq!(
        folder.cache("import bundle --evict").json()["evidence"]["cache"]["entries_evicted"],
        1
    );
    folder.assert_indexed();
}

#[test]
fn a_bundle_for_another_driver_or_gpu_is_refused_with_the_reason() {
    let local = bundle_of("a.so");
    for (bundle, compiler, flags, reason) in [
        (FORMAT_1, "Jul  7 202612:14:08", "", "driver 580.178.04, not 570.86.15"),
        (&local, "Jul  7 202612:14:08", "", "another driver"),
        (&local, "", " --driver 550", "driver 570.86.15, not 550"),
        (&local, "", " --gpu T4", "NVIDIA L40S (sm_89), not T4 (sm_75)"),
    ] {
        let folder = with_bundle(bundle).and("FAKE_COMPILER", compiler);
        let run = folder.cache(&format!("import bundle{flags}"));
        assert!(
            run.status == 2 && run.stderr.contains(reason) && !folder.path("cache").exists(),
            "{}",
            run.stderr
        );
    }
}

#[test]
fn a_bundle_of_format_1_opens_whole_also_where_there_is_no_gpu() {
    // As in the build of one of NVIDIA's images.
    let folder = Folder::with(&[("bundle", FORMAT_1)])
        .and("CUDA_CACHE_PATH", "cache")
        .and("NVIDIA_VISIBLE_DEVICES", "all");
    folder.0.write(".dockerenv", "");
    let run = folder.cache("import bundle");
    assert!(run.status == 0 && run.skips("jit-cache-stale"), "{}", run.stdout);
    assert_eq!(
        run.json()["evidence"]["cache"]["bundle_origin"],
        "NVIDIA H100 80GB HBM3 (sm_90) with driver 580.178.04"
    );
    folder.shell("tar xOf bundle cache/2/0/5c73c9f05ca1ae | cmp - cache/2/0/5c73c9f05ca1ae");
    folder.assert_indexed();
    assert!(!folder.cache("import bundle --gpu H200 --driver 580.178.04").skips("jit-cache-stale"));
}

#[test]
fn a_bundle_that_was_unzipped_repacked_or_piped_is_as_good() {
    let folder = with_bundle(&bundle_of("a.so b.so"));
    folder.shell("zcat < bundle > plain; mkdir x; tar xf bundle -C x; touch x/._cache; tar czf repacked --format=posix -C x .");
    for command in [
        "gpuwhy cache import plain",
        "gpuwhy cache import repacked",
        "cat bundle | gpuwhy cache import -",
    ] {
        assert!(
            folder.output(&format!("rm -rf cache; {command}")).ends_with("Imported 2 entries.\n")
        );
    }
}

#[test]
fn a_bad_bundle_is_refused_before_anything_is_written() {
    let bundle = bundle_of("a.so b.so");
    for (change, reason) in [
        ("head -c 300 bundle > bad", "truncated"),
        (": > bad", "empty"),
        ("cp a.so bad", "not a bundle"),
        ("sed -i s/machine/machina/ x/cache/?/?/*", "checksum"),
        ("rm $(ls x/cache/?/?/* | head -1)", "is missing"),
        (
            "mkdir -p x/cache/0/0; cp $(ls x/cache/?/?/* | head -1) x/cache/0/0/00000000000000",
            "does not list",
        ),
        ("rm x/manifest.json", "no manifest"),
        ("echo { > x/manifest.json", "manifest is damaged"),
        ("sed -i 's/bundle\": 1/bundle\": 2/' x/manifest.json", "upgrade gpuwhy"),
        ("touch x/cache/index", "not a cache entry"),
        ("ln -s /tmp x/cache/link", "a link"),
        (
            "tar czPf bad -C x --transform 's,^cache/,cache/../../,' manifest.json cache",
            "outside the cache",
        ),
        ("tar czPf bad -C x manifest.json $PWD/a.so", "outside the cache"),
        ("(zcat < bundle; head -c 9000000 /dev/zero) | gzip > bad", "in no member"),
    ] {
        let folder = with_bundle(&bundle);
        folder.shell(&format!(
            "mkdir x; tar xf bundle -C x; {change}; [ -e bad ] || tar czf bad -C x ."
        ));
        let (before, run) = (folder.tree(""), folder.cache("import bad"));
        assert!(
            run.status == 2 && run.stderr.contains(reason) && folder.tree("") == before,
            "{change}: {}",
            run.stderr
        );
    }
}

#[test]
fn an_import_that_cannot_finish_leaves_the_cache_as_it_was() {
    let folder = with_bundle(&bundle_of("a.so b.so"));
    let last = folder.output("tar tf bundle | tail -1");
    folder.shell(&format!("gpuwhy cache warm native.so; mkdir -p {}/in-the-way", last.trim()));
    let before = folder.tree("cache");
    assert!(folder.cache("import bundle").status == 2 && folder.tree("cache") == before);
}

#[test]
fn what_is_imported_can_be_used_by_all_who_can_use_the_folder() {
    let folder = with_bundle(&bundle_of("a.so"));
    let modes = folder.output("install -d -m 777 cache; gpuwhy cache import bundle > /dev/null; find cache -printf '%y%m\\n' | sort -u");
    assert_eq!(modes, "d777\nf666\n");
}

#[test]
fn no_link_in_the_cache_is_written_through_and_a_fifo_hangs_nothing() {
    let bundle = bundle_of("a.so");
    for (script, status) in [
        ("ln -s ../other/notes cache/index", 2),
        ("ln -s ../other/absent cache/index", 2),
        ("mkfifo cache/index", 2),
        ("ln -s ../other cache/$(tar tf bundle | tail -1 | cut -d/ -f2)", 2),
        ("gpuwhy cache warm b.so; cp -al cache other", 0),
    ] {
        let folder = with_bundle(&bundle);
        folder.shell(&format!("mkdir cache other; echo precious > other/notes; {script}"));
        let before = folder.tree("other");
        assert_eq!((folder.cache("import bundle").status, folder.tree("other")), (status, before));
        assert_eq!(folder.cache("status").status, 0);
    }
}

#[test]
fn a_driver_that_could_not_be_asked_is_mentioned() {
    let folder = with_bundle(&bundle_of("a.so")).and("FAKE_CUDA_STATUS", "999");
    for command in ["import bundle", "export again"] {
        let run = folder.cache(command);
        assert!(run.status == 0 && run.skips("jit-cache-stale") && run.stdout.contains("999"));
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(40))]

    #[test]
    fn a_mutated_bundle_gives_the_right_entry_or_none(at in 0..5600usize, value: u8, is_zipped: bool) {
        let folder = Folder::with(&[("bundle", FORMAT_1)]).and("CUDA_CACHE_PATH", "cache");
        folder.shell("zcat < bundle > plain");
        let mut bytes = folder.read(if is_zipped { "bundle" } else { "plain" });
        let at = at % bytes.len();
        bytes[at] = value;
        match run(&mut folder.command("cache import -"), &bytes).status {
            0 => folder.shell("tar xOf bundle cache/2/0/5c73c9f05ca1ae | cmp - cache/2/0/5c73c9f05ca1ae"),
            status => prop_assert!(status == 2 && !folder.path("cache").exists()),
        }
    }
}

#[test]
fn a_file_called_index_is_replaced_only_if_it_is_one() {
    for (index, status) in [(&b"precious\n"[..], 2), (b"", 0), (&[0; 40], 0), (b"A\0\0\0\x09", 0)] {
        for command in ["import bundle --gpu H100 --driver 580.178.04", "warm a.so"] {
            let folder = with_bundle(FORMAT_1);
            folder.0.write("work/cache/index", index);
            let (before, run) = (folder.tree("cache"), folder.run(&format!("cache {command}")));
            assert_eq!(run.status, status, "{command}: {}", run.stderr);
            assert_eq!(folder.tree("cache") == before, status == 2);
            assert_eq!(run.stderr.contains("not the index of a JIT cache"), status == 2);
        }
    }
}
