//! From a made-up job, through the real injected library and samplers, to its first finding.

use std::io::Write;
use std::time::Duration;

use serde_json::json;

use crate::fake_job::alone;
use crate::fake_machine::FakeMachine;
use crate::toolkit::{PTX_ONLY, library, nvcc};

const WELL_FED: &str = "init context:0 allocate:1000 kernels:1900:100:2";

#[test]
fn a_well_fed_job_has_its_figures_and_no_alarm_with_old_and_new_cupti() {
    for release in [11, 13] {
        let machine = FakeMachine::for_jobs(1).with_cupti(release);
        let steps =
            "init context:0 allocate:1000 fork copies:pinned:0.2 kernels:1900:100:2 shell:date>out";
        let job = machine.job(&["--output-file", "out", "--output-file", "absent"], steps);
        assert!(
            job.alarms().is_empty() && job.stderr.contains("the GPU sets the pace"),
            "{}",
            job.stderr
        );
        assert!((job.number("time/gpu_busy_seconds") - 1.9).abs() < 0.05, "{}", job.stderr);
        assert!((job.number("time/copy_seconds") - 0.19).abs() < 0.02, "{}", job.stderr);
        assert!(job.number("time/context_seconds") >= 0.19);
        assert_eq!(
            (job.get("kernels/0/name"), job.get("tracing/is_estimate")),
            (json!("step"), json!(false))
        );
        let memory =
            ["peak", "fixed", "allocated"].map(|part| job.number(&format!("memory/{part}_mib")));
        assert_eq!(memory, [1500.0, 500.0, 1000.0]);
        let sum =
            std::process::Command::new("sha256sum").arg(machine.path("out")).output().unwrap();
        assert_eq!(job.get("outputs/0/sha256"), str::from_utf8(&sum.stdout[..64]).unwrap());
        assert!(job.skips("output-differs") && job.get("outputs/1/sha256").is_null());
    }
}

#[test]
fn copies_are_told_apart_by_their_memory() {
    for memory in ["pageable", "pinned"] {
        let job = FakeMachine::for_jobs(1).job(&[], &format!("init context:0 copies:{memory}:2"));
        job.assert_first("transfer-bound", &format!("from {memory} memory to the GPU"));
        assert!(job.says("transfer-bound", "summary", "4.2 GB/s"));
    }
}

#[test]
fn tiny_kernels_are_launch_bound_and_get_one_window() {
    let _turn = alone();
    let job = FakeMachine::for_jobs(1).job(&[], "init context:0 kernels:2:8:4 windows");
    job.assert_first("launch-bound", "");
    assert_eq!(
        (job.output.as_str(), job.get("tracing/is_estimate")),
        ("windows: 1\n", json!(true))
    );
    let job = FakeMachine::for_jobs(1).job(&["--trace", "full"], "init context:0 kernels:4:16:2");
    job.assert_first("launch-bound", "4.0 µs");
    assert!(job.number("kernels/0/traced_launches") > 20_000.0);
}

#[test]
fn kernels_that_were_seen_only_at_first_are_said_to_be() {
    let _turn = alone();
    let job = FakeMachine::for_jobs(1)
        .job(&[], "init context:0 kernels:9:1:0.5:early kernels:9:1:5:late");
    let is_honest = job.get("kernels/0/name") == "late"
        || job.stderr.contains(" only:") && !job.stderr.contains("longest in");
    assert!(is_honest, "{}", job.stderr);
}

#[test]
fn copies_after_the_first_window_are_seen() {
    let job =
        FakeMachine::for_jobs(1).job(&[], "init context:0 kernels:20:2:0.5 copies:pageable:8");
    job.assert_first("transfer-bound", "pageable");
}

#[test]
fn a_filter_that_waits_for_its_input_is_not_slow_storage() {
    let _turn = alone();
    let machine = FakeMachine::for_jobs(1);
    let steps = format!("init context:0{}", " compute:0.25 kernels:900:100:0.02 say:x".repeat(12));
    let script = format!("{}/job {steps} | cat", crate::fake_job::BUILT.display());
    let job = machine.finish(&mut machine.watch(&["sh", "-c", &script]));
    assert!(job.alarms() == ["cpu-bound"] && job.get("slow_files") == json!([]), "{}", job.stderr);
}

#[test]
fn many_kernels_that_fill_the_gpu_are_seen_in_windows() {
    let job = FakeMachine::for_jobs(1).job(&[], "init context:0 kernels:95:5:5 windows");
    assert!(
        job.alarms().is_empty() && job.output != "windows: 1\n",
        "{}{}",
        job.output,
        job.stderr
    );
    assert!(job.number("steady/traced/seconds") < 4.0);
    assert!((job.number("time/gpu_busy_seconds") - 4.75).abs() < 0.6, "{}", job.stderr);
}

