//! The verdicts and findings of `gpuwhy scan`, mostly on nvcc's real output.

use serde_json::json;

use crate::fake_machine::FakeMachine;
use crate::support::{explain, gzip};
use crate::toolkit::gpu_code::{dll, shared_library};
use crate::toolkit::*;

const GPUS: &str = "--gpu sm_75,sm_86,sm_90,sm_103,sm_120";

/// The same answer must come from a file on disk and from a stream, which are read differently.
fn verdicts(bytes: &[u8]) -> String {
    let folder = Folder::with(&[("file", bytes)]);
    let (on_disk, streamed) = (
        folder.scan(&format!("file {GPUS}")),
        folder.pipe(&format!("--json - {GPUS}"), &gzip(bytes)),
    );
    for key in ["cubin", "ptx", "verdicts", "coverage", "toolkit"] {
        assert_eq!(on_disk.binaries()[0][key], streamed.binaries()[0][key], "{key}");
    }
    on_disk.verdicts()
}

#[test]
#[ignore = "needs nvcc"]
fn each_kind_of_target_has_its_verdicts() {
    for (flags, expected) in [
        (SM_80_ONLY, "fails native fails fails fails"),
        ("-arch=sm_80", "fails native jit jit jit"),
        (PTX_ONLY, "jit jit jit jit jit"),
        ("-gencode=arch=compute_90a,code=[sm_90a,compute_90a]", "fails fails native fails fails"),
        ("-gencode=arch=compute_100f,code=sm_100f", "fails fails fails native fails"),
        ("-gencode=arch=compute_100f,code=compute_100f", "fails fails fails jit fails"),
        ("-gencode=arch=compute_100a,code=sm_100a", "fails fails fails fails fails"),
    ] {
        assert_eq!(verdicts(&library(flags)), expected, "{flags}");
    }
}

#[test]
#[ignore = "needs nvcc"]
fn each_kind_of_file_and_compression_is_read() {
    for arguments in [
        "main.cu",
        "-c main.cu",
        "-dc main.cu",
        "-lib main.cu no_kernels.cu",
        "-fatbin main.cu",
        "-fatbin -lineinfo --compress-mode=speed -Xfatbin -compress-all main.cu",
        "-fatbin --compress-mode=size -Xfatbin -compress-all main.cu",
        "-DSPLIT -rdc=true main.cu twice.cu",
    ] {
        assert_eq!(
            verdicts(&nvcc(&format!("-arch=sm_80 {arguments}"))),
            "fails native jit jit jit",
            "{arguments}"
        );
    }
    assert_eq!(verdicts(&dll(&nvcc("-arch=sm_80 -fatbin main.cu"))), "fails native jit jit jit");
    assert_eq!(verdicts(&nvcc("-arch=sm_80 -ptx main.cu")), "fails jit jit jit jit");
    assert_eq!(verdicts(&nvcc("-arch=sm_80 -cubin main.cu")), "fails native fails fails fails");
    assert_eq!(verdicts(&nvcc("-arch=sm_100a -cubin main.cu")), "fails fails fails fails fails");
}

#[test]
#[ignore = "needs nvcc"]
fn the_members_of_a_group_are_listed() {
    let arguments = format!(
        "{SM_80_ONLY} {SM_90_ONLY} -gencode=arch=compute_90,code=compute_90 -lineinfo -Xptxas -O2 --concat -fatbin main.cu"
    );
    let group = nvcc_of("13.5", &arguments);
    assert!(group.windows(4).any(|bytes| bytes == [0, 1, 1, 1]), "nvcc made no group");
    assert_eq!(verdicts(&group), "fails native native jit jit");
}

#[test]
#[ignore = "needs nvcc"]
fn separate_compilation_needs_code_in_every_object() {
    assert_eq!(
        verdicts(&nvcc(&format!("{SM_80_ONLY} -DSPLIT -rdc=true main.cu twice.cu"))),
        "fails native fails fails fails"
    );
}

