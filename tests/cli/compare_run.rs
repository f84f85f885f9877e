//! `compare --run`. Nothing here depends on how long a command takes.

use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::fake_job::BUILT;
use crate::fake_machine::FakeMachine;
use crate::support::*;

fn command(machine: &FakeMachine, commands: &[&str], flags: &str) -> Command {
    let mut command = machine.command(&["compare", "--json", "--ignore", "slower"]);
    command
        .args(commands.iter().flat_map(|script| ["--run", script]))
        .args(flags.split_whitespace());
    command.env("PATH", "/usr/bin:/bin").current_dir(machine.path(""));
    command
}

/// With what the commands appended to `log`.
fn compare(commands: &[&str], flags: &str) -> (Run, String) {
    let machine = FakeMachine::empty();
    let run = run(&mut command(&machine, commands, flags), b"");
    (run, std::fs::read_to_string(machine.path("log")).unwrap_or_default().replace('\n', " "))
}

fn comparison(run: &Run, key: &str) -> Value {
    run.json()["comparison"][key].take()
}

#[test]
fn commands_take_turns_after_a_warm_up() {
    let (run, log) = compare(&["echo a >> log", "echo b >> log"], "--runs 3 --fail-on warning");
    assert_eq!((run.status, log.as_str()), (0, "a b b a a b b a "), "{}", run.stderr);
    let repeats = run.json()["evidence"]["repeats"].take();
    assert!(
        repeats["first"]["wall_seconds"].is_f64() && repeats["runs"].as_array().unwrap().len() == 3
    );
}

#[test]
fn a_rate_is_read_from_either_stream_and_only_its_number_is_kept() {
    let machine = FakeMachine::empty();
    machine.write("a.log", "private 9.0it/s\rprivate 1,000 samples/s");
    machine.write("b.log", "{'private_samples_per_second': 500.0}\n");
    let run = run(&mut command(&machine, &["cat a.log >&2", "cat b.log"], "--runs 4"), b"");
    let rate = comparison(&run, "figures")[0].take();
    assert_eq!(
        json!([rate["name"], rate["sides"][1]["change_percent"], rate["sides"][1]["verdict"]]),
        json!(["samples_per_second", -50.0, "worse"])
    );
    assert!(!run.json()["evidence"].to_string().contains("private"));
}

#[test]
fn a_value_fills_its_placeholder_or_becomes_a_variable() {
    let once = "--runs 1 --warmup 0";
    assert_eq!(compare(&["echo $V >> log"], &format!("{once} --vary V=\"0,1\",2")).1, "0,1 2 ");
    let (run, log) =
        compare(&["echo {N}-${MODE} >> log"], &format!("{once} --vary N=1,2 --vary MODE=x,y;z"));
    assert_eq!(log, "1-x 1-y;z 2-x 2-y;z ");
    let baselines: Vec<Value> = comparison(&run, "sides")
        .as_array()
        .unwrap()
        .iter()
        .map(|side| side["baseline"].clone())
        .collect();
    assert_eq!(json!(baselines), json!([null, "A", null, "C"]));
    assert_eq!(
        compare(&["echo {V} >> log"], &format!("{once} --vary V=$(id),;ls")).1,
        "$(id) ;ls "
    );
}

#[test]
fn a_repeatable_difference_is_told_from_a_job_that_varies() {
    let varying = "date +%N";
    for (commands, severity, words) in [
        (["printf 'loss\\n1.0'", "printf 'loss\\n1.1'"], "warning", "each is repeatable"),
        (["echo 1", varying], "warning", "from run to run in B, and is repeatable in A"),
        ([varying, varying], "note", "from run to run in A and B"),
    ] {
        let run = compare(&commands, "--runs 4 --warmup 0").0;
        let found = run.finding("output-differs");
        assert!(
            found["severity"] == severity && run.says("output-differs", "summary", words),
            "{found}"
        );
        if commands[0].starts_with("printf") {
            assert_eq!(
                found["evidence"][1],
                json!({ "source": "line 2 of this output", "text": "1.1" })
            );
        }
    }
}

