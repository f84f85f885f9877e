//! `fleet --slurm` on a real Slurm, whose nodes have the mock driver.

use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};

use crate::fake_cluster::Cluster;
use crate::fake_machine::FakeMachine;
use crate::fake_server::server;
use crate::support::*;

const GPUWHY: &str = env!("CARGO_BIN_EXE_gpuwhy");

fn healthy() -> FakeMachine {
    FakeMachine::with_gpus(1)
}

/// A program to use as `--node-gpuwhy`, which on some nodes does something else first.
fn wrapper(cluster: &Cluster, cases: &str) -> String {
    cluster.folder.write(
        "wrapper",
        format!("#!/bin/sh\ncase $SLURMD_NODENAME in {cases} esac\nexec {GPUWHY} \"$@\"\n"),
    );
    std::fs::set_permissions(cluster.folder.path("wrapper"), PermissionsExt::from_mode(0o755))
        .unwrap();
    format!("--node-gpuwhy {}", cluster.folder.text("wrapper"))
}

#[test]
#[ignore = "needs Slurm"]
fn the_node_with_another_driver_and_the_stopped_one_are_both_named() {
    let odd = healthy().with_driver("550.144.03");
    let mut cluster = Cluster::start(
        vec![("gpu1", healthy()), ("gpu2", healthy()), ("gpu3", odd), ("gpu4", healthy())],
        &[],
    );
    cluster.stop("gpu4");
    // It sends itself to each node, and a debug build is large.
    let small = cluster.folder.text("gpuwhy");
    cluster.slurm(&format!("strip -o {small} {GPUWHY}"));
    let run = run(cluster.command(&small).args(["fleet", "--slurm", "--json"]), b"");
    assert_eq!(
        (run.status, run.alarms()),
        (1, vec!["odd-node".into(), "node-unreachable".into()]),
        "{}",
        run.stdout
    );
    run.assert_says(
        "odd-node",
        "summary",
        &["gpu3 has driver 550.144.03, where 2 others have 570.86.15"],
    );
    assert_eq!([run.subjects("odd-node"), run.subjects("node-unreachable")], [["gpu3"], ["gpu4"]]);
    for machine in cluster.machines.values() {
        assert_eq!(
            std::fs::read_dir(machine.path("tmp")).unwrap().count(),
            1,
            "a copy was left behind"
        );
    }
}

#[test]
#[ignore = "needs Slurm"]
fn each_reason_for_a_missing_report_is_told_apart() {
    let names = ["busy", "down", "drained", "fine", "hangs", "invalid"];
    let cluster = Cluster::start(names.map(|name| (name, healthy())).into(), &[]);
    cluster.slurm("scontrol update NodeName=down State=DOWN Reason=smoke; scontrol update NodeName=drained State=DRAIN Reason=repair");
    cluster.slurm("salloc --no-shell -w busy");
    let program = wrapper(
        &cluster,
        "hangs) touch $TMPDIR/began; exec sleep 1000;; invalid) echo '{\"a\": oops'; echo Bus error >&2; exit 1;;",
    );

    let found = run(&mut cluster.fleet(&format!("{program} -- -x hangs,busy")), b"");
    assert_eq!(found.subjects("node-unreachable"), ["down", "invalid"], "{}", found.stdout);
    let evidence = found.finding("node-unreachable")["evidence"].to_string();
    assert!(evidence.contains("smoke") && evidence.contains("Bus error"), "{evidence}");
    assert!(found.skips("drained") && found.skips_because("repair"));
    assert_eq!(found.json()["fleet"]["groups"][0]["nodes"], serde_json::json!(["fine"]));

    let refused =
        run(&mut cluster.fleet(&format!("{program} -- -w fine --constraint=nothing")), b"");
    assert!(
        refused.status == 2
            && refused.alarms().is_empty()
            && refused.skips_because("Invalid feature"),
        "{}",
        refused.stdout
    );

    // With one at a time, the first has answered when the second begins.
    let child = cluster
        .fleet(&format!("{program} --parallel 1 -- -w fine,hangs,invalid"))
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    eventually(|| cluster.machines["hangs"].path("tmp/began").exists());
    kill_process(Pid::from_child(&child), Signal::INT).unwrap();
    let output = child.wait_with_output().unwrap();
    let cut = Run {
        status: output.status.code().unwrap(),
        stdout: String::from_utf8(output.stdout).unwrap(),
        stderr: String::new(),
    };
    assert!(
        cut.status == 130 && cut.alarms().is_empty() && cut.skips("hangs,invalid"),
        "{}",
        cut.stdout
    );
    assert_eq!(cut.json()["fleet"]["groups"][0]["nodes"], serde_json::json!(["fine"]));

    let mistyped = run(&mut cluster.fleet("--node-gpuwhy /nowhere/gpuwhy -- -w fine"), b"");
    assert!(mistyped.status == 2 && mistyped.alarms().is_empty(), "{}", mistyped.stdout);
    assert!(mistyped.skips_because("was not found there") && mistyped.skips_because("/nowhere"));

    let cut = cluster.slurm(&format!("srun --label -w fine {GPUWHY} fleet --this-node=fine"));
    let joined = crate::fleet::fleet(&cut, &["--json"]);
    assert!(cut.lines().count() > 2 && joined.alarms().is_empty(), "{cut}");
    assert_eq!(joined.json()["fleet"]["groups"][0]["nodes"], serde_json::json!(["fine"]));

    let labelled = run(&mut cluster.fleet("-- --label"), b"");
    assert!(labelled.status == 2 && labelled.stderr.contains("--label cannot be used"));
    cluster.folder.write("hosts", "fine\nabsent # gone\n");
    cluster.slurm("scontrol create PartitionName=closed Nodes=fine MaxTime=1 AllowGroups=nogroup");
    let mut listed = cluster.fleet(&format!("{program} -- -w ./hosts"));
    let listed = run(listed.env("SLURM_LABELIO", "1").env("SINFO_PARTITION", "none"), b"");
    assert!(listed.status == 0 && listed.skips("absent"), "{}{}", listed.stdout, listed.stderr);

    let queued = run(&mut cluster.fleet(&format!("{program} --wait 1 -- -w busy")), b"");
    assert!(
        queued.alarms().is_empty() && queued.skips_because("still waiting in the queue"),
        "{}",
        queued.stdout
    );

    let late = run(&mut cluster.fleet(&format!("{program} --deadline 1 -- -w hangs")), b"");
    late.assert_says("node-unreachable", "summary", &["hangs gave no report", "within 1 s"]);
    eventually(|| cluster.slurm("squeue -h -o %N").trim() == "busy");
}