#[test]
#[ignore = "needs nvcc"]
fn a_cubin_without_kernels_is_counted_but_decides_nothing() {
    let folder = Folder::with(&[
        ("a.o", nvcc(&format!("{SM_90_ONLY} -Xcompiler -fPIC -c main.cu"))),
        ("b.o", nvcc("-Xcompiler -fPIC -c no_kernels.cu")),
    ]);
    folder.shell("cc -shared a.o b.o -o lib.so");
    let run = folder.scan("lib.so --gpu 7.5,9.0");
    assert_eq!(
        (run.verdicts().as_str(), &run.binaries()[0]["cubin"]),
        ("fails native", &json!({"sm_75": 1, "sm_90": 1}))
    );
    assert!(folder.scan("b.o --gpu 12.0").alarms().is_empty());
}

#[test]
#[ignore = "needs nvcc"]
fn code_outside_the_section_is_searched_only_when_it_could_matter() {
    let folder = Folder::with(&[
        ("lib.so", library(SM_80_ONLY)),
        ("extra", nvcc(&format!("{SM_90_ONLY} -fatbin main.cu"))),
    ]);
    folder.shell("objcopy --add-section .resources=extra lib.so");
    let (needed, not_needed) = (folder.scan("lib.so --gpu 9.0"), folder.scan("lib.so --gpu 8.0"));
    assert_eq!(
        (needed.verdicts().as_str(), &needed.binaries()[0]["other_cubin"]),
        ("native", &json!({"sm_90": 1}))
    );
    assert_eq!(not_needed.binaries()[0]["searched_everywhere"], false);
    assert!(needed.binaries()[0]["cubin"].get("sm_90").is_none());
}

#[test]
#[ignore = "needs nvcc"]
fn stripped_thin_and_debug_files() {
    let mut without_sections = library("-arch=sm_80");
    without_sections[40..48].fill(0);
    assert_eq!(verdicts(&without_sections), "fails native jit jit jit");
    let folder = Folder::with(&[
        ("lib.so", library("-arch=sm_80")),
        ("a.o", nvcc("-arch=sm_80 -c main.cu")),
    ]);
    folder.shell("objcopy --only-keep-debug lib.so lib.debug; ar rcT thin.a a.o");
    let debug = folder.scan("lib.debug");
    assert_eq!((debug.status, debug.paths()), (0, vec![]));
    assert_eq!(folder.scan("thin.a").paths(), ["a.o"]);
}

#[test]
#[ignore = "needs nvcc"]
fn findings_carry_the_fix_and_gate_a_build() {
    let folder = Folder::with(&[("jit.so", library(PTX_ONLY)), ("old.so", library(SM_80_ONLY))]);
    let run = folder.scan("jit.so old.so --gpu H100");
    assert_eq!(
        (run.status, run.alarms()),
        (1, vec!["no-kernel-image".to_owned(), "jit-required".to_owned()])
    );
    for setting in [
        "-gencode arch=compute_90,code=sm_90",
        "-DCMAKE_CUDA_ARCHITECTURES=90",
        "TORCH_CUDA_ARCH_LIST=9.0",
    ] {
        assert!(run.says("jit-required", "fix", setting), "{setting}");
    }
    assert_eq!(
        (&run.binaries()[0]["toolkit"], &run.binaries()[0]["minimum_driver"]),
        (&json!("13.0"), &json!("580"))
    );
    assert_eq!(folder.scan("jit.so --gpu H100").status, 0);
    assert_eq!(folder.scan("jit.so --gpu H100 --fail-on warning").status, 1);
    assert_eq!(folder.scan("old.so --gpu A100,rtx4090 --fail-on warning").status, 0);
    let text = folder.pipe("jit.so --gpu H100", b"").stdout;
    assert!(
        text.contains("jit.so  jit    13.0   580+") && text.contains("to compile, fits the cache"),
        "{text}"
    );
}

#[test]
#[ignore = "needs nvcc"]
fn the_driver_is_judged_when_it_is_given() {
    let newer = nvcc_of("13.5", &format!("{PTX_ONLY} -fatbin main.cu"));
    let folder = Folder::with(&[("native.so", library(SM_90_ONLY)), ("newer", newer)]);
    assert_eq!(folder.scan("native.so --gpu 9.0 --driver 570.86.15").alarms(), ["driver-too-old"]);
    assert!(folder.scan("native.so --gpu 9.0 --driver 580").alarms().is_empty());
    let run = folder.scan("newer --gpu 9.0 --driver 580.95.05");
    assert_eq!((run.alarms(), run.verdicts().as_str()), (vec!["ptx-too-new".to_owned()], "fails"));
}