#[test]
fn a_file_left_by_another_run_is_not_taken_for_this_one_s() {
    let flags = "--runs 2 --warmup 0 --fail-on warning --output-file out";
    let differing = compare(&["echo 1 > out", "echo 2 > out"], flags).0;
    assert_eq!(
        (differing.status, differing.subjects("output-differs")),
        (1, vec!["arguments".into(), "out".into()])
    );
    let forgetful = compare(&["echo 1 > out", "true"], flags).0;
    assert!(forgetful.status == 2 && forgetful.skips_because("not every run of B wrote out"));
    assert_eq!(
        compare(&["echo 1 > out", "echo 1 > new"], &format!("{flags} --output-file new")).0.status,
        0
    );
}

#[test]
fn a_failing_command_is_reported_and_never_timed() {
    let late = "echo c >> log; [ -e once ] && { echo 'CUDA error: out of memory' >&2; exit 3; }; touch once";
    let (run, log) = compare(&["echo a >> log", "echo b >> log", late], "--runs 2");
    assert_eq!((run.status, log.as_str()), (2, "a b c b c a a b "));
    assert_eq!(comparison(&run, "sides")[2]["untimed"], "run 2 exited with status 3");
    assert_eq!(comparison(&run, "figures")[0]["sides"].as_array().unwrap().len(), 2);
    assert!(run.says("out-of-memory", "summary", "in C"));

    let (run, log) = compare(&["no-such-program | cat", "echo b >> log"], "");
    assert_eq!((run.status, log.as_str(), comparison(&run, "figures")), (2, "b ", json!([])));
    assert!(
        run.json()["evidence"]["repeats"]["failure"]["last_lines"]
            .to_string()
            .contains("not found")
    );
}

#[test]
fn verbose_logs_each_run_s_helpers_and_not_into_the_job_s_error_output() {
    let (run, _) = compare(&["true", "expr 4000 + 242 >&2; false"], "-v --runs 1 --warmup 0");
    assert_eq!(run.stderr.matches("the job ended").count(), 2, "{}", run.stderr);
    assert!(
        run.stderr.contains("NVML did not start") && !run.stderr.lines().any(|line| line == "4242")
    );
    let failure = run.json()["other_snapshots"][0]["repeats"]["failure"].take();
    assert_eq!(failure["last_lines"], json!(["4242"]));
}

#[test]
fn the_job_s_last_errors_are_shown_when_its_helper_dies() {
    // The relay copies the line in its own time, so the job waits until it is in the helper's folder.
    let job = r#"expr 4000 + 242 >&2
        folder=$(tr '\0' '\n' < /proc/$PPID/cmdline | grep -x -A1 __attempt | tail -1)
        for _ in $(seq 3000); do [ -s "$folder/errors" ] || sleep 0.01; done
        kill -9 $PPID"#;
    let (run, _) = compare(&["true", job], "--runs 1 --warmup 0");
    assert_eq!(run.status, 2);
    assert!(run.stderr.contains("helper died. 4242"), "{}", run.stderr);
}

#[test]
fn a_variable_is_shown_as_set_only_where_it_is() {
    let names = |commands: &[&str]| {
        let sides = comparison(&compare(commands, "--vary X=1,2 --runs 1").0, "sides");
        [0, 1].map(|side| sides[side]["name"].as_str().unwrap().to_owned())
    };
    assert_eq!(names(&["true", "echo {X}"]), ["true", "echo 1"]);
    assert_eq!(names(&["true"]), ["X=1 true", "X=2 true"]);
    assert_eq!(names(&["true k", "echo {X}"]), ["true [masked]1", "echo 1"]);
}

#[test]
fn masked_error_output_says_how_to_see_it() {
    let text = |flags: &[&str]| {
        let mut command = gpuwhy(&["compare", "--run", "true", "--run", "cat /no/such.csv"]);
        run(command.args(flags), b"").stdout
    };
    let (masked, whole) = (text(&[]), text(&["--identify"]));
    assert!(masked.contains("--identify") && !masked.contains("such.csv"), "{masked}");
    assert!(whole.contains("cat: /no/such.csv") && !whole.contains("--identify"), "{whole}");
}

