//! What `bake` writes, with real ptxas, linkers and ELF tools. No GPU runs any of it here.

use std::collections::BTreeMap;

use gpuwhy_fatbin::{Kind, StreamInput};
use proptest::prelude::*;

use crate::toolkit::gpu_code::dll;
use crate::toolkit::*;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// main.cu and the mock CUDA runtime, as objects to link.
fn objects() -> Folder {
    let folder =
        Folder::baking(&[("main.o", nvcc(&format!("{PTX_ONLY} -Xcompiler -fPIC -c main.cu")))]);
    folder.shell(&format!("cc -w -fPIC -c {ROOT}/tests/mocks/runtime.c"));
    folder
}

#[test]
#[ignore = "needs nvcc, g++, lld and patchelf"]
fn every_kind_of_link_registers_the_new_code_also_after_strip() {
    let folder = objects();
    for (name, flags, then) in [
        ("pie", "-pie", ""),
        ("fixed", "-no-pie", ""),
        ("packed", "-Wl,-z,pack-relative-relocs", ""),
        ("plain.so", "-shared", ""),
        ("old.so", "-shared -Wl,--build-id=none,--hash-style=sysv,-z,noseparate-code", ""),
        // lld puts the container's address only in the relocation.
        ("lld", "-fuse-ld=lld", ""),
        ("lld.so", "-fuse-ld=lld -shared", ""),
        ("patched.so", "-shared", "patchelf --set-rpath /a/long/path/that/does/not/fit patched.so"),
    ] {
        folder.shell(&format!("c++ main.o runtime.o {flags} -o {name}\n{then}"));
        let run = folder.bake(&format!("{name} --gpu 90,120 -o baked"));
        assert_eq!((run.status, run.verdicts().as_str()), (0, "native native"), "{name}");
        let start =
            if name.ends_with(".so") { "c++ ./baked -o loader && ./loader" } else { "./baked" };
        let notes = folder.output(&format!("readelf -n {name}"));
        for step in [":", "strip baked"] {
            assert_eq!(
                folder.output(&format!("{step}; {start}")),
                "cubin90 cubin120 ptx75 ;\n",
                "{name}"
            );
            assert_eq!(folder.output("readelf -a baked 2>&1 > /dev/null; readelf -n baked"), notes);
            let listed = folder.output(&format!("{} -lelf -lptx baked", cuobjdump().display()));
            assert_eq!(listed.matches(".sm_").count(), 3, "{name}: {listed}");
        }
    }
}

#[test]
#[ignore = "needs nvcc"]
fn the_old_segments_stay_and_the_build_id_stays_in_the_first_page() {
    let folder = objects();
    folder.shell("c++ main.o runtime.o -Wl,--build-id=0x0123456789abcdef -o program");
    assert_eq!(folder.bake("program --gpu 90 -o baked").status, 0);
    let segments = |file: &str| {
        folder.output(&format!("readelf -lW {file} | grep -E '^  (LOAD|DYNAMIC|GNU_[ERS])'"))
    };
    let (old, new) = (segments("program"), segments("baked"));
    assert!(
        old.lines().all(|line| new.contains(line))
            && new.lines().count() == old.lines().count() + 1
    );
    assert!(
        folder.read("baked")[..4096]
            .windows(8)
            .any(|id| id == 0x0123_4567_89ab_cdef_u64.to_be_bytes())
    );
}

#[test]
#[ignore = "needs nvcc and binutils for aarch64"]
fn a_library_for_aarch64_gets_its_relocation_changed() {
    let folder = Folder::baking(&[("code.fatbin", nvcc(&format!("{PTX_ONLY} -fatbin main.cu")))]);
    folder.shell(&format!(
        "aarch64-linux-gnu-as {ROOT}/tests/mocks/host.s -o host.o
         aarch64-linux-gnu-ld -shared --build-id host.o -o arm.so"
    ));
    assert_eq!(folder.bake("arm.so --gpu 90 --in-place").verdicts(), "native");
    folder.shell("aarch64-linux-gnu-strip arm.so");
    let hex = |script: &str| u64::from_str_radix(folder.output(script).trim(), 16).unwrap();
    assert_eq!(
        hex("readelf -rW arm.so | awk '/R_AARCH64_RELATIVE/ {print $NF}'"),
        hex("readelf -SW arm.so | sed -n 's/.* .nv_fatbin *PROGBITS *\\([0-9a-f]*\\).*/\\1/p'")
    );
}