#[test]
fn a_named_driver_must_be_neither_older_nor_newer_than_the_gpu_allows() {
    let folder =
        Folder::with(&[("jit.so", shared_library(&[], &[75])), ("plain", b"no code".to_vec())]);
    for (flags, is_dropped) in [
        ("V100 --driver 590.44.01", true),
        ("H100,K80 --driver 535", true),
        ("V100 --driver 582.16", false),
        ("K80 --driver 475.14", false),
        ("T4 --driver 590.44.01", false),
    ] {
        let run = folder.scan(&format!("jit.so --gpu {flags}"));
        assert_eq!(run.alarms().contains(&"driver-not-loaded".to_owned()), is_dropped, "{flags}");
    }
    let run = folder.scan("jit.so --gpu sm_107 --driver 470");
    let minimum = folder.scan("plain --gpu sm_107 --driver 470").finding("driver-too-old");
    let minimum = minimum["fix"].as_str().unwrap().strip_prefix("Use driver ").unwrap();
    assert_eq!(run.alarms()[0], "driver-too-old");
    assert!(run.alarms().iter().all(|id| run.says(id, "fix", minimum.trim_end_matches('.'))));
}

#[test]
fn without_a_gpu_it_shows_the_generations_and_judges_nothing() {
    let folder = Folder::with(&[
        ("lib.so", shared_library(&[80], &[])),
        ("plain/readme", b"no code".to_vec()),
    ]);
    let run = folder.scan("lib.so");
    assert_eq!((run.status, &run.json()["findings"]), (0, &json!([])));
    assert_eq!(run.verdicts(), "fails fails fails native native fails fails fails");
    assert_eq!(folder.scan("lib.so --fail-on warning").status, 2);
    assert_eq!(folder.scan("plain --gpu 9.0 --fail-on warning").status, 2);
    for wrong in ["--gpu RTX", "--gpu 750", "--gpu 9", "--gpu 12.4", "--driver 12.4"] {
        assert_eq!(folder.scan(&format!("lib.so {wrong}")).status, 2, "{wrong}");
    }
}

#[test]
fn the_gpus_present_are_the_default() {
    let machine = FakeMachine::with_gpus(2).with("FAKE_THROTTLE", "0x80");
    machine.write("lib.so", shared_library(&[80], &[]));
    let run = machine.run(&["scan", "--json", &machine.text("lib.so")]);
    assert_eq!(
        (run.verdicts().as_str(), run.alarms()),
        ("native", vec!["driver-too-old".to_owned()])
    );
}

#[test]
#[ignore = "needs nvcc"]
fn alternative_builds_and_gpu_specific_libraries_raise_no_finding() {
    let (old, new) = (library(SM_80_ONLY), library(SM_90_ONLY));
    let cubin = nvcc("-arch=sm_80 -cubin main.cu");
    let wheel = zip(&[
        ("a/libk_cuda118.so", &old),
        ("a/libk_cuda130.so", &new),
        ("a/sm80/ops.so", &old),
        ("a/sm90a/ops.so", &new),
        ("a/libcusparseLt.so.0", &old),
        ("a/k.cubin", &cubin),
    ]);
    let folder = Folder::with(&[
        ("a.whl", &wheel),
        ("b/tool_v1.so", &old),
        ("b/tool_v2.so", &new),
        ("c/k.cubin", &cubin),
    ]);
    assert!(folder.scan("a.whl --gpu 9.0").alarms().is_empty());
    let trivial = Folder::with(&[("libcufile.so.0", library(PTX_ONLY))]).scan(". --gpu 9.0");
    assert_eq!((trivial.alarms(), trivial.notes()), (vec![], vec![]));
    assert_eq!(
        folder.scan("a.whl --gpu 7.5").finding("no-kernel-image")["subjects"]
            .as_array()
            .unwrap()
            .len(),
        2
    );
    assert_eq!(
        folder.scan("b --gpu 9.0").finding("no-kernel-image")["subjects"],
        json!(["b/tool_v1.so"])
    );
    assert_eq!(folder.scan("c --gpu 9.0").alarms(), ["no-kernel-image"]);
}

