//! The rules for a job, on figures that are given and not measured.

use gpuwhy_diagnose::Severity;
use gpuwhy_report::{Format, Report};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::support::{explain, seeded};

fn overlay(base: &mut Value, changes: Value) {
    match changes {
        Value::Object(entries) => {
            entries.into_iter().for_each(|(key, change)| overlay(&mut base[key], change))
        }
        other => *base = other,
    }
}

/// A healthy job of 100 s, with these changes.
fn evidence(changes: Value) -> Value {
    let mut job = json!({
        "command": ["train"], "ending": {"exit_status": 0}, "wall_seconds": 100.0, "cpu_cores": 8,
        "gpus": [{"index": 0, "busy_seconds": 90.0}], "gpus_watched": true, "started_cuda": true,
        "tracing": {"mode": "windows"}, "start_up": {"seconds": 5.0},
        "steady": {"seconds": 95.0, "time": {"gpu_busy_seconds": 90.0}, "traced": {"seconds": 5.0}},
    });
    overlay(&mut job, changes);
    json!({"gpus": [{"index": 0, "name": "NVIDIA L40S", "usage": {"memory_total_mib": 46000}}], "job": job})
}

fn report(changes: Value) -> Report {
    Report::new("run", vec![serde_json::from_value(evidence(changes)).unwrap()])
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

fn idle(mut host: Value) -> Value {
    host["seconds"] = json!(60.0);
    json!({"frameworks": ["torch", "python"], "steady": {"time": {"gpu_busy_seconds": 35.0}, "host": host}})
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
fn the_dearer_of_two_causes_leads() {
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
fn a_start_is_put_down_to_its_stage() {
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
    let run = explain(format!("docker run --gpus all vllm/vllm-openai\n{VLLM}"), &["--json"]);
    assert_eq!(run.alarms(), ["slow-start", "compile-cache-ephemeral"]);
    let summary = "94.0 s to start: compiling with torch.compile 58.0 s, capturing CUDA graphs 17.0 s, reading weights 14.0 s";
    assert!(
        run.says("slow-start", "summary", summary)
            && run.says("compile-cache-ephemeral", "fix", "vllm-cache:/root/.cache/vllm ")
    );

    let warm = VLLM.replace("58.00", "6.00").replace("80.00", "25.00")
        + "Directly load the compiled graph(s) for shape None from the cache";
    let run = explain(warm, &["--json"]);
    assert!(run.alarms().is_empty() && run.notes() == ["slow-start"]);
}

#[test]
fn a_kernels_name_stays_text() {
    let name = "`\u{1b}[2J<img src=x>\n# h";
    let report = report(
        json!({"command": [name], "kernels": [{"name": name, "seconds": 90.0}], "time": {"gpu_busy_seconds": 90.0}}),
    );
    assert!(!report.render(Format::Text, false).unwrap().contains("\u{1b}[2J"));
    let markdown = report.render(Format::Markdown, false).unwrap();
    assert!(
        !markdown.replace("\\<", "").contains("<img") && !markdown.contains("\n# h"),
        "{markdown}"
    );
}

fn numbers(value: &mut Value) -> Vec<&mut Value> {
    match value {
        Value::Object(entries) => entries.values_mut().flat_map(numbers).collect(),
        Value::Array(items) => items.iter_mut().flat_map(numbers).collect(),
        number => Vec::from_iter(number.is_number().then_some(number)),
    }
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn any_figures_in_a_saved_job_give_a_report(changes in prop::collection::vec((any::<prop::sample::Index>(), 0..4usize), 1..30)) {
        let full = evidence(json!({"jit": [{"misses": 1}], "kernels": [{}], "memory": {"failed_allocation": {}}}));
        let mut full = serde_json::to_value(serde_json::from_value::<gpuwhy_evidence::Evidence>(full).unwrap()).unwrap();
        for (which, size) in changes {
            let mut all = numbers(&mut full["job"]);
            let number = all.swap_remove(which.index(all.len()));
            *number = if number.is_f64() { json!([0.0, -50.0, 50.0, 1e308][size]) } else { json!([0, 1, 100, 255][size]) };
        }
        let report = Report::new("run", vec![serde_json::from_value(full).unwrap()]);
        for format in [Format::Text, Format::Markdown, Format::Json] {
            prop_assert!(report.render(format, false).unwrap().len() < 50_000);
        }
    }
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
        let urls: String =
            found.findings.iter().flat_map(|own| &own.references).map(|own| &*own.url).collect();
        assert!(
            found.findings.len() >= 4 && !urls.contains("pytorch") && !urls.contains("vllm"),
            "{urls}"
        );
        assert_eq!(urls.contains("jax.dev"), framework == "jax");
    }
}

#[test]
fn a_second_is_charged_once_and_reads_the_same_everywhere() {
    let mut evidence = evidence(json!({
        "time": {"jit_seconds": 5.749}, "jit": [{"seconds": 5.749, "misses": 1}],
        "tracing": {"cupti": "13"}, "steady": {"launch_gap_seconds": 60.0},
    }));
    for name in ["CUDA_CACHE_DISABLE", "CUDA_FORCE_PTX_JIT", "CUDA_LAUNCH_BLOCKING"] {
        evidence["environment"][name] = json!({"value": "1"});
    }
    let found = Report::new("run", vec![serde_json::from_value(evidence).unwrap()]);
    let mut costs: Vec<f64> = found.findings.iter().filter_map(|own| own.cost_seconds).collect();
    costs.sort_by(f64::total_cmp);
    assert!(found.findings.len() >= 5 && costs == [5.75, 60.0], "{costs:?}");
    let text = found.render(Format::Text, false).unwrap();
    assert!(text.contains("costs 5.8 s") && !text.contains("5.7 s"), "{text}");
}
