//! The recipes of examples/health. None may take a healthy node out of service.

use std::process::Command;

use crate::fake_cluster::Cluster;
use crate::fake_machine::FakeMachine;
use crate::support::*;

const RECIPES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/health");

fn node() -> FakeMachine {
    let machine = FakeMachine::with_gpus(1).with("GPUWHY", env!("CARGO_BIN_EXE_gpuwhy"));
    machine.with("GPUWHY_BOOT_SECONDS", "0").with("GPUWHY_RETRY_SECONDS", "0")
}

fn broken() -> FakeMachine {
    node().with("FAKE_ECC", "2")
}

/// Its GPU fell off the bus a minute ago, and has been reset.
fn recovered() -> FakeMachine {
    let machine = node();
    machine.write(
        "dev/kmsg",
        "3,1,199940000000,-;NVRM: Xid (PCI:0000:04:00): 79, GPU has fallen off the bus.\n",
    );
    machine
}

#[test]
fn the_plug_in_fails_only_for_a_listed_fault_that_is_present_now() {
    assert_eq!(recovered().check().status, 1);
    for (machine, status, words) in [
        (node().with("CUDA_VISIBLE_DEVICES", ""), 0, "no fault"),
        (recovered(), 0, "no fault"),
        (node().with("FAKE_THROTTLE", "0x80").with("FAKE_MHZ", "300"), 0, "no fault"),
        (broken(), 1, "gpuwhy: ecc-errors\n"),
        (node().with("FAKE_CUDA_STATUS", "802"), 1, "fabric-manager-not-ready"),
        (node().with("FAKE_NVML_STATUS", "15"), 1, "xid-error"),
        (broken().with("GPUWHY_BOOT_SECONDS", "999999999"), 2, "just booted"),
        (broken().with("GPUWHY", "/nonexistent"), 2, "could not be made"),
        (node().with("GPUWHY", "/bin/false"), 2, "could not be made"),
        (broken().with("GPUWHY_TEXTFILE", "/nonexistent/a.prom"), 1, "ecc-errors"),
    ] {
        let run = run(
            Command::new(format!("{RECIPES}/gpuwhy-health")).env_clear().envs(machine.variables()),
            b"",
        );
        assert!(
            run.status == status && run.stdout.contains(words) && run.stdout.lines().count() == 1,
            "{words}: {}",
            run.stdout
        );
    }
    let writing = node().with_path("GPUWHY_TEXTFILE", "a.prom");
    run(Command::new(format!("{RECIPES}/gpuwhy-health")).envs(writing.variables()), b"");
    assert!(std::fs::read_to_string(writing.path("a.prom")).unwrap().contains("gpuwhy_gpus{"));
    let settings: serde_json::Value =
        serde_json::from_str(include_str!("../../examples/health/node-problem-detector.json"))
            .unwrap();
    assert_eq!(settings["rules"][0]["condition"], settings["conditions"][0]["type"]);
}

fn cluster(setting: &str, recipe: &str) -> Cluster {
    let machines = vec![
        ("broken", broken()),
        ("recovered", recovered()),
        ("unknown", broken().with("GPUWHY", "/nonexistent")),
    ];
    let program = format!("{RECIPES}/{recipe}; status=$?; echo > $TMPDIR/ran; exit $status");
    Cluster::start(machines, &[(setting, &program)])
}

fn only_the_broken_node_is_drained(cluster: &Cluster) {
    eventually(|| cluster.machines.values().all(|node| node.path("tmp/ran").exists()));
    eventually(|| cluster.states() == ["drained", "idle", "idle"]);
}

#[test]
#[ignore = "needs Slurm"]
fn slurm_s_health_check_drains_only_the_broken_node() {
    let cluster = cluster("HealthCheckProgram", "slurm-health-check");
    only_the_broken_node_is_drained(&cluster);
    assert_eq!(cluster.slurm("sinfo -h -N -n broken -o %E"), "gpuwhy: ecc-errors\n");
}

#[test]
#[ignore = "needs Slurm"]
fn slurm_s_prolog_keeps_a_job_off_only_the_broken_node() {
    let cluster = cluster("Prolog", "slurm-prolog");
    let ran =
        cluster.slurm("for n in broken recovered unknown; do srun -w $n echo $n & done; wait");
    assert!(!ran.contains("broken") && ran.lines().count() == 2, "{ran}");
    only_the_broken_node_is_drained(&cluster);
}