#[test]
#[ignore = "needs nvcc"]
fn a_program_brings_the_libraries_that_the_loader_would() {
    let folder = Folder::with(&[
        ("lib/libk.so", library(SM_80_ONLY)),
        ("decoy/libk.so", library(SM_90_ONLY)),
    ]);
    folder.shell(
        "echo 'int main(){}' > a.c; link='cc -Wl,--no-as-needed,--allow-shlib-undefined a.c'
         $link -shared -Llib -lk -o lib/libmiddle.so
         $link -Llib -lmiddle -Wl,-rpath-link,lib,--disable-new-dtags,-rpath,'$ORIGIN/lib' -o rpath
         $link -Llib -lk -Wl,--enable-new-dtags,-rpath,'$ORIGIN/lib' -o runpath; $link -Llib -lk -o lost",
    );
    let picked = |program: &str| {
        let mut command = folder.0.command(&[
            "scan",
            "--json",
            "--gpu",
            "9.0",
            folder.path(program).to_str().unwrap(),
        ]);
        command.env_remove("GPUWHY_TEST_ROOT").env("LD_LIBRARY_PATH", folder.path("decoy"));
        let listed = std::process::Command::new("ldd")
            .arg(folder.path(program))
            .env("LD_LIBRARY_PATH", folder.path("decoy"))
            .output()
            .unwrap();
        let paths = crate::support::run(&mut command, b"").paths();
        assert!(
            String::from_utf8_lossy(&listed.stdout).contains(&paths[0]),
            "the real loader disagrees"
        );
        paths
    };
    assert!(
        picked("rpath")[0].ends_with("lib/libk.so")
            && picked("runpath")[0].ends_with("decoy/libk.so")
    );
    assert!(folder.scan("lost --gpu 9.0").skips("libk.so"));
}

#[test]
#[ignore = "needs nvcc"]
fn a_process_shows_what_it_has_loaded() {
    let folder = Folder::with(&[("k.o", nvcc(&format!("{SM_80_ONLY} -c main.cu")))]);
    folder.shell(
        "objcopy -O binary -j .nv_fatbin k.o code; echo 'int main(){return write(1,\"\",1)+pause();}' > a.c
         cc -include unistd.h a.c -o waiter; objcopy --add-section .nv_fatbin=code waiter",
    );
    let mut child = std::process::Command::new(folder.path("waiter"))
        .stdout(std::process::Stdio::piped())
        .spawn()
        .unwrap();
    std::io::Read::read_exact(child.stdout.as_mut().unwrap(), &mut [0]).unwrap();
    let run = folder.scan(&format!("--pid {} --gpu 9.0", child.id()));
    child.kill().and_then(|()| child.wait()).unwrap();
    assert_eq!(run.alarms(), ["no-kernel-image"]);
    assert!(folder.scan("--pid 4294967295").stderr.contains("no such process"));
}

#[test]
fn a_saved_scan_is_judged_again_for_a_pasted_gpu() {
    let saved = Folder::with(&[("lib.so", shared_library(&[80], &[]))]).scan("lib.so").stdout;
    assert_eq!(
        explain(saved + "GPU 0: NVIDIA H200 (UUID: GPU-a)", &["--json"]).alarms(),
        ["no-kernel-image"]
    );
}

#[test]
#[ignore = "needs nvcc"]
fn a_bare_cubin_in_the_data_counts_however_the_file_is_packed() {
    let folder = Folder::with(&[
        ("dir/lib.so", library(SM_80_ONLY)),
        ("extra", nvcc("-arch=sm_90 -cubin main.cu")),
    ]);
    folder.shell(
        "objcopy --add-section .resources=extra dir/lib.so; tar cf a.tar dir; tar czf a.tgz dir",
    );
    for input in ["dir/lib.so", "dir", "a.tar", "a.tgz"] {
        assert_eq!(
            folder.scan(&format!("{input} --gpu 7.5,9.0")).verdicts(),
            "fails native",
            "{input}"
        );
    }
}

