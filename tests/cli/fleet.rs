//! `fleet` on saved reports and streams.

use std::io::Write;
use std::process::Stdio;
use std::sync::LazyLock;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::fake_machine::FakeMachine;
use crate::fake_server::server;
use crate::support::*;

static PROBED: LazyLock<Value> = LazyLock::new(|| server(2, "").probe(&[]).json());
const MEMORY: &str = "probe/gpus/0/tests/figures/memory_gb_per_second/value";
const UPLOAD: &str = "probe/gpus/0/tests/figures/pinned_upload_gb_per_second/value";

/// A healthy node's report on one line, with values put in below `evidence`.
pub fn node(name: &str, changes: &[(&str, Value)]) -> String {
    let mut report = PROBED.clone();
    report["node"] = name.into();
    changes.iter().for_each(|(path, value)| put(&mut report["evidence"], path, value));
    format!("{report}\n")
}

fn scaled(path: &'static str, factor: f64) -> (&'static str, Value) {
    (
        path,
        json!(PROBED["evidence"].pointer(&format!("/{path}")).unwrap().as_f64().unwrap() * factor),
    )
}

fn nodes(numbers: std::ops::Range<u32>, changes: &[(&str, Value)]) -> String {
    numbers.map(|number| node(&format!("gpu{number:03}"), changes)).collect()
}