#[test]
fn an_idle_gpu_is_put_down_to_what_the_job_does_meanwhile() {
    let _turn = alone();
    let steps = |pause: &str| {
        format!("init context:0{}", format!(" {pause} kernels:900:100:0.02").repeat(12))
    };
    FakeMachine::for_jobs(1).job(&[], &steps("compute:0.25")).assert_first("cpu-bound", "");
    FakeMachine::for_jobs(1).job(&[], &steps("sleep:0.25")).assert_first("gpu-idle", "slept");

    let machine = FakeMachine::for_jobs(1);
    let pipe = machine.path("samples");
    rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, 0o600.into()).unwrap();
    std::thread::spawn(move || {
        let mut samples = std::fs::File::create(pipe).unwrap();
        for _ in 0..15 {
            std::thread::sleep(Duration::from_millis(200));
            samples.write_all(b"x").unwrap();
        }
    });
    machine.job(&[], "init context:0 read:samples").assert_first("io-bound", "/samples");
}

#[test]
fn a_quota_is_read_from_either_version_of_cgroups() {
    let _turn = alone();
    for (membership, folder, files) in [
        ("0::/pod/job", "pod", &[("cpu.max", "150000 100000")][..]),
        (
            "3:cpu,cpuacct:/docker/1",
            "cpu,cpuacct",
            &[("cpu.cfs_quota_us", "75000"), ("cpu.cfs_period_us", "50000")],
        ),
    ] {
        let machine = FakeMachine::for_jobs(1);
        machine.write("proc/self/cgroup", membership);
        machine.write("sys/fs/cgroup/pod/job/cpu.max", "max 100000");
        files.iter().for_each(|(name, text)| {
            machine.write(&format!("sys/fs/cgroup/{folder}/{name}"), text)
        });
        let (stat, draft) =
            (machine.path(&format!("sys/fs/cgroup/{folder}/cpu.stat")), machine.path("draft"));
        // It ends when the machine is removed.
        std::thread::spawn(move || {
            (0..).try_for_each(|periods| {
                std::thread::sleep(Duration::from_millis(20));
                std::fs::write(&draft, format!("nr_periods {periods}\nnr_throttled {periods}\n"))?;
                std::fs::rename(&draft, &stat)
            })
        });
        let job = machine
            .job(&[], &format!("init context:0{}", " compute:0.2 kernels:900:100:0.02".repeat(10)));
        job.assert_first("cpu-bound", "quota of 1.5 cores");
    }
}

#[test]
fn jit_is_timed_and_names_its_library_with_and_without_cupti() {
    let _turn = alone();
    let machine = FakeMachine::for_jobs(1);
    machine.write("libold.so", library(PTX_ONLY));
    let scanned = machine.run(&["scan", "--json", &machine.text("libold.so")]).json();
    let bytes = &scanned["evidence"]["binaries"][0]["coverage"]["sm_89"]["ptx_bytes"];
    let entry = machine.text("home/.nv/ComputeCache/a/b/c");
    machine.write("home/.nv/ComputeCache/a/b/other", "");

    let job = machine.job(
        &[],
        &format!("load:./libold.so init context:0 jit:1.5:{bytes}:{entry} kernels:900:100:0.1"),
    );
    job.assert_first("jit-required", "libold.so has no machine code for the NVIDIA L40S (sm_89)");
    assert!(
        job.number("time/jit_seconds") >= 1.5
            && job.finding("jit-required")["confidence"] == "certain"
    );
    assert_eq!([job.number("jit/0/misses"), job.number("jit/0/unsaved")], [1.0, 0.0]);

    let job = machine.job(
        &["--trace", "off"],
        &format!("init context:0 jit:2:2000000:{entry} kernels:900:100:0.3"),
    );
    job.assert_first("jit-required", "took about");
    assert!(job.number("time/jit_seconds") > 1.0 && job.stderr.contains("sampling only"));

    let job =
        machine.job(&[], "set:CUDA_CACHE_MAXSIZE:1000 load:./libold.so init context:0 jit:0.6");
    assert_eq!(job.alarms(), ["jit-required", "jit-cache-too-small"], "{}", job.stderr);
}

