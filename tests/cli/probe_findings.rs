//! The findings that `probe` gives for faults in the mock driver. scripts/hardware-test tries a real GPU.

use crate::fake_server::*;
use crate::support::explain;

const NOTHING: [&str; 0] = [];

fn flat(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[test]
fn eight_gpus_with_acs_off_are_clean_and_every_pair_is_tested() {
    let machine = server(8, "throttle-flickers");
    let run = machine.probe(&["--fail-on", "warning"]);
    assert_eq!((run.status, run.alarms(), run.notes()), (0, vec![], vec![]));
    assert_eq!(
        (machine.touched("direct").len(), run.json()["skipped"].to_string()),
        (56, "[]".into())
    );
    let text = explain(&run.stdout, &[]).stdout;
    for words in [
        "Upload 25.0 GB/s, 79% of PCIe 4 x16: normal",
        "Memory 700 GB/s, 81% of 384 bits at 9001 MHz: normal",
        "FP32 88.0 TFLOPS, 96% of 142 SMs at 2520 MHz: normal",
        "GPU 3 switch switch switch . sockets sockets sockets sockets",
        "order here is 7, 6, 5, 4, 3, 2, 1, 0",
    ] {
        assert!(flat(&text).contains(words), "{words}\n{text}");
    }
    assert!(text.lines().all(|line| line.chars().count() <= 80), "{text}");
    assert_eq!(std::fs::read_dir(machine.path("var/tmp")).unwrap().count(), 0);
}

#[test]
fn acs_on_the_switches_comes_first_with_its_bridges_and_no_pair_is_risked() {
    let machine = server(8, "slow-pair");
    (0..8).for_each(|gpu| machine.bridge(&port(gpu), ACS_ON));
    [0, 4].into_iter().for_each(|gpu| machine.bridge(&root_port(gpu), ACS_ON));
    let ports: Vec<String> = (0..8).map(port_address).collect();
    let careful = machine.probe(&[]);
    assert_eq!((careful.status, careful.alarms()), (1, vec!["acs-redirects-p2p".into()]));
    assert_eq!(
        (careful.subjects("acs-redirects-p2p"), machine.touched("direct")),
        (ports.clone(), vec![])
    );
    assert!(careful.skips_because("28 pairs went untested directly: ACS redirects"));

    let risked = machine.probe(&["--risky-pairs"]);
    assert_eq!(risked.alarms(), ["acs-redirects-p2p", "p2p-slow"]);
    assert_eq!(risked.subjects("acs-redirects-p2p"), ports);
    assert!(risked.says("acs-redirects-p2p", "fix", "setpci -s $b ECAP_ACS+0x6.w=0000:002c"));
    assert!(risked.says(
        "p2p-slow",
        "summary",
        "28 pairs are affected: ACS redirects the traffic within a switch at"
    ));
    assert_eq!(explain(&risked.stdout, &["--json"]).json()["findings"], risked.json()["findings"]);
}

#[test]
fn one_redirecting_bridge_is_blamed_only_for_its_own_pairs() {
    let machine = server(3, "pair-hangs 2 *,pair-lockup 2 *").with_short_timeout();
    machine.bridge(&port(2), ACS_ON);
    assert_eq!(machine.probe(&[]).alarms(), ["acs-redirects-p2p"]);
    assert_eq!(machine.touched("direct"), ["0 1", "1 0"]);
    let run = machine.probe(&["--risky-pairs"]);
    assert_eq!(run.alarms(), ["acs-redirects-p2p", "probe-hung", "soft-lockup"]);
    assert!(run.says("probe-hung", "summary", &format!("traffic at {}", port_address(2))));
    assert!(run.says("soft-lockup", "summary", "during the probe"));
}

#[test]
fn acs_under_which_the_pairs_do_well_is_only_a_warning() {
    let machine = server(2, "");
    machine.bridge(&port(0), ACS_ON);
    assert_eq!(
        machine.probe(&["--risky-pairs"]).finding("acs-redirects-p2p")["severity"],
        "warning"
    );
}

#[test]
fn a_fast_pair_that_corrupts_is_caught_whether_by_copies_or_by_kernels() {
    for (fault, step) in
        [("corrupts 1 2", "direct copies"), ("drops-writes 1 2", "a kernel's writes")]
    {
        let run = server(4, fault).probe(&[]);
        assert_eq!((run.status, run.alarms()), (1, vec!["p2p-corrupts".into()]));
        assert_eq!(run.subjects("p2p-corrupts"), ["GPU 1 and GPU 2"]);
        assert!(run.says("p2p-corrupts", "summary", "at 24.4 GB/s: each GPU passes its own tests"));
        assert!(run.finding("p2p-corrupts")["evidence"].to_string().contains(step));
    }
}

#[test]
fn a_pair_that_hangs_is_named_and_the_other_gpus_go_on() {
    let machine = server(4, "pair-hangs 2 3").with_short_timeout();
    let run = machine.probe(&[]);
    assert_eq!((run.status, run.alarms()), (1, vec!["probe-hung".into()]));
    assert!(run.says("probe-hung", "summary", "GPU 3 to GPU 2 hung in direct copies"));
    assert_eq!(machine.touched("direct"), ["0 1", "1 0", "3 2"]);
    assert!(run.skips_because("5 pairs went untested directly"));
}

#[test]
fn a_crash_or_an_error_in_a_test_is_a_finding_with_its_xid() {
    let crash = server(3, "pair-crashes 0 1").probe(&[]);
    assert!(crash.says("probe-hung", "summary", "crashed in direct copies, with signal 6"));
    let machine = server(3, "gpu-fails 1 1,gpu-xid 1 1");
    let run = machine.probe(&[]);
    assert_eq!(run.alarms(), ["probe-hung", "xid-error"]);
    assert!(run.says(
        "probe-hung",
        "summary",
        "GPU 1 failed in copies within its memory, with CUDA error 719"
    ));
    assert!(run.says("xid-error", "summary", "0000:20:00.0, during the probe"));
    assert_eq!(machine.touched("direct"), ["0 2", "2 0"]);
}

#[test]
fn one_slow_gpu_among_eight_is_named_by_the_number_that_nvidia_smi_gives_it() {
    let run = server(8, "slow-gpu 5").probe(&[]);
    assert_eq!(run.alarms(), ["gpu-underperforms"]);
    let words = "GPU 5 is slow: FP32 44.0 TFLOPS, 48% of 142 SMs at 2520 MHz, where others of its kind reach 88.0";
    assert!(run.says("gpu-underperforms", "summary", words));
    assert_eq!(run.json()["evidence"]["probe"]["gpus"][2]["index"], 5);
}

#[test]
fn a_gpus_own_fault_is_not_blamed_on_its_paths() {
    for (fault, alarms) in [
        ("slow-link 1", &["gpu-underperforms"][..]),
        ("narrow 1", &["pcie-link-degraded", "gpu-underperforms"]),
        ("hot 1,slow-gpu 1", &["gpu-throttled", "gpu-underperforms"]),
        ("bad-sums 1", &["gpu-corrupts"]),
        ("bad-uploads 1", &["gpu-corrupts"]),
    ] {
        let run = server(3, fault).probe(&[]);
        assert_eq!(run.alarms(), alarms, "{fault}");
        assert!(alarms.iter().all(|id| run.subjects(id) == ["GPU 1"]), "{fault}");
    }
    assert_eq!(server(1, "slow-link 0").probe(&[]).alarms(), ["gpu-underperforms"]);
    assert_eq!(server(1, "slow-gpu 0").probe(&[]).notes(), ["gpu-underperforms"]);
}

#[test]
fn a_gpu_that_is_slow_with_every_partner_is_the_suspect_and_otherwise_the_path() {
    assert!(server(4, "slow-pair 2 *").probe(&[]).says(
        "p2p-slow",
        "summary",
        "suspect that GPU or its slot"
    ));
    let run = server(5, "slow-pair 4 *").probe(&[]);
    assert!(run.says("p2p-slow", "summary", "suspect the path across sockets"));
}

#[test]
fn a_modest_pair_across_sockets_is_a_note_and_acs_is_never_its_cause() {
    let probed = |slower| {
        let machine = server(5, "slow-pair").with("CUDA_VISIBLE_DEVICES", "0,4");
        // GPU 4 is alone on its switch.
        machine.bridge(&port(4), ACS_ON);
        machine.with("FAKE_SLOWER", slower).probe(&["--risky-pairs"])
    };
    let modest = probed("4");
    assert_eq!((modest.alarms(), modest.notes()), (vec![], vec!["p2p-slow".into()]));
    let slow = probed("20");
    assert!(slow.alarms() == ["p2p-slow"] && !slow.stdout.contains("setpci"));
}

#[test]
fn a_slow_pair_that_beats_staging_is_not_to_be_switched_off() {
    let fix = |slower| {
        let machine = server(4, "nvlink,narrow,slow-pair 0 1").with("FAKE_LANES", "8");
        machine.with("FAKE_SLOWER", slower).probe(&[]).finding("p2p-slow")["fix"].to_string()
    };
    assert!(!fix("3").contains("NCCL_P2P_DISABLE") && fix("9").contains("NCCL_P2P_DISABLE"));
}

#[test]
fn a_link_that_is_narrow_by_design_is_no_alarm() {
    let machine = server(2, "slow-link,no-peers").with("FAKE_SLOWER", "4");
    let with_uplink = |most_lanes| {
        for (file, text) in [
            ("current_link_width", "4"),
            ("max_link_width", most_lanes),
            ("max_link_speed", "16.0 GT/s PCIe"),
        ] {
            machine.write(&format!("{}/{file}", root_port(0)), text);
        }
        machine.probe(&[])
    };
    assert_eq!(with_uplink("4").alarms(), NOTHING);
    assert!(with_uplink("16").says(
        "gpu-underperforms",
        "summary",
        "are slow: on GPU 1, pinned upload"
    ));

    for (faults, lanes, alarms) in [("slow-link", "16", 0), ("narrow", "8", 0), ("narrow", "2", 1)]
    {
        let guest = server(1, faults).with("FAKE_SLOWER", "4").with("FAKE_LANES", lanes);
        guest.write("proc/cpuinfo", "flags : fpu hypervisor\n");
        let run = guest.probe(&[]);
        assert!(
            run.alarms().len() == alarms
                && run.stdout.contains("the provider")
                && !run.stdout.contains("reseat"),
            "{faults} {lanes}"
        );
    }
}

#[test]
fn the_iommu_is_the_cause_of_bad_pairs_and_a_note_beside_good_ones() {
    let translated = |faults| {
        let machine = server(2, faults);
        (0..2).for_each(|gpu| machine.write(&format!("{}/iommu_group/type", card(gpu)), "DMA-FQ"));
        machine.probe(&[])
    };
    let bad = translated("corrupts");
    assert_eq!(bad.alarms(), ["iommu-translates-p2p", "p2p-corrupts"]);
    assert!(bad.says("iommu-translates-p2p", "fix", "iommu=pt"));
    let good = translated("");
    assert_eq!((good.alarms(), good.notes()), (vec![], vec!["iommu-translates-p2p".into()]));
}

#[test]
fn a_virtual_machine_is_not_told_to_change_its_bridges() {
    let machine = server(2, "slow-pair");
    machine.write("proc/cpuinfo", "flags : fpu hypervisor\n");
    machine.bridge(&port(0), ACS_ON);
    assert_eq!((machine.probe(&[]).alarms(), machine.touched("direct")), (vec![], vec![]));
    let run = machine.probe(&["--risky-pairs"]);
    assert_eq!(run.alarms(), ["p2p-slow"]);
    assert!(run.says("p2p-slow", "fix", "provider") && !run.stdout.contains("setpci"));
}

#[test]
fn a_geforce_pair_without_peer_access_is_a_note_and_is_staged() {
    let machine = server(2, "no-peers").with("FAKE_NAME", "NVIDIA GeForce RTX 4090");
    let run = machine.probe(&["--fail-on", "warning"]);
    assert_eq!((run.status, run.notes()), (0, vec!["p2p-unavailable".into()]));
    assert!(run.says("p2p-unavailable", "summary", "normal for GeForce"));
    let staged = &run.json()["evidence"]["probe"]["pairs"][0]["staged"];
    assert_eq!(staged["figures"]["peer_gb_per_second"]["grade"], "normal");
    assert_eq!(machine.touched("direct"), NOTHING);
}

#[test]
fn nvlink_pairs_need_no_root_and_are_compared_with_their_links() {
    let machine = server(3, "nvlink,slow-pair 0 1");
    (0..3).for_each(|gpu| machine.write(&format!("{}/config", port(gpu)), [0; 64]));
    let run = machine.probe(&[]);
    assert_eq!((run.alarms(), machine.touched("direct").len()), (vec!["p2p-slow".into()], 6));
    assert!(
        run.says("p2p-slow", "summary", "1% of 4 NVLinks") && run.says("p2p-slow", "fix", "Xid 74")
    );
}

#[test]
fn each_library_is_started_and_its_error_is_decoded() {
    let with_all = |cudnn| {
        ["libcublas.so.12", "libcurand.so.10", cudnn]
            .into_iter()
            .fold(server(2, ""), |machine, name| machine.with_math_library(name))
    };
    let healthy = with_all("libcudnn.so.9").probe(&[]);
    let started = healthy.json()["evidence"]["probe"]["gpus"][1]["libraries"].take();
    let names: Vec<_> = (0..3).map(|at| started[at]["starts"][0]["name"].clone()).collect();
    assert_eq!(
        (healthy.alarms(), names),
        (vec![], vec!["cuBLAS".into(), "cuRAND".into(), "cuDNN".into()])
    );
    for (cudnn, variable, value, words) in [
        (
            "libcudnn.so.9",
            "FAKE_CUBLAS_STATUS",
            "1",
            "GPU 1 and GPU 0 failed in the start of cuBLAS, with cuBLAS error 1 (CUBLAS_STATUS_NOT_INITIALIZED)",
        ),
        ("libcudnn.so.9", "FAKE_CURAND_STATUS", "203", "CURAND_STATUS_INITIALIZATION_FAILED"),
        ("libcudnn.so.9", "FAKE_CUDNN_STATUS", "1001", "CUDNN_STATUS_NOT_INITIALIZED"),
        ("libcudnn.so.8", "FAKE_CUDNN_STATUS", "1", "CUDNN_STATUS_NOT_INITIALIZED"),
        ("libcudnn.so.9", "FAKE_CRASH", "cudnnCreate", "crashed in the start of cuDNN"),
    ] {
        let machine = with_all(cudnn).with(variable, value);
        let run = machine.probe(&[]);
        assert_eq!(
            (run.alarms(), machine.touched("direct").len()),
            (vec!["library-init-failed".into()], 2)
        );
        assert!(
            run.says("library-init-failed", "summary", words),
            "{}",
            run.finding("library-init-failed")
        );
    }
    let run = server(2, "no-context 1").probe(&[]);
    assert!(run.says(
        "library-init-failed",
        "summary",
        "GPU 1 failed in the start of the context, with CUDA error 999"
    ));
}

#[test]
#[ignore = "needs ptxas"]
fn the_kernels_compile_for_old_and_new_architectures() {
    let machine = server(1, "");
    let (ptx, cubin) = (machine.text("kernels.ptx"), machine.text("kernels.cubin"));
    let machine = machine.with("FAKE_PTX", &ptx).with("CUDA_DISABLE_PTX_JIT", "1");
    assert_eq!(
        machine.probe(&[]).json()["evidence"]["probe"]["gpus"][0]["tests"].get("failure"),
        None
    );
    for (folder, arch) in [
        ("12.6/nvidia/cuda_nvcc", "sm_50"),
        ("13.0/nvidia/cu13", "sm_90"),
        ("13.5/nvidia/cu13", "sm_120"),
    ] {
        let ptxas = format!("{}/.test-tools/cuda-{folder}/bin/ptxas", env!("CARGO_MANIFEST_DIR"));
        let status =
            std::process::Command::new(ptxas).args(["-arch", arch, &ptx, "-o", &cubin]).status();
        assert!(status.unwrap().success(), "{arch}");
    }
}
