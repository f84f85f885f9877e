//! The rules for a profiled job, on numbers that are given and not measured.

use serde_json::{Value, json};

use super::{explain, from_json, idle, job_json, overlay};
use crate::{Diagnosis, Severity, diagnose};

fn report(changes: Value) -> Diagnosis {
    diagnose(&from_json(job_json(changes)))
}

/// Each alarm as `id: summary Fix: fix`.
fn alarms(changes: Value) -> Vec<String> {
    let findings =
        report(changes).findings.into_iter().filter(|found| found.severity > Severity::Note);
    findings.map(|found| format!("{}: {} Fix: {}", found.id, found.summary, found.fix)).collect()
}

#[track_caller]
fn assert_only(changes: Value, phrases: &[&str]) {
    let found = alarms(changes);
    assert!(
        found.len() == 1 && phrases.iter().all(|phrase| found[0].contains(phrase)),
        "{found:?}"
    );
}

#[test]
fn each_kind_of_cpu_limit_has_its_own_advice() {
    let one = json!({"cpu_cores": 1.0, "runnable_threads": 1.0, "main_cpu_share": 1.0});
    assert_only(idle(one), &["cpu-bound", "about 60.0 s", "one thread", "num_workers=8"]);
    let workers = json!({"cpu_cores": 2.1, "runnable_threads": 2.0, "worker_cpu_share": 1.0, "busy_workers": 2.0});
    assert_only(idle(workers), &["2 worker processes", "towards 8"]);
    let all = json!({"cpu_cores": 7.8, "runnable_threads": 30.0, "worker_cpu_share": 0.3});
    assert_only(idle(all), &["all 8 of its cores", "OMP_NUM_THREADS=1"]);
    let starved = json!({"cpu_cores": 0.3, "runnable_threads": 1.0, "main_cpu_share": 0.2});
    assert_only(idle(starved), &["other programs"]);
}

#[test]
fn the_costlier_of_two_causes_comes_first() {
    for (io, first) in [(0.7, "io-bound"), (0.3, "cpu-bound")] {
        let found = alarms(idle(
            json!({"io_wait_share": io, "main_cpu_share": 1.0 - io, "cpu_cores": 0.5}),
        ));
        assert!(found[0].starts_with(first), "{found:?}");
    }
}

#[test]
fn small_losses_idle_servers_and_usual_starts_are_no_alarm() {
    let mut server = idle(json!({}));
    overlay(&mut server, json!({"is_server": true, "still_running": true, "ending": null}));
    assert_only(server.clone(), &["gpu-idle"]);
    overlay(
        &mut server,
        json!({"steady": {"pause_seconds": 55.0}, "start_up": {"host": {"seconds": 60.0}}}),
    );
    let mut polling = server.clone();
    overlay(&mut polling, json!({"steady": {"host": {"main_cpu_share": 1.0, "cpu_cores": 1.0}}}));
    for changes in [
        json!({}),
        json!({"steady": {"launch_gap_seconds": 20.0}}),
        json!({"wall_seconds": 25.0, "start_up": {"importing_seconds": 18.0}}),
        json!({"wall_seconds": 36000.0, "start_up": {"compiling_seconds": 120.0}}),
        json!({"time": {"jit_seconds": 0.12}, "jit": [{"seconds": 0.12, "misses": 1}]}),
        idle(json!({"terminal_share": 1.0})),
        server,
        polling,
    ] {
        assert_eq!(alarms(changes.clone()), [""; 0], "{changes}");
    }
}

#[test]
fn a_slow_start_names_its_stage() {
    let weights = json!({"weight_files": ["/nfs/m.safetensors"], "frameworks": ["vllm", "torch"], "start_up": {"reading_weights_seconds": 40.0}});
    assert_only(weights, &["slow-start: reading weights took about 40.0 s", "runai_streamer"]);
    assert_only(json!({"start_up": {"importing_seconds": 45.0}}), &["imports", "importtime"]);
    assert_only(json!({"steady": {"compiling_seconds": 45.0}}), &["after the job had got going"]);
}

#[test]
fn waiting_in_nccl_is_not_work() {
    let gpus = |waiting: f64| json!({"gpus": [{"index": 0, "busy_seconds": 94.0, "collective_seconds": 4.0}, {"index": 1, "busy_seconds": 94.0, "collective_seconds": waiting}]});
    assert_only(gpus(70.0), &["gpu-imbalance", "GPU 1 for 25%"]);
    assert!(alarms(gpus(10.0)).is_empty());
    let waiting = json!({"busy_seconds": 94.0, "collective_seconds": 80.0});
    assert_only(json!({"gpus": [waiting, waiting]}), &["communication-bound", "80.0 s"]);
}