#[test]
fn untraced_and_uncached_jit_outlasts_a_stall_and_a_neighbours_work() {
    let _turn = alone();
    let large = nvcc(&format!("{PTX_ONLY} -shared -Xcompiler -fPIC -cudart none large_ptx.cu"));
    let interrupted_by = |machine: FakeMachine, step: &str| {
        machine.write("libold.so", &large);
        let steps = format!(
            "load:./libold.so init context:0 jit:0.2 {step} compute:2.5 kernels:100:900:0.4"
        );
        machine.with("CUDA_CACHE_DISABLE", "1").job(&["--trace", "off"], &steps)
    };
    interrupted_by(FakeMachine::for_jobs(1), "sleep:0.7").assert_first("jit-required", "libold.so");
    // Its own kernels show that the compiler has finished.
    interrupted_by(FakeMachine::for_jobs(1), "kernels:100:900:0.5").assert_first("cpu-bound", "");

    let shared = FakeMachine::for_jobs(1).with("FAKE_UNLISTED", "1");
    shared.write("users/other", "0 4999999 9000 0");
    shared.write(
        "burst",
        "for use in 60 0; do echo 0 4999999 9000 $use > new; mv new users/other; sleep 0.4; done",
    );
    interrupted_by(shared, "shell:sh\tburst&").assert_first("jit-required", "libold.so");

    let crowded = || {
        let machine = FakeMachine::for_jobs(1).with("FAKE_NOBODYS_PERCENT", "15");
        machine.write("users/other", "0 4999999 9000 5");
        machine
    };
    interrupted_by(crowded(), "sleep:0").assert_first("jit-required", "libold.so");
    // Even light work of its own counts.
    let working = interrupted_by(crowded(), "kernels:50:950:1");
    assert!(working.number("time/jit_seconds") < 1.0, "{}", working.stderr);
}

#[test]
fn a_compiler_and_its_cache_in_a_container_are_named() {
    let _turn = alone();
    let machine = FakeMachine::for_jobs(1);
    machine.write(".dockerenv", "");
    machine.library("triton/libtriton.so.1", "3");
    std::fs::copy("/bin/sleep", machine.path("ptxas")).unwrap();
    machine.write(
        "compile",
        "./ptxas 0.4; mkdir -p $HOME/.triton/cache; echo code > $HOME/.triton/cache/$$",
    );
    let steps = "load:triton/libtriton.so.1 init context:0 shell:sh\tcompile compute:3 shell:sh\tcompile kernels:1900:100:1.5";
    let job = machine.job(&[], steps);
    job.assert_first("slow-start", "compiling with Triton");
    assert_eq!(job.alarms(), ["slow-start", "compile-cache-ephemeral"]);
    assert!(job.says("compile-cache-ephemeral", "fix", "/home/.triton/cache"));
    assert!(
        job.number("start_up/seconds") > 3.8 && job.number("steady/seconds") < 2.0,
        "{}",
        job.stderr
    );
}

#[test]
fn another_job_on_the_gpu_is_found_whatever_ids_nvml_gives() {
    for variable in ["NOTHING_SPECIAL", "FAKE_HOST_IDS", "FAKE_UNLISTED"] {
        let machine = FakeMachine::for_jobs(1).with(variable, "1");
        let job = machine.job(&["--trace", "off"], WELL_FED);
        assert!(job.alarms().is_empty() && job.get("memory/peak_mib") == 1500, "{}", job.stderr);

        let machine = FakeMachine::for_jobs(1).with(variable, "1");
        machine.write("users/other", "0 4999999 9000 100");
        let job = machine.job(&[], WELL_FED);
        job.assert_first("gpu-shared", "used GPU 0");
        assert_eq!(job.get("memory/peak_mib"), 1500, "{variable}");
    }
}

#[test]
fn two_processes_of_one_job_are_seen_to_take_turns() {
    let one = format!("{}/job init context:0 kernels:1900:100:5", crate::fake_job::BUILT.display());
    for mode in ["windows", "off"] {
        let machine = FakeMachine::for_jobs(1).with("FAKE_TURNS", "1");
        let mut command =
            machine.watch(&["--trace", mode, "sh", "-c", &format!("{one} & {one}; wait")]);
        machine.finish(&mut command).assert_first("gpu-shared", "2 of the job's processes");
    }
}

#[test]
fn a_burst_at_the_exit_does_not_make_the_rest_start_up() {
    let job = FakeMachine::for_jobs(1)
        .job(&["--trace", "off"], "init context:0 kernels:30:970:4 kernels:900:100:0.4");
    assert!(job.number("steady/seconds") > 3.0, "{}", job.stderr);
}

