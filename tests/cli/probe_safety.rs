//! What `probe` skips on a faulty or busy machine, and `--data`.

use std::os::unix::fs::symlink;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};

use crate::fake_machine::FakeMachine;
use crate::fake_server::*;
use crate::support::{eventually, explain, proc_stat};

const NOTHING: [&str; 0] = [];

fn in_use(machine: FakeMachine, user: &str) -> FakeMachine {
    machine.write("users/one", user);
    machine.with_path("FAKE_USERS", "users")
}

fn leave_a_worker(machine: &FakeMachine, pending_signals: &str) {
    machine.write("proc/77/stat", proc_stat(77, "gpuwhy-probe", "D", 100));
    machine.write("proc/77/status", format!("ShdPnd:\t{pending_signals}\n"));
}

fn journals(machine: &FakeMachine) -> Vec<std::path::PathBuf> {
    let entries = std::fs::read_dir(machine.path("var/tmp")).into_iter().flatten();
    entries.map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn without_a_gpu_it_says_so_and_exits_with_2() {
    let run = FakeMachine::empty().run(&["probe"]);
    assert!(run.status == 2 && run.stdout.contains("gpu-not-visible"), "{}", run.stdout);
    assert_eq!(run.stderr, "gpuwhy: no GPU was tested\n");
    let hidden = server(2, "").with("CUDA_VISIBLE_DEVICES", "").probe(&[]);
    assert_eq!((hidden.status, hidden.alarms()), (2, vec!["gpu-not-visible".into()]));
}

#[test]
fn a_pair_whose_acs_cannot_be_read_waits_for_root_or_for_the_flag() {
    let machine = server(2, "");
    machine.write(&format!("{}/config", port(1)), [0; 64]);
    let run = machine.probe(&[]);
    assert_eq!((run.status, run.alarms(), machine.touched("direct")), (0, vec![], vec![]));
    assert!(run.skips("p2p-corrupts") && run.skips_because("probe` settles it"));
    machine.probe(&["--risky-pairs"]);
    assert_eq!(machine.touched("direct"), ["0 1", "1 0"]);
}

#[test]
fn a_busy_gpu_is_left_alone_and_so_are_all_pairs() {
    let machine = in_use(server(3, "slow-gpu 2"), "2 4242 900 80");
    let run = machine.probe(&[]);
    assert_eq!(
        (run.status, run.alarms(), machine.touched("")),
        (0, vec![], vec!["context 0".into(), "context 1".into()])
    );
    assert!(run.skips_because("GPU 2 went untested: process 4242 is using it"));
    assert!(run.skips_because("3 pairs went untested: a fault could end a job on GPU 2"));
    let asked = machine.probe(&["--include-busy"]);
    assert_eq!((asked.alarms(), machine.touched("direct").len()), (vec![], 6));
    assert!(asked.skips_because("the speed of GPU 2 is not judged"));

    let hidden = machine.with("CUDA_VISIBLE_DEVICES", "0,1");
    assert!(
        hidden.probe(&[]).skips_because("1 pair went untested: a fault could end a job on GPU 2")
    );
    assert_eq!(hidden.touched("direct"), NOTHING);
}

#[test]
fn memory_in_use_counts_as_a_job_unless_it_is_an_idle_desktops() {
    let status =
        |faults, user| in_use(server(1, faults), user).with("FAKE_UNLISTED", "1").probe(&[]).status;
    assert_eq!(
        [status("", "0 1 900 0"), status("display", "0 1 900 2"), status("display", "0 1 900 90")],
        [2, 0, 2]
    );
    let desktop = in_use(server(3, "display 0"), "0 1 900 2").with("FAKE_UNLISTED", "1");
    let hidden = desktop.with("CUDA_VISIBLE_DEVICES", "1,2");
    hidden.probe(&[]);
    assert_eq!(hidden.touched("direct"), ["1 2", "2 1"]);
}

#[test]
fn a_job_that_starts_meanwhile_leaves_its_gpu_unjudged_and_stops_the_pairs() {
    let machine = in_use(server(2, "gpu-gets-job 0 0,slow-gpu 0"), "")
        .with_path("FAKE_NEW_USER", "users/one");
    let run = machine.probe(&[]);
    assert_eq!((run.alarms(), machine.touched("direct")), (vec![], vec![]));
    assert!(run.skips_because("the speed of GPU 0 is not judged: another process has begun"));
}

#[test]
fn a_mig_instance_is_asked_for_its_own_users_and_no_answer_counts_as_busy() {
    let run = in_use(server(1, "mig"), "0 4242 900 0").probe(&[]);
    assert!(run.status == 2 && run.skips_because("process 4242 is using it"));
    let run = server(1, "mig,no-uuid").probe(&[]);
    assert!(run.status == 2 && run.skips_because("NVML does not say whether it is in use"));
}

#[test]
fn nothing_more_is_tested_once_cuda_renumbers_the_gpus() {
    let machine = server(3, "gpu-vanishes 2 2").with_path("FAKE_VANISHED", "vanished");
    let run = machine.probe(&[]);
    assert_eq!(
        (run.subjects("probe-hung"), machine.touched("")),
        (vec!["GPU 2".into()], vec!["context 2".into()])
    );
    assert!(run.skips_because("went untested: CUDA no longer offers the same GPUs"));
}

#[test]
fn pairs_stop_after_two_errors_or_one_logged_lockup() {
    for (fault, tried, reason) in
        [("pair-fails", 2, "failed already"), ("pair-lockup", 1, "logged a lockup")]
    {
        let machine = server(6, fault);
        assert!(machine.probe(&[]).skips_because(reason));
        assert_eq!(machine.touched("direct").len(), tried);
    }
}

#[test]
fn a_worker_that_is_killed_is_no_fault_of_the_gpu() {
    let run = server(2, "gpu-oom-killed 1 1").probe(&[]);
    assert!(
        run.alarms().is_empty()
            && run.skips_because("GPU 1 went untested: the process of the tests was killed")
    );
}

#[test]
fn root_ports_that_redirect_are_a_risk_only_with_an_iommu_that_translates() {
    let machine = server(5, "").with("CUDA_VISIBLE_DEVICES", "0,4");
    [0, 4].into_iter().for_each(|gpu| machine.bridge(&root_port(gpu), ACS_ON));
    machine.probe(&[]);
    assert_eq!(machine.touched("direct"), ["0 4", "4 0"]);
    machine.write(&format!("{}/iommu_group/type", card(0)), "DMA-FQ");
    assert_eq!(
        (machine.probe(&[]).alarms(), machine.touched("direct")),
        (vec!["iommu-translates-p2p".into()], vec![])
    );
}

#[test]
fn without_nvml_it_must_be_asked_and_then_uses_cudas_numbers_by_that_name() {
    let machine = server(2, "bad-sums 0").with("FAKE_NVML_STATUS", "999");
    assert_eq!((machine.probe(&[]).status, machine.touched("context")), (2, vec![]));
    assert_eq!(machine.probe(&["--include-busy"]).subjects("gpu-corrupts"), ["CUDA device 1"]);
}

#[test]
fn only_the_visible_gpus_are_touched_and_a_mig_instance_is_not_judged() {
    let machine = server(4, "corrupts 1 3").with("CUDA_VISIBLE_DEVICES", "3,1");
    assert_eq!(machine.probe(&[]).subjects("p2p-corrupts"), ["GPU 1 and GPU 3"]);
    assert_eq!(machine.touched("context"), ["1", "3"]);
    let run = server(1, "mig,slow-link").probe(&[]);
    assert!(
        run.status == 0 && run.alarms().is_empty() && run.skips_because("only a part of a GPU")
    );
}

#[test]
fn a_full_gpu_is_skipped_and_no_finding() {
    let run = server(2, "full 1").probe(&[]);
    assert!(
        run.alarms().is_empty()
            && run.skips_because("GPU 1 went untested: there was not enough free memory")
    );
}

#[test]
fn after_a_lockup_and_a_reboot_the_pair_is_named_and_not_tried_again() {
    let machine = server(3, "pair-halts-host 0 1");
    let die = || {
        machine.command(&["probe", "--load", "0"]).stdout(Stdio::null()).status().unwrap().code()
    };
    assert_eq!((die(), die(), journals(&machine).len()), (None, None, 1));
    machine.write("proc/sys/kernel/random/boot_id", "second boot");
    machine.touched("");
    let run = machine.probe(&["--risky-pairs"]);
    assert_eq!(
        (run.status, run.alarms(), machine.touched("direct")),
        (1, vec!["probe-hung".into()], vec![])
    );
    assert!(run.says("probe-hung", "summary", "direct copies from GPU 1 to GPU 0"));
    let journal = journals(&machine).remove(0);
    assert!(run.says("probe-hung", "fix", &format!("$ rm {}", journal.display())));

    std::fs::remove_file(journal).unwrap();
    assert_eq!(machine.with("FAKE_FAULTS", "").probe(&[]).alarms(), NOTHING);
}

#[test]
fn a_stored_journal_is_understood_and_a_damaged_one_is_ignored() {
    let machine = server(2, "");
    machine.write("var/tmp/gpuwhy-probe-a", include_str!("../fixtures/probe-journal-1.json"));
    machine.write("var/tmp/gpuwhy-probe-b", [0; 512]);
    let run = machine.probe(&[]);
    assert!(run.says("probe-hung", "summary", "the tests of GPU 1"));
    assert_eq!(machine.touched("context"), ["0"]);
}

#[test]
fn a_journal_is_known_by_its_machines_name_or_by_its_gpus() {
    let mut machine = server(1, "gpu-halts-host");
    machine.command(&["probe", "--load", "0"]).stdout(Stdio::null()).status().unwrap();
    machine.write("proc/sys/kernel/random/boot_id", "second boot");
    for (name, serial, is_ours) in [("gpu-8", "1", false), ("pod", "0", true), ("gpu-7", "1", true)]
    {
        machine.write("proc/sys/kernel/hostname", name);
        machine = machine.with("FAKE_FAULTS", "").with("FAKE_SERIAL", serial);
        assert_eq!(
            (machine.probe(&[]).alarms().len(), journals(&machine).len()),
            (is_ours.into(), 1),
            "{name}"
        );
    }
}

#[test]
fn the_journal_of_a_stuck_test_survives_later_runs() {
    let machine = server(2, "");
    let entry = r#"{"format":1,"boot_id":"first boot","test":"copies","direct":true,"stuck":true}"#;
    machine.write("var/tmp/gpuwhy-probe-a", entry);
    assert!(machine.probe(&[]).says("probe-hung", "summary", "the driver got stuck while"));
    assert_eq!((journals(&machine).len(), machine.touched("direct")), (1, vec![]));

    // Its run was killed before it could say so.
    machine.write("var/tmp/gpuwhy-probe-a", entry.replace(r#","stuck":true"#, ""));
    leave_a_worker(&machine, "0000000000000100");
    machine.probe(&[]);
    assert_eq!(journals(&machine).len(), 1);
}

#[test]
fn nothing_is_tested_without_a_journal() {
    let machine = server(1, "");
    let run = machine.probe(&["--journal", "/dev/null/journal"]);
    assert!(run.status == 2 && run.stderr.contains("cannot keep a journal in /dev/null/journal"));
    assert_eq!(machine.touched(""), NOTHING);
}

#[test]
fn an_interruption_ends_the_test_and_leaves_no_journal() {
    let machine = server(2, "pair-hangs");
    let mut child =
        machine.command(&["probe", "--load", "0"]).stdout(Stdio::null()).spawn().unwrap();
    eventually(|| {
        std::fs::read_to_string(machine.path("gpu.log")).is_ok_and(|log| log.contains("direct"))
    });
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    assert_eq!((child.wait().unwrap().code(), journals(&machine)), (Some(143), vec![]));
}

#[test]
fn no_test_starts_beside_a_worker_that_cannot_be_killed() {
    let machine = server(1, "");
    leave_a_worker(&machine, "0000000000000000");
    assert_eq!((machine.probe(&[]).status, machine.touched("context").len()), (0, 1));
    leave_a_worker(&machine, "0000000000000100");
    assert!(machine.probe(&[]).says("probe-hung", "summary", "process 77"));
    assert_eq!(machine.touched(""), NOTHING);
}

#[test]
fn the_data_is_read_once_through_links_and_shared_among_the_gpus() {
    let machine = server(2, "no-peers");
    machine.write("data/a/small", [1; 1000]);
    machine.write("data/a/empty", []);
    machine.write("elsewhere/large", vec![1; (33 << 20) + 5]);
    for (target, link) in
        [("elsewhere", "data/b"), ("data", "data/a/loop"), ("gone", "data/broken")]
    {
        symlink(machine.path(target), machine.path(link)).unwrap();
    }
    let run = machine.probe(&["--data", &machine.text("data")]);
    let data = run.json()["evidence"]["probe"]["data"].take();
    assert_eq!(
        (run.status, &data["files"], &data["bytes"]),
        (0, &3.into(), &(1005 + (33 << 20)).into())
    );
    assert!(explain(&run.stdout, &["--format", "markdown"]).stdout.contains("for each of 2 GPUs"));
}

#[test]
fn data_that_cannot_be_read_is_an_error() {
    let machine = server(1, "");
    let missing = machine.probe(&["--data", "/nonexistent"]);
    assert!(missing.status == 2 && missing.stderr.contains("cannot read /nonexistent"));
    assert_eq!(machine.touched(""), NOTHING);
    machine.write("data/empty", []);
    let empty = machine.probe(&["--data", &machine.text("data")]);
    assert!(empty.status == 2 && empty.skips_because("no file with any data"));
}