fn older_driver() -> [(&'static str, Value); 1] {
    [("driver", json!({ "version": { "value": "550.144.03" } }))]
}

pub fn fleet(stream: &str, flags: &[&str]) -> Run {
    run(gpuwhy(&["fleet", "-"]).args(flags), stream.as_bytes())
}

fn strict_fleet(stream: &str) -> Run {
    fleet(stream, &["--json", "--fail-on", "warning"])
}

fn answered(run: &Run) -> Value {
    run.json()["fleet"]["groups"][0]["nodes"].take()
}

#[test]
fn a_healthy_fleet_with_noise_raises_nothing() {
    let noisy = |number: u32| {
        let devices = ("environment/CUDA_VISIBLE_DEVICES", json!({ "value": number.to_string() }));
        node(
            &format!("n{number}"),
            &[scaled(MEMORY, 0.96 + f64::from(number * 7 % 9) / 100.0), devices],
        )
    };
    let run = strict_fleet(&(0..30).map(noisy).collect::<String>());
    assert_eq!((run.status, run.json()["findings"].take()), (0, json!([])));
    assert_eq!(
        run.json()["fleet"]["groups"][0]["stack"][0],
        json!({ "name": "driver", "usual": "570.86.15", "nodes": 30 })
    );
}

#[test]
fn each_kind_of_difference_names_its_node() {
    let one_gpu = json!([PROBED["evidence"]["gpus"][0]]);
    for (change, severity, words) in [
        (older_driver()[0].clone(), "warning", "driver 550.144.03, where 4 others have 570.86.15"),
        (
            ("versions/nccl", json!({ "value": "2.18.1" })),
            "warning",
            "nccl 2.18.1, where 4 others have none",
        ),
        (
            ("environment/NCCL_P2P_DISABLE", json!({ "value": "1" })),
            "warning",
            "NCCL_P2P_DISABLE 1",
        ),
        (("gpus/1/compute_mode", json!("prohibited")), "warning", "compute mode prohibited"),
        (scaled(MEMORY, 0.85), "warning", "memory bandwidth of"),
        (scaled(UPLOAD, 0.5), "warning", "pinned upload of"),
        (scaled(UPLOAD, 0.8), "note", "pinned upload of"),
        (("gpus", one_gpu), "note", "1 GPU, where 2 is usual"),
    ] {
        let usual = [("gpus/1/compute_mode", json!("default"))];
        let run =
            strict_fleet(&(nodes(0..4, &usual) + &node("odd", &[&usual[..], &[change]].concat())));
        assert!(
            run.subjects("odd-node") == ["odd"] && run.finding("odd-node")["severity"] == severity,
            "{words}"
        );
        run.assert_says("odd-node", "summary", &["odd has", words]);
    }
}

#[test]
fn other_hardware_is_another_group_and_a_lost_gpu_is_not() {
    let with = |count: usize, name: &str| {
        [(
            "gpus",
            (0..count).map(|index| json!({ "name": name, "index": index })).collect::<Value>(),
        )]
    };
    let small = [with(4, "H100"), older_driver()].concat();
    let stream = [
        nodes(0..5, &with(8, "H100")),
        nodes(5..8, &small),
        nodes(8..9, &with(7, "H100")),
        nodes(9..10, &with(8, "A100")),
    ];
    let run = strict_fleet(&stream.concat());
    assert_eq!(
        (run.alarms().len(), run.json()["fleet"]["groups"].as_array().unwrap().len()),
        (1, 3)
    );
    run.assert_says("odd-node", "summary", &["gpu008 has 7 GPUs, where 8 is usual"]);
    assert!(run.skips_because("gpu009: no other node has the same GPUs"));
}

#[test]
fn one_fault_on_many_nodes_is_one_finding_with_a_range() {
    let faulty = |number: u32| {
        let finding = json!([{ "id": "ecc-errors", "severity": "error", "summary": format!("GPU {} has errors", number % 2), "fix": format!("reset {number}") }]);
        node(&format!("gpu{number:03}"), &older_driver()).replacen(
            "\"findings\":[]",
            &format!("\"findings\":{finding}"),
            1,
        )
    };
    let stream = nodes(0..30, &[]) + &(30..50).chain([77]).map(faulty).collect::<String>();
    let run = strict_fleet(&stream);
    assert_eq!(
        (run.alarms(), run.subjects("ecc-errors").len()),
        (vec!["ecc-errors".into(), "odd-node".into()], 21)
    );
    run.assert_says("ecc-errors", "summary", &["on gpu[030-049,077], for example on gpu030"]);
    run.assert_says(
        "odd-node",
        "summary",
        &["gpu[030-049,077] (21 nodes) have driver", "ecc-errors, which 30 others have not"],
    );
    assert!(!fleet(&stream, &["--ignore", "ecc-errors"]).stdout.contains("ecc-errors"));
}

#[test]
fn of_two_nodes_either_could_be_odd() {
    let run = strict_fleet(&(node("a1", &older_driver()) + &node("b1", &[])));
    run.assert_says(
        "odd-node",
        "summary",
        &["a1 has driver 550.144.03, where b1 has 570.86.15; either could be"],
    );
}

#[test]
fn a_stream_is_read_in_every_form() {
    let all: Vec<Value> =
        ["n1", "n2"].map(|name| serde_json::from_str(&node(name, &[])).unwrap()).into();
    let (a, b) = (format!("{:#}\n", all[0]), format!("{:#}\n", all[1]));
    let pdsh = a.lines().zip(b.lines()).map(|(a, b)| format!("h1: {a}\nh2: {b}\n")).collect();
    let kubectl = all
        .iter()
        .map(|report| format!("[pod/gpuwhy-x/gpuwhy] 2026-01-01T00:00:00.1Z {report}\n"))
        .collect();
    for stream in [
        format!("{a}{b}").replace('\n', "\r\n"),
        format!("{}{}", a.trim_end(), b.trim_end()),
        format!("\u{feff}{}{}", all[0], all[1]),
        format!("Welcome!\n```json\n{a}```\nsrun: done\n{}", all[1]),
        format!("{:#}", json!(all)),
        json!(all).to_string(),
        pdsh,
        kubectl,
    ] {
        let run = strict_fleet(&stream);
        assert_eq!((run.status, answered(&run)), (0, json!(["n1", "n2"])), "{}", &stream[..80]);
    }
}

#[test]
fn nodes_that_return_garbage_or_nothing_are_unreachable() {
    let folder = FakeMachine::empty();
    let nameless = node("x", &[]).replace("\"node\":\"x\",", "");
    for (name, bytes) in [
        ("a1.json", node("n1", &[]).into_bytes()),
        ("n2.json.gz", gzip(nameless.as_bytes())),
        ("empty.json", Vec::new()),
        ("cut.json", node("n3", &[])[..900].into()),
        ("text.json", "ssh: no route to host".into()),
        ("other.json", "{\"a\": 1}".into()),
        ("README", "These are our reports.".into()),
    ] {
        folder.write(&format!("reports/{name}"), bytes);
    }
    let run = folder.run(&["fleet", "--json", &folder.text("reports"), "--expect", "n[1-4]"]);
    assert_eq!((run.status, answered(&run)), (1, json!(["n1", "n2"])));
    assert_eq!(run.subjects("node-unreachable"), ["empty", "n3", "n4", "other", "text"]);

    let pods = format!(
        "[pod/a/c] {}[pod/b/c] gpuwhy: looking at node n2\n[pod/c/c] exec format error\n",
        node("n1", &[])
    );
    assert_eq!(strict_fleet(&pods).subjects("node-unreachable"), ["n2", "pod/c/c"]);
}

#[test]
fn what_cannot_be_read_is_no_node_s_fault() {
    let newer = r#"{"schema": 2, "tool_version": "3.0.0", "findings": []}"#;
    let run = strict_fleet(&(nodes(0..2, &[]) + newer));
    assert!(
        run.status == 2 && run.alarms().is_empty() && run.stderr.contains("needs gpuwhy 3.0.0"),
        "{}",
        run.stderr
    );
    assert_eq!(answered(&run), json!(["gpu000", "gpu001"]));
    for (flags, cause) in [
        (&[][..], "holds no report"),
        (&["absent.json"], "No such file"),
        (&["--expect", "n[1-"], "such as"),
        (&["--probe"], "required"),
    ] {
        let run = fleet("hello", flags);
        assert!(run.status == 2 && run.stderr.contains(cause), "{}", run.stderr);
    }
    let no_gpu = FakeMachine::empty().check().stdout;
    assert_eq!([strict_fleet(&no_gpu).status, fleet(&no_gpu, &[]).status], [2, 0]);
}

#[test]
fn pasted_text_is_not_called_an_unreachable_node() {
    let pastes = ["examples/two-machines/fast.txt", "examples/two-machines/slow.txt"];
    for paths in [&pastes[..], &["examples/two-machines"]] {
        let run = run(gpuwhy(&["fleet"]).args(paths), b"");
        assert_eq!((run.status, run.stdout.as_str()), (2, ""));
        assert!(run.stderr.contains("`gpuwhy --report NODE.json`"), "{}", run.stderr);
    }
    let beside_a_report = fleet(&node("n1", &[]), &["--json", pastes[0]]);
    assert_eq!(beside_a_report.subjects("node-unreachable"), ["fast"]);
}

#[test]
fn a_node_s_newest_report_counts() {
    let mut old: Value = serde_json::from_str(&node("gpu000", &older_driver())).unwrap();
    old["time"] = "2020-01-01T00:00:00Z".into();
    let run = strict_fleet(&format!("{}{old}", nodes(0..3, &[])));
    assert!(run.status == 0 && run.skips_because("1 report ignored for a newer one"));
}

#[test]
fn an_endless_stream_keeps_its_reports_when_interrupted() {
    let mut child =
        gpuwhy(&["fleet", "--json"]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut input = child.stdin.take().unwrap();
    // More than a pipe holds, so that the reports have been read when this returns.
    write!(input, "{}gpuwhy: looking at node late\n{}", nodes(0..2, &[]), "\n".repeat(1 << 20))
        .unwrap();
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    let output = child.wait_with_output().unwrap();
    let run = Run {
        status: output.status.code().unwrap(),
        stdout: String::from_utf8(output.stdout).unwrap(),
        stderr: String::new(),
    };
    assert!(
        run.status == 143 && answered(&run) == json!(["gpu000", "gpu001"]) && run.skips("late"),
        "{}",
        run.stdout
    );
}

#[test]
fn shared_formats_keep_only_the_numbers_of_nodes() {
    let names =
        ["curie1.lab.org", "curie2.lab.org", "curie3.lab.org", "noether", "<i>ada lovelace7"];
    let stream = names.map(|name| node(name, &[])).concat();
    let path = [("environment/CUDA_HOME", json!({ "value": "/on/CURIE2-ib0/bastion.lab.org" }))];
    let stream = stream + &node("curie4.lab.org", &[&older_driver()[..], &path].concat());
    for format in ["markdown", "html"] {
        let page = fleet(&stream, &["--format", format]).stdout;
        assert!(
            ["curie", "CURIE", "lab.org", "noether", "lovelace"]
                .iter()
                .all(|name| !page.contains(name)),
            "{page}"
        );
        assert!(page.contains("4 has driver") && page.contains("[1-4"), "{page}");
        let named = fleet(&stream, &["--format", format, "--identify"]).stdout;
        assert!(
            named.contains("curie4.lab.org has driver")
                && !named.replace("\\<", "").contains("<i>"),
            "{named}"
        );
    }
}

#[test]
fn a_saved_fleet_opens_again() {
    let saved = include_str!("../fixtures/fleet-report-1.json");
    let stored: Value = serde_json::from_str(saved).unwrap();
    for again in [explain(saved, &["--json"]), fleet(saved, &["--json"])] {
        assert!(holds(&again.json(), &stored) && stored["fleet"].is_object());
    }
}

fn manifest(flags: &[&str]) -> Run {
    run(gpuwhy(&["fleet", "--kubernetes-manifest"]).args(flags), b"")
}

#[test]
fn the_manifest_s_command_gives_a_report_with_no_finding_about_the_pod() {
    let text = manifest(&["--probe", "--image", "example.org/gpuwhy:1"]).stdout;
    let listed = text.split("args:").nth(1).unwrap().split("env:").next().unwrap();
    let arguments: Vec<String> = listed
        .lines()
        .filter_map(|line| Some(line.trim().strip_prefix("- ")?.replace("$(NODE_NAME)", "-n 1")))
        .collect();
    let pod = server(2, "").with("KUBERNETES_SERVICE_HOST", "example.invalid");
    pod.write(".dockerenv", "");
    let mut command = pod.command(&arguments.iter().map(String::as_str).collect::<Vec<_>>());
    let mut child =
        command.stdout(std::fs::File::create(pod.path("log")).unwrap()).spawn().unwrap();
    let log = || std::fs::read_to_string(pod.path("log")).unwrap();
    eventually(|| log().ends_with("}\n"));
    assert!(child.try_wait().unwrap().is_none(), "the pod would be started again");
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(0));
    let run = strict_fleet(&log());
    assert_eq!(
        (
            run.status,
            answered(&run),
            run.json()["fleet"]["groups"][0]["figures"].as_array().unwrap().len()
        ),
        (0, json!(["-n 1"]), 10)
    );
}

#[test]
fn nothing_can_be_added_to_the_manifest_through_a_flag() {
    for flag in ["--image", "--runtime-class", "--node-label"] {
        let run = manifest(&[flag, "a=b\"\n      hostPID: true"]);
        assert!(run.status == 2 && run.stdout.is_empty());
    }
    let text = manifest(&["--gpus", "8", "--node-label", "pool=gpu"]).stdout;
    assert!(
        text.contains("nvidia.com/gpu: 8")
            && text.contains(r#"key: "pool""#)
            && !text.contains("VISIBLE")
            && !text.contains('%')
    );
}

#[test]
fn an_expected_node_is_found_under_any_of_its_names() {
    let newer = r#"{"schema": 2, "tool_version": "3.0.0", "node": "n4", "findings": []}"#;
    let stream = format!(
        "n1: {}n2: {}n3: {}{newer}\npdsh@login: n5: ssh exited with exit code 255\n[pod/a/c] exec format error\n",
        node("n1.example.org", &[]),
        node("ip-10-0-0-7", &[]),
        node("localhost", &[])
    );
    let run = fleet(&stream, &["--json", "--expect", "n[1-6]"]);
    assert_eq!(run.subjects("node-unreachable"), ["n5", "n6"]);
    assert_eq!(answered(&run), json!(["ip-10-0-0-7", "n3", "n1.example.org"]));
}

#[test]
fn lost_gpus_are_found_whatever_is_left() {
    let with = |count: usize| {
        [(
            "gpus",
            (0..count).map(|index| json!({ "name": "H100", "index": index })).collect::<Value>(),
        )]
    };
    for (usual, many, left, few) in [(8, 10, 0, 1), (8, 4, 6, 2), (2, 20, 1, 1)] {
        let stream = nodes(0..many, &with(usual))
            + &nodes(many..many + few, &with(left))
            + &node("login1", &with(0));
        let run = strict_fleet(&stream);
        assert_eq!(
            (run.alarms().len(), run.subjects("odd-node").len()),
            (1, few as usize),
            "{left} of {usual}"
        );
    }
}

#[test]
fn a_small_or_varied_group_does_not_hide_its_odd_nodes() {
    for factors in [&[1.0, 0.97, 0.8][..], &[1.0, 0.95, 0.9, 1.05, 1.1, 0.92, 1.08, 1.0, 0.5]] {
        let last = factors.len() - 1;
        let stream: String = factors
            .iter()
            .enumerate()
            .map(|(at, factor)| node(&format!("n{at}"), &[scaled(MEMORY, *factor)]))
            .collect();
        assert_eq!(strict_fleet(&stream).subjects("odd-node"), [format!("n{last}")]);
    }
    let unique_driver = |at: u32| {
        node(
            &format!("n{at}"),
            &[("driver", json!({ "version": { "value": format!("55{at}.1") } }))],
        )
    };
    assert_eq!(
        strict_fleet(&(nodes(0..4, &[]) + &(0..4).map(unique_driver).collect::<String>()))
            .alarms()
            .len(),
        4
    );
}