#[test]
fn only_the_gpus_of_the_job_are_judged() {
    let machine = FakeMachine::for_jobs(2);
    machine.write("users/other", "1 4999999 9000 100");
    assert!(machine.job(&[], WELL_FED).alarms().is_empty());
    let job = FakeMachine::for_jobs(2).job(&[], "init context:1 context:0 kernels:1900:100:2");
    job.assert_first("gpu-imbalance", "and GPU 1 for 0%");
}

#[test]
fn lasting_throttling_has_a_cost() {
    let machine = FakeMachine::for_jobs(1).with("FAKE_THROTTLE", "0x48").with("FAKE_MHZ", "500");
    let job = machine.job(&[], WELL_FED);
    job.assert_first("gpu-throttled", "500 of 2000 MHz");
    assert!(job.finding("gpu-throttled")["cost_seconds"].as_f64().unwrap() > 0.7);
}

#[test]
fn a_refused_allocation_is_an_error_only_if_the_job_dies_of_it() {
    let job =
        FakeMachine::for_jobs(1).job(&[], "init context:0 allocate:44000 refused:2048 signal:6");
    job.assert_first("out-of-memory", "refused 2 GiB while it held 43 GiB on a GPU of 45 GiB");
    assert_eq!(job.status, 134);
    let job =
        FakeMachine::for_jobs(1).job(&[], "init context:0 refused:90000 kernels:1900:100:2 exit:1");
    assert!(job.alarms().is_empty() && job.notes() == ["out-of-memory"], "{}", job.stderr);
}

#[test]
fn a_kill_by_the_cgroup_is_seen() {
    let machine = FakeMachine::for_jobs(1);
    machine.write("proc/self/cgroup", "0::/job");
    machine.write("sys/fs/cgroup/job/memory.events", "oom 4\noom_kill 4\n");
    machine.write("later", "oom 5\noom_kill 5\n");
    let job = machine
        .job(&[], "init context:0 shell:cat\tlater>sys/fs/cgroup/job/memory.events signal:9");
    job.assert_first("out-of-memory", "killed 1 process for lack of host memory");
}

#[test]
fn a_job_without_a_gpu_is_told_why() {
    FakeMachine::for_jobs(1).job(&[], "init sleep:1.2").assert_first("gpu-idle", "opened no GPU");
    let job = FakeMachine::for_jobs(1).job(&[], "set:CUDA_VISIBLE_DEVICES:-1 init sleep:1.2");
    job.assert_first("gpu-not-visible", "hides every GPU");
    assert!(FakeMachine::for_jobs(1).job(&[], "init").alarms().is_empty());
}

#[test]
fn only_new_lines_of_the_kernel_log_count() {
    let machine = FakeMachine::for_jobs(1);
    let xid =
        |code: u32| format!("3,2,2000,-;NVRM: Xid (PCI:0000:04:00): {code}, pid=1, name=job\n");
    machine.write("dev/kmsg", xid(48));
    machine.write("new", xid(79));
    let job = machine.job(&[], "init context:0 shell:cat\tnew>>dev/kmsg exit:1");
    job.assert_first("xid-error", "79");
    assert_eq!(job.json()["evidence"]["xids"].as_array().unwrap().len(), 1);
}

#[test]
fn a_running_job_is_sampled_and_left_alone() {
    let machine = FakeMachine::for_jobs(1);
    let mut job = std::process::Command::new(crate::fake_job::BUILT.join("job"));
    job.envs(machine.variables());
    let mut job = job
        .env("CUDA_LAUNCH_BLOCKING", "1")
        .args(["init", "context:0", "kernels:1900:100:60"])
        .spawn()
        .unwrap();
    while machine.path("users").read_dir().unwrap().count() < 2 {
        std::thread::sleep(Duration::from_millis(20));
    }
    let watched =
        machine.finish(&mut machine.watch(&["--pid", &job.id().to_string(), "--duration", "2s"]));
    assert!(job.try_wait().unwrap().is_none() && job.kill().and_then(|()| job.wait()).is_ok());
    assert_eq!(
        (watched.status, watched.alarms()),
        (0, vec!["slow-setting".to_owned()]),
        "{}",
        watched.stderr
    );
    assert!(watched.number("steady/time/gpu_busy_seconds") > 1.2 && watched.skips("launch-bound"));
    let gone = machine.run(&["run", "--pid", &job.id().to_string()]);
    assert!(gone.status == 2 && gone.stderr.contains("no such process"));
}

#[test]
fn a_peak_says_that_it_lacks_managed_memory() {
    let job = FakeMachine::for_jobs(1).job(&[], "init context:0 managed:4000 sleep:0.6");
    assert!(
        job.stderr.contains("not counting managed") && !job.stderr.contains("fixed"),
        "{}",
        job.stderr
    );
}