#[test]
#[ignore = "needs nvcc"]
fn a_new_entry_is_the_one_that_nvcc_would_have_written() {
    for (gpu, target, virtual_target, options) in [
        ("90", "90", "75", ""),
        ("90", "90a", "90a", ""),
        ("120", "120", "75", ""),
        ("103", "103f", "100f", ""),
        ("80", "80", "75", " -Xptxas -O1"),
    ] {
        let build = |code: &str| {
            nvcc(&format!(
                "-gencode=arch=compute_{virtual_target},code={code}{options} -fatbin main.cu"
            ))
        };
        let (ptx, native) =
            (build(&format!("compute_{virtual_target}")), build(&format!("sm_{target}")));
        let folder = Folder::baking(&[("a.fatbin", &ptx)]);
        assert_eq!(folder.bake(&format!("a.fatbin --gpu {gpu} -o b")).verdicts(), "native");
        let baked = folder.read("b");
        assert!(baked.ends_with(&ptx[16..]));
        let header_bytes = gpuwhy_fatbin::le_uint(&native, 20, 4) as usize;
        // The sizes differ, since a cubin records the command line that made it.
        assert_eq!(
            [&baked[16..24], &baked[32..16 + header_bytes]],
            [&native[16..24], &native[32..16 + header_bytes]]
        );
        let has_option = baked.windows(4).any(|word| word == b"-O 1");
        assert_eq!(has_option, !options.is_empty(), "sm_{target}");
    }
}

#[test]
#[ignore = "needs nvcc"]
fn separately_compiled_objects_get_cubins_for_the_driver_to_link() {
    for arch in [PTX_ONLY, "-arch=sm_80"] {
        let program = nvcc(&format!(
            "{arch} -DSPLIT -rdc=true -Xlinker=-z,muldefs -w main.cu twice.cu ../mocks/runtime.c"
        ));
        let folder = Folder::baking(&[("program", program)]);
        assert_eq!(folder.scan("program --gpu 90").verdicts(), "jit");
        assert_eq!(folder.bake("program --gpu 90 -o baked").verdicts(), "native");
        let registered = folder.output("chmod +x baked; ./baked");
        assert_eq!(
            registered.lines().filter(|line| line.starts_with("cubin90")).count(),
            2,
            "{registered}"
        );
    }
}

#[test]
#[ignore = "needs nvcc"]
fn ptx_in_a_group_is_baked() {
    let grouped =
        nvcc_of("13.5", "-arch=sm_80 --concat -shared -Xcompiler -fPIC -cudart none main.cu");
    let run = Folder::baking(&[("a.so", grouped)])
        .bake(&format!("a.so --gpu 90 -o b --ptxas {}", ptxas("13.5")));
    assert_eq!(run.verdicts(), "native");
}

#[test]
#[ignore = "needs nvcc"]
fn baking_twice_changes_nothing_and_another_gpu_can_follow() {
    let folder = Folder::baking(&[("a.so", library(PTX_ONLY))]);
    folder.bake("a.so --gpu 90 -o once");
    folder.bake("a.so --gpu 90 -o again");
    let run = folder.bake("once --gpu 90 -o twice");
    assert!(run.status == 0 && run.json()["evidence"]["bake"]["files"] == serde_json::json!([]));
    assert!(
        folder.read("once") == folder.read("twice") && folder.read("once") == folder.read("again")
    );
    folder.bake("once --gpu 80 --in-place");
    let streamed = folder.pipe("--json - --gpu 80,90", &folder.read("once"));
    assert_eq!(streamed.verdicts(), "native native");
    assert_eq!(streamed.binaries()[0]["other_ptx"], serde_json::json!({}));
}

/// A library as CUDA 12.4 would have built it, by the version of its PTX.
fn cuda_12_library() -> Vec<u8> {
    let folder = Folder::with(&[(
        "a.ptx",
        ".version 8.4\n.target sm_60\n.address_size 64\n.visible .entry k() { ret; }\n",
    )]);
    folder.shell(&format!(
        "{} --create code.fatbin -64 --image3=kind=ptx,sm=60,file=a.ptx
         cc -shared -Wl,-z,noexecstack {ROOT}/tests/mocks/host.s -o a.so",
        ptxas("13.0").replace("bin/ptxas", "bin/fatbinary")
    ));
    folder.read("a.so")
}

#[test]
#[ignore = "needs nvcc"]
fn a_v100_gets_a_cuda_12_ptxas_and_needs_no_newer_driver() {
    let folder = Folder::baking(&[("a.so", cuda_12_library())]);
    let refused = folder.bake("a.so --gpu V100 -o b");
    assert!(refused.status == 2 && !folder.path("b").exists());
    assert!(
        refused.stderr.contains("has no sm_70")
            && refused.stderr.contains("nvidia-cuda-nvcc-cu12==")
    );

    // Where the printed command installs it.
    let path = folder.0.text("home/.local/share/gpuwhy");
    folder.shell(&format!(
        "mkdir -p {path}; ln -s {ROOT}/.test-tools/cuda-12.6 {path}/ptxas-12.6.85"
    ));
    let run = folder.bake("a.so --gpu V100,H100 -o b");
    assert_eq!((run.status, run.verdicts().as_str()), (0, "native native"));
    assert_eq!(run.binaries()[0]["minimum_driver"], "525.60.13");
}