#[test]
fn a_side_without_a_timed_run_is_not_said_to_lack_a_finding() {
    let (run, _) = compare(&["true", "echo 'CUDA error: out of memory' >&2; false"], "");
    let findings = comparison(&run, "findings");
    let found = findings
        .as_array()
        .unwrap()
        .iter()
        .find(|finding| finding["id"] == "out-of-memory")
        .unwrap();
    assert_eq!((&found["sides"], &found["unchecked"]), (&json!(["B"]), &json!(["A"])));
    let failing = "echo 'CUDA error: out of memory' >&2; false";
    let text =
        crate::support::run(&mut gpuwhy(&["compare", "--run", "true", "--run", failing]), b"");
    assert!(text.stdout.contains("out-of-memory in B; not checked in A"), "{}", text.stdout);
}

#[test]
fn wrong_requests_are_refused_before_anything_runs() {
    let many = format!("--vary N={}", (0..70).map(|n| n.to_string()).collect::<Vec<_>>().join(","));
    for (flags, cause) in [
        ("", "nothing to compare"),
        ("--vary N=1,1", "nothing to compare"),
        ("--vary n=1,2", "misspelt"),
        ("--vary SIZE=1,2", "misspelt"),
        ("--vary N=1,2 --vary N=3,4", "twice"),
        ("--vary N", "such as SIZE"),
        (&many, "more than 64"),
        ("--vary N=1,2 --runs 0", "1..=500"),
        ("--vary N=1,2 --threshold nan", "a percentage"),
        ("--vary N=1,2 --report /nonexistent/a.json", "cannot write"),
        ("--vary N=1,2 a.json", "cannot be used with"),
    ] {
        let (run, log) = compare(&["echo {N} >> log"], flags);
        assert!(
            run.status == 2 && run.stderr.contains(cause) && log.is_empty(),
            "{flags}: {}",
            run.stderr
        );
    }
}

#[test]
fn secrets_in_commands_and_values_are_masked() {
    let commands =
        ["HF_TOKEN=hunter2a true --api-key {K} --password 'a hunter2'", "echo password=hunter2b"];
    let run =
        compare(&commands, "--runs 1 --warmup 0 --vary K=hunter2c --vary MY_SECRET=hunter2d").0;
    assert!(run.stdout.contains("[masked]") && !run.stdout.contains("hunter2"), "{}", run.stdout);
}

#[test]
fn an_interruption_ends_the_job_and_keeps_the_finished_runs() {
    let machine = FakeMachine::empty();
    let stuck = "[ -e once ] && { sleep 1000 & echo $! > pid; mv pid started; wait; }; touch once";
    let mut command = command(&machine, &["true", stuck], "--warmup 0");
    let child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    eventually(|| machine.path("started").exists());
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), output.status.signal()), (Some(143), None));
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(report["comparison"]["figures"][0]["sides"][1]["runs"], 1);
    let stat =
        format!("/proc/{}/stat", std::fs::read_to_string(machine.path("started")).unwrap().trim());
    eventually(|| std::fs::read_to_string(&stat).map_or(true, |text| text.contains(") Z ")));
}

#[test]
#[ignore = "needs CUPTI's headers"]
fn memory_that_grows_with_the_size_is_told_from_a_constant() {
    let machine = FakeMachine::for_jobs(1);
    let job = |steps: &str| {
        format!("{}/job init context:0 allocate:{{SIZE}} {steps} sleep:0.7", BUILT.display())
    };
    for (extra, words) in [
        ("allocate:300", "fixed amount, whatever the input: +300"),
        ("allocate:{SIZE}", "grows with the input: +200 MiB at SIZE=200 and +800"),
    ] {
        let flags = "--runs 1 --warmup 0 --vary SIZE=800,200";
        let run = run(&mut command(&machine, &[&job(""), &job(extra)], flags), b"");
        run.assert_says("more-memory", "summary", &[words]);
    }
}

#[test]
fn ten_runs_are_made_however_little_time_is_allowed() {
    let runs = |commands: &[&str], flags| {
        comparison(&compare(commands, flags).0, "figures")[0]["sides"][1]["runs"].take()
    };
    assert_eq!(runs(&["true", "true"], "--patience 0.000001"), 10);
}