#[test]
#[ignore = "needs Slurm"]
fn inside_an_allocation_its_own_nodes_are_probed() {
    let machines = vec![
        ("n1", server(1, "")),
        ("n2", server(1, "slow-gpu 0")),
        ("n3", server(1, "")),
        ("other", FakeMachine::empty()),
    ];
    let cluster = Cluster::start(machines, &[]);
    let stdout = cluster.slurm(&format!(
        "salloc -w n[1-3] --gres=gpu:1 {GPUWHY} fleet --slurm --probe --json --node-gpuwhy {GPUWHY}"
    ));
    let run = Run { status: 0, stdout, stderr: String::new() };
    assert_eq!(run.json()["fleet"]["groups"][0]["nodes"], serde_json::json!(["n1", "n2", "n3"]));
    run.assert_says("odd-node", "summary", &["n2 has", "FP32"]);

    for request in ["--gpus=2", "--gpus-per-node=1", "-n2 --gpus-per-task=1"] {
        let program = wrapper(&cluster, "*) [ $SLURM_STEP_GPUS = 0 ] || exit;;");
        let stdout = cluster.slurm(&format!(
            "salloc -w n1,n3 -N2 {request} {GPUWHY} fleet --slurm --json {program}"
        ));
        let run = Run { status: 0, stdout, stderr: String::new() };
        assert_eq!(
            run.json()["fleet"]["groups"][0]["nodes"],
            serde_json::json!(["n1", "n3"]),
            "{request}"
        );
    }

    let outside = crate::support::run(
        &mut cluster.fleet(&format!("--node-gpuwhy {GPUWHY} -- -w other")),
        b"",
    );
    outside.assert_says("odd-node", "summary", &["other has 0 GPUs, where Slurm lists 1"]);
}

/// Root sees every partition, and this Slurm is too old for `SRUN_OUTPUT`, so two scripts mock it.
#[test]
fn hidden_nodes_are_checked_and_no_variable_takes_their_answers() {
    let sinfo = "#!/bin/sh\ncase $* in *--all*) echo 'n1|secret|up|idle|gpu:1|none';; esac";
    let srun = "#!/bin/sh\nwhile [ $1 != /bin/sh ]; do shift; done\nexec \"$@\" > ${SRUN_OUTPUT:-/dev/stdout}";
    let folder = crate::toolkit::Folder::on(healthy(), &[("sinfo", sinfo), ("srun", srun)]);
    folder.shell("chmod +x sinfo srun");
    let folder = folder.and("PATH", ".").and("SRUN_OUTPUT", "/dev/null");
    for choice in ["", " -- -p secret"] {
        let run = folder.run(&format!("fleet --slurm --json --node-gpuwhy {GPUWHY}{choice}"));
        assert_eq!(
            run.json()["fleet"]["groups"][0]["nodes"],
            serde_json::json!(["n1"]),
            "{}",
            run.stdout
        );
    }
}

#[test]
fn without_slurm_the_cause_is_named() {
    let run = run(gpuwhy(&["fleet", "--slurm"]).env("PATH", "/nonexistent"), b"");
    assert!(run.status == 2 && run.stderr.contains("cannot run Slurm's sinfo"), "{}", run.stderr);
}