#[test]
#[ignore = "needs nvcc"]
fn partial_coverage_is_judged_by_its_bytes() {
    let (native, small) = (
        nvcc(&format!("{SM_90_ONLY} -fatbin main.cu")),
        nvcc(&format!("{PTX_ONLY} -fatbin main.cu")),
    );
    let mut large = small.clone();
    large[16 + 56..][..8].copy_from_slice(&(40_u64 << 20).to_le_bytes());
    let with = |extra: &[u8]| [&native.repeat(20), extra].concat();
    let missing = nvcc(&format!("{SM_80_ONLY} -fatbin main.cu"));
    let folder = Folder::with(&[
        ("small", with(&small)),
        ("large", with(&large)),
        ("libcublas.so", with(&large)),
        ("partly", with(&missing)),
    ]);
    for (file, verdict, detail) in [
        ("small", "native", "machine code in 20 of 21 modules;"),
        ("large", "jit", "40 MiB of PTX in 1 of 21 modules, 42 to 168 s"),
        ("libcublas.so", "native", "40 MiB of PTX in 1"),
        ("partly", "native", "machine code in 20 of 21 modules"),
    ] {
        let text = folder.pipe(&format!("{file} --gpu 9.0"), b"").stdout;
        assert!(
            folder.scan(&format!("{file} --gpu 9.0")).verdicts() == verdict
                && text.contains(detail),
            "{text}"
        );
    }
}

#[test]
fn a_driver_older_than_the_gpu_is_too_old() {
    let ptx = ".version 8.0\n.target sm_80\n.entry k() { ret; }";
    let run = Folder::with(&[("k.ptx", ptx)]).scan("k.ptx --gpu 12.0 --driver 535.183.01");
    assert!(run.says("driver-too-old", "fix", "570.26"));
}

#[test]
#[ignore = "needs nvcc"]
fn orin_runs_other_ampere_code_from_cuda_13_2() {
    let folder = Folder::with(&[("k", nvcc(&format!("{SM_80_ONLY} -fatbin main.cu")))]);
    for (driver, verdict) in [("595", "native"), ("580", "fails")] {
        assert_eq!(folder.scan(&format!("k --gpu 8.7 --driver {driver}")).verdicts(), verdict);
    }
    let unsure = folder.scan("k --gpu 8.7");
    assert!(
        unsure.says("no-kernel-image", "fix", "CUDA 13.2")
            && unsure.says("no-kernel-image", "confidence", "possible")
    );
}

#[test]
#[ignore = "needs nvcc"]
fn a_program_with_kernels_that_cannot_run_is_not_native() {
    let object = |code: &str, name: &str| {
        nvcc(&format!(
            "{code} -Xcompiler -fPIC -c -Danswer={name} -Dtwice=twice_{name} -Dmain=main_{name} main.cu"
        ))
    };
    let specific = "-gencode=arch=compute_90a,code=sm_90a";
    let folder = Folder::with(&[
        ("a.o", object(SM_80_ONLY, "a")),
        ("b.o", object(SM_90_ONLY, "b")),
        ("c.o", object(specific, "c")),
        ("d.o", object(&format!("{SM_80_ONLY} {SM_90_ONLY}"), "d")),
    ]);
    folder.shell("cc -shared a.o b.o -o mixed; cc -shared a.o c.o -o specific; cc -shared d.o c.o -o picking; cc -shared ?.o -o many; mkdir -p site-packages/p; cp specific site-packages/p; cp mixed libcublas.so; tar czf mixed.tgz mixed");
    for (arguments, verdict, alarms) in [
        ("mixed --gpu 90", "partial", 1),
        ("mixed --gpu 80", "partial", 1),
        ("mixed.tgz --gpu 90", "partial", 1),
        ("specific --gpu 90", "partial", 1),
        ("site-packages/p/specific --gpu 90", "partial", 0),
        ("picking --gpu 80", "partial", 0),
        ("libcublas.so --gpu 90", "native", 0),
        ("many --gpu 90", "native", 0),
    ] {
        let run = folder.scan(&format!("{arguments} --fail-on warning"));
        assert_eq!(
            (&*run.verdicts(), run.status),
            (verdict, alarms),
            "{arguments}: {}",
            run.stdout
        );
        assert!(alarms == 0 || run.says("no-kernel-image", "summary", "1 of 2 modules"));
    }
}

#[test]
#[ignore = "needs nvcc"]
fn a_library_for_another_gpu_is_only_a_note_if_its_package_has_one_for_this_gpu() {
    let (general, hopper) = (library(SM_80_ONLY), library("-gencode=arch=compute_90a,code=sm_90a"));
    for (other, is_error) in [("p/ops.so", false), ("q/ops.so", true)] {
        let folder =
            Folder::with(&[("p.whl", zip(&[(other, &general), ("p/hopper/fast.so", &hopper)]))]);
        let run = folder.scan("p.whl --gpu 80");
        assert_eq!(run.finding("no-kernel-image")["severity"] == "error", is_error);
    }
}