#[test]
#[ignore = "needs nvcc"]
fn a_ptxas_that_needs_a_newer_driver_is_used_only_with_the_driver_flag() {
    let folder = Folder::baking(&[("a.so", cuda_12_library())]);
    for flags in ["", " --driver 575"] {
        let refused = folder.bake(&format!("a.so --gpu H100 -o b{flags}"));
        assert!(
            refused.status == 2 && refused.stderr.contains("--driver 580"),
            "{}",
            refused.stderr
        );
    }
    assert_eq!(
        folder.bake("a.so --gpu H100 -o b --driver 580").binaries()[0]["minimum_driver"],
        "580"
    );
}

#[test]
#[ignore = "needs nvcc"]
fn what_cannot_be_baked_is_listed_with_its_reason() {
    let mut stripped = library(PTX_ONLY);
    stripped[40..48].fill(0);
    let mut unwrapped = library(PTX_ONLY);
    while let Some(at) = unwrapped.windows(4).position(|word| word == 0x4662_43b1_u32.to_le_bytes())
    {
        unwrapped[at] = 0;
    }
    let fatbin = nvcc(&format!("{PTX_ONLY} -fatbin main.cu"));
    let cases = BTreeMap::from([
        ("section headers", stripped),
        ("by its own means", unwrapped),
        ("appended", [library(PTX_ONLY), b"payload".to_vec()].concat()),
        ("not linked yet", nvcc(&format!("{PTX_ONLY} -c main.cu"))),
        ("not for Linux", dll(&fatbin)),
        ("names a file", library(&format!("{PTX_ONLY} -Xptxas --options-file=/dev/null"))),
        ("no PTX", library(SM_80_ONLY)),
    ]);
    for (reason, bytes) in cases {
        let folder = Folder::baking(&[("it", bytes)]);
        let run = folder.run("bake it --gpu 90 -o baked");
        let text = run.stdout.split_whitespace().collect::<Vec<_>>().join(" ");
        assert!(
            run.status == 2 && text.contains(reason) && !folder.path("baked").exists(),
            "{reason}: {text}"
        );
        assert_eq!(text.ends_with("gpuwhy cache warm it"), reason != "no PTX", "{text}");
    }
}

#[test]
#[ignore = "needs nvcc"]
fn the_fix_that_scan_prints_can_be_pasted() {
    let wheel = zip(&[("p/a.so", library(PTX_ONLY))]);
    let folder = Folder::baking(&[("-it's!.so", library(PTX_ONLY)), ("p.whl", wheel)]);
    let scanned = folder.scan("--gpu 90 -- -it's!.so p.whl");
    let fix = scanned.finding("jit-required")["fix"].as_str().unwrap().to_owned();
    assert!(fix.contains(r#"$ gpuwhy cache warm "./-it's"'!.so' p.whl"#), "{fix}");
    let bakes = fix
        .lines()
        .filter_map(|line| line.strip_prefix("$ "))
        .filter(|line| line.contains(" bake "));
    folder.shell(&bakes.collect::<Vec<_>>().join("\n"));
    assert_eq!(folder.scan(". --gpu 90 --fail-on warning").status, 0);
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(40))]

    #[test]
    #[ignore = "needs nvcc"]
    fn a_damaged_library_is_baked_correctly_or_left_unchanged(changes in prop::collection::vec((0..3000usize, any::<bool>(), any::<u8>()), 1..6)) {
        let mut bytes = library(PTX_ONLY);
        for (at, is_from_end, value) in changes {
            let at = if is_from_end { bytes.len() - 1 - at } else { at / 4 };
            bytes[at] = value;
        }
        let folder = Folder::baking(&[("a.so", &bytes)]);
        let run = folder.bake("a.so --gpu 90 --in-place --no-backup");
        prop_assert!(run.status <= 2 && !run.stderr.contains("panicked"), "{}", run.stderr);
        let after = folder.read("a.so");
        if after != bytes {
            let listing = gpuwhy_fatbin::list(&mut StreamInput::new(after.as_slice()), u64::MAX, false, None).unwrap();
            let mut entries = listing.containers.iter().flat_map(|container| &container.entries);
            prop_assert!(entries.any(|entry| entry.kind == Kind::Cubin && entry.arch == 90));
        }
    }
}