#[test]
fn sharing_explains_what_looks_like_a_slow_cpu_and_comes_before_the_memory_error() {
    let mut changes = idle(json!({"cpu_cores": 1.0, "main_cpu_share": 1.0}));
    changes["gpus"] = json!([{"index": 0, "busy_seconds": 35.0, "others_seconds": 58.0, "other_processes": [{"pid": 5}]}]);
    assert_only(changes, &["gpu-shared"]);
    let found = alarms(json!({
        "ending": {"exit_status": 1}, "memory": {"failed_allocation": {"bytes": 1024, "at_seconds": 99.0}},
        "gpus": [{"index": 0, "others_memory_mib": 40000}],
    }));
    assert!(
        found[0].starts_with("gpu-shared") && found[1].starts_with("out-of-memory"),
        "{found:?}"
    );
}

#[test]
fn a_kill_for_host_memory_is_not_blamed_on_the_gpu() {
    assert_only(
        json!({"ending": {"exit_status": 137}, "memory": {"host_oom_kills": 1}}),
        &["out-of-memory", "host memory"],
    );
}

const VLLM: &str = "\
(Worker_TP0 pid=7) INFO 05-06 20:59:57 [default_loader.py:384] Loading weights took 12.50 seconds
(Worker_TP1 pid=8) INFO 05-06 20:59:59 [gpu_model_runner.py:4879] Model loading took 12.66 GiB memory and 14.000000 seconds
(Worker_TP0 pid=7) INFO 05-06 21:00:16 [backends.py:1069] Using cache directory: /root/.cache/vllm/torch_compile_cache/7b98/rank_0_0/backbone for vLLM's torch.compile
(Worker_TP0 pid=7) INFO 05-06 21:01:16 [monitor.py:33] torch.compile takes 58.00 s in total
(Worker_TP0 pid=7) INFO 05-06 21:01:35 [gpu_model_runner.py:1608] Graph capturing finished in 17 secs, took 0.48 GiB
INFO 05-06 21:01:35 [core.py:162] init engine (profile, create kv cache, warmup model) took 80.00 seconds
";

#[test]
fn vllms_timings_add_up_once_and_name_the_cache() {
    let found = explain(format!("docker run --gpus all vllm/vllm-openai\n{VLLM}"));
    assert_eq!(found.alarms(), ["slow-start", "compile-cache-ephemeral"]);
    let summary = "94.0 s to start: compiling with torch.compile 58.0 s, capturing CUDA graphs 17.0 s, reading weights 14.0 s";
    assert!(
        found.says("slow-start", "summary", summary)
            && found.says("compile-cache-ephemeral", "fix", "vllm-cache:/root/.cache/vllm ")
    );

    let warm = VLLM.replace("58.00", "6.00").replace("80.00", "25.00")
        + "Directly load the compiled graph(s) for shape None from the cache";
    let found = explain(warm);
    assert!(found.alarms().is_empty() && found.notes() == ["slow-start"]);
}

#[test]
fn launch_bound_goes_by_the_kernels_alone() {
    let with_kernels_of = |microseconds: f64| {
        let traced = json!({"kernels": 1000, "kernel_seconds": microseconds / 1e3, "copies": 4000, "copy_seconds": 0.001});
        json!({"steady": {"time": {"gpu_busy_seconds": 35.0}, "launch_gap_seconds": 60.0, "traced": traced}})
    };
    assert_only(with_kernels_of(22.0), &["launch-bound", "last only 22 µs"]);
    assert_only(with_kernels_of(67.0), &["cpu-bound", "about 60.0 s", "kernels of 67 µs"]);
    let mut mixed = with_kernels_of(67.0);
    mixed["kernels"] = json!([{"name": "long", "seconds": 30.0, "mean_microseconds": 6403.0, "traced_launches": 10}]);
    assert_only(mixed, &["launch-bound", "nearly all of its kernels are short, 3.0 µs"]);
}

#[test]
fn a_fix_for_one_framework_cites_no_other() {
    let busy =
        json!({"seconds": 60.0, "cpu_cores": 1.0, "main_cpu_share": 0.5, "io_wait_share": 0.5});
    for framework in ["jax", "tensorflow", "cupy"] {
        let found = report(json!({
            "frameworks": [framework, "python"], "start_up": {"seconds": 30.0, "compiling_seconds": 25.0},
            "steady": {"host": busy, "launch_gap_seconds": 30.0},
        }));
        let urls: String = found
            .findings
            .iter()
            .flat_map(|finding| &finding.references)
            .map(|source| &*source.url)
            .collect();
        assert!(
            found.findings.len() >= 4 && !urls.contains("pytorch") && !urls.contains("vllm"),
            "{urls}"
        );
        assert_eq!(urls.contains("jax.dev"), framework == "jax");
    }
}
