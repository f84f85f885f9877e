//! "Out of memory" that is not the GPU's: at the driver's start, or under `ulimit -v`.

use crate::fake_job::BUILT;
use crate::fake_machine::FakeMachine;

fn limited(machine: FakeMachine, soft: &str) -> FakeMachine {
    let rows = format!(
        "Max locked memory  65536  65536  bytes\nMax address space  {soft}  unlimited  bytes\n"
    );
    machine.write("proc/self/limits", rows);
    machine
}

#[test]
fn a_driver_that_cannot_start_gets_no_advice_that_the_machine_rules_out() {
    let run = FakeMachine::with_gpus(1).with("FAKE_CUDA_STATUS", "2").check();
    for ruled_out in ["ulimit", "WSL", "Sanitizer"] {
        assert!(!run.says("library-init-failed", "fix", ruled_out), "{ruled_out}");
    }
}

#[test]
fn a_huge_limit_is_not_blamed_for_the_start() {
    let machine = limited(FakeMachine::with_gpus(1), "4398046511104").with("FAKE_CUDA_STATUS", "2");
    assert_eq!(machine.check().alarms(), ["library-init-failed"]);
}

#[test]
#[ignore = "needs CUPTI's headers"]
fn a_limit_that_stops_the_driver_is_the_only_finding() {
    let machine = limited(FakeMachine::for_jobs(1), "8589934592").with("FAKE_CUDA_STATUS", "2");
    let (checked, job) = (machine.check(), machine.job(&[], "exit:1"));
    for run in [&checked, &job] {
        assert_eq!((run.alarms(), run.notes()), (vec!["address-space-limited".into()], vec![]));
        assert!(run.says("address-space-limited", "summary", "only 8 GiB"));
    }
}

#[test]
fn without_a_failure_only_a_limit_under_the_gpus_size_is_a_note() {
    for (soft, notes) in [("34359738368", 1), ("68719476736", 0), ("unlimited", 0)] {
        let run = limited(FakeMachine::with_gpus(1), soft).check();
        assert_eq!((run.alarms().len(), run.notes().len()), (0, notes), "{soft}");
    }
}

#[test]
#[ignore = "needs CUPTI's headers and prlimit"]
fn a_jobs_own_limit_is_blamed_only_for_what_the_gpu_had_room_for() {
    let alarms = |gib: u64, steps: &str| {
        let machine = FakeMachine::for_jobs(1);
        let mut command = machine.profile(&["--", "prlimit", &format!("--as={}", gib << 30)]);
        command.arg(BUILT.join("job")).args(["init", "context:0", "sleep:0.5"]);
        machine.finish(command.args(steps.split(' '))).alarms()
    };
    assert_eq!(alarms(32, "allocate:9000 refused:20000 exit:1"), ["address-space-limited"]);
    assert_eq!(alarms(512, "allocate:30000 refused:20000 exit:1"), ["out-of-memory"]);
    assert_eq!(alarms(24, "allocate:8000 refused:34000 exit:1"), ["address-space-limited"]);
    assert_eq!(alarms(4096, "allocate:1000 refused:2000 exit:1"), ["out-of-memory"]);
    assert_eq!(alarms(32, "refused:50000 exit:1"), ["out-of-memory"]);
    assert!(alarms(32, "allocate:9000").is_empty());
}
