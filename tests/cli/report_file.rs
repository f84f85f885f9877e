//! Where `--report` writes, and what it never replaces.

use crate::support::*;
use crate::toolkit::Folder;

const LOG: &str = "CUDA error: out of memory\n";

fn with_logs() -> Folder {
    Folder::with(&[("dmesg.txt", LOG), ("smi.txt", LOG), ("config.json", "{\"schema\": 1}\n")])
}

#[test]
fn a_stream_is_appended_to() {
    for name in ["/dev/stdout", "-", "/dev/fd/3", "/proc/self/fd/1", "link"] {
        let output = with_logs().output(&format!(
            "ln -s /dev/stdout link; echo earlier > job.out
             {{ gpuwhy run --report {name} --format json -- echo precious; echo later; }} >> job.out 3>&1
             {{ gpuwhy run --report {name} --format json -- echo precious; echo later; }} > new.out 3>&1
             sed 1d job.out; cat new.out; head -1 job.out; test ! -e ./-"
        ));
        assert_eq!(
            output.matches("precious\n{\n  \"tool\": \"gpuwhy\"").count(),
            2,
            "{name}: {output}"
        );
        assert!(
            output.matches("\n}\nlater\n").count() == 2 && output.ends_with("earlier\n"),
            "{output}"
        );
    }
    let output = with_logs().output(
        "gpuwhy run --report /dev/stderr -- sh -c 'echo precious >&2' 2> err.log; cat err.log",
    );
    assert!(
        output.starts_with("precious\n") && output.matches("In short").count() == 1,
        "{output}"
    );
    assert_eq!(explain(LOG, &["--json", "--report", "-"]).alarms(), ["out-of-memory"]);
}

#[test]
fn a_users_file_is_refused_before_the_work() {
    let folder = with_logs();
    folder.shell(
        "gpuwhy run --report a.json -- true 2> /dev/null; cp a.json b.json; cp a.json c.json
         mkdir reports; gpuwhy --report reports/1.json > /dev/null; cp reports/1.json reports/2.json
         cat a.json a.json > history.json; gpuwhy > log.txt; echo '# gpuwhy notes' > notes.md
         gpuwhy --report locked.md > /dev/null; chmod 444 locked.md; ln -s dmesg.txt link.txt
         ln a.json hard.html; ln -s \"$PWD/new.md\" ../dangling
         gpuwhy explain smi.txt --report own.json > /dev/null || :",
    );
    let before = folder.tree("");
    for (command, status, cause) in [
        ("explain --report *.txt", 2, "dmesg.txt"),
        ("explain smi.txt --report link.txt", 2, "not marked as a report"),
        ("explain - --report smi.txt < smi.txt", 2, "reads or writes"),
        ("explain - --report own.json < own.json", 2, "reads or writes"),
        ("explain --report a.json b.json", 2, "saved report of `gpuwhy run`"),
        ("compare --report a.json b.json c.json", 2, "saved report of `gpuwhy run`"),
        ("fleet --report reports/*.json", 2, "saved report of `gpuwhy check`"),
        ("run --report config.json -- touch started config.json", 125, "not marked as a report"),
        ("run --report history.json -- touch started", 125, "not marked as a report"),
        ("run --report new.json --output-file ./new.json -- touch started", 125, "reads or writes"),
        ("run --report /dev/stdin -- touch started < smi.txt", 125, "only for reading"),
        ("blas run --report smi.txt -- touch started", 125, "not marked as a report"),
        ("--report new.md --report log.txt", 2, "not marked as a report"),
        ("--report new.md check --report ./new.md", 2, "are the same file"),
        ("--report - --report /dev/stdout", 2, "are the same file"),
        ("rules --report new.md --report reports/../new.md", 2, "are the same file"),
        ("run --report a.json --report hard.html -- touch started", 125, "are the same file"),
        ("run --report a.json --report /dev/fd/3 -- touch started 3>> a.json", 125, "same file"),
        ("run --report new.md --report ../dangling -- touch started", 125, "are the same file"),
        ("run --report r.md --report new.md --record new.md -- true", 125, "reads or writes"),
        ("run --report new.md --record ../dangling -- touch started", 125, "reads or writes"),
        ("--report log.txt", 2, "not marked as a report"),
        ("--report locked.md", 2, "read-only"),
        ("--report reports", 2, "folder"),
        ("rules --report notes.md", 2, "not marked as a report"),
        ("schema --report config.json", 2, "not marked as a report"),
    ] {
        let output = folder.output(&format!("gpuwhy {command} 2>&1 || echo $?"));
        assert!(
            output.contains(cause) && output.ends_with(&format!("\n{status}\n")),
            "{command}: {output}"
        );
        assert_eq!(folder.tree(""), before, "{command}");
    }
}

#[test]
fn a_file_that_appears_meanwhile_stays_and_the_report_goes_beside_it() {
    for (job, name, beside, kept) in [
        ("sh -c 'echo 0.9 > r.json'", "r.json", "r.gpuwhy.json", "0.9\n"),
        ("sh -c 'echo a > r.log; echo b > r.gpuwhy.log'", "r.log", "r.gpuwhy-2.log", "a\n"),
        ("echo precious > out.txt", "out.txt", "out.gpuwhy.txt", "precious\n"),
        ("touch done", "done", "done.gpuwhy", ""),
    ] {
        let folder = with_logs();
        let output = folder.output(&format!("gpuwhy run --report {name} 2>&1 -- {job}"));
        assert!(output.contains(&format!("the report is in {beside}")), "{output}");
        assert!(folder.read(name) == kept.as_bytes() && folder.read(beside).len() > 100);
    }
    let output = with_logs().output(
        "exec 2> /dev/null; gpuwhy run --report r.txt -- true
         gpuwhy run --report r.txt -- sh -c 'echo precious >> r.txt'; tail -1 r.txt",
    );
    assert_eq!(output, "precious\n");
}

#[test]
fn every_format_replaces_an_earlier_report_and_keeps_the_mode_and_owner() {
    let folder = with_logs();
    folder.shell("gpuwhy compare smi.txt smi.txt --report both.json > /dev/null");
    let commands =
        ["", "explain smi.txt", "explain both.json", "cache status", "run true", "rules xid-error"];
    for (command, extension) in commands
        .iter()
        .flat_map(|command| ["txt", "json", "md", "html", "prom"].map(|end| (command, end)))
    {
        let output = folder.output(&format!(
            "write() {{ gpuwhy --fail-on never --report r.{extension} {command} > /dev/null 2> errors || :; }}
             rm -f r.*; : > r.{extension}; chmod 664 r.{extension}; chown 1234:1234 r.{extension} 2> /dev/null || :
             umask 077; stat -c %a:%u:%g r.*; write; ln r.{extension} old; write; stat -c %a:%u:%g r.*
             test ! r.{extension} -ef old; test -s old; rm old"
        ));
        let lines: Vec<&str> = output.lines().collect();
        assert!(lines.len() == 2 && lines[0] == lines[1], "{command} {extension}: {output}");
    }
}

#[test]
fn each_of_several_files_gets_its_own_format() {
    for command in ["explain smi.txt", "cache status", "run true", "rules xid-error"] {
        let (folder, (name, rest)) = (with_logs(), command.split_once(' ').unwrap());
        let files = ["r.md", "r.json", "r.html", "r.txt"];
        folder.shell(&format!(
            "exec > /dev/null 2>&1
             gpuwhy --fail-on never --report r.md {name} --report r.json --report r.html --report r.txt {rest} || :"
        ));
        for (file, start) in files.into_iter().zip(["#", "{[", "<", "R"]) {
            assert!(start.as_bytes().contains(&folder.read(file)[0]), "{command}: {file}");
        }
    }
}

#[test]
fn a_file_that_cannot_be_written_does_not_lose_the_others() {
    let folder = with_logs();
    let output = folder.output(
        "mkdir gone; gpuwhy run --report gone/a.md --report r.json --report gone/b.md 2>&1 -- rmdir gone
         gpuwhy explain smi.txt --report /dev/full --report r.html 2>&1 || echo $?",
    );
    for name in ["gone/a.md", "gone/b.md", "/dev/full"] {
        assert!(output.contains(&format!("cannot write {name}")), "{output}");
    }
    assert!(output.ends_with("\n2\n"), "{output}");
    assert!(folder.read("r.json").len() > 100 && folder.read("r.html").len() > 100);
}

#[test]
fn reports_of_the_first_release_are_replaced() {
    let metrics =
        "# HELP gpuwhy_findings How many findings there are.\n# TYPE gpuwhy_findings gauge\n";
    let old = [("a.json", include_str!("../fixtures/check-report-1.json")), ("a.prom", metrics)];
    let folder = Folder::with(&old);
    for (name, contents) in old {
        let run = folder.run(&format!("check --report {name}"));
        assert!(run.status == 0 && folder.read(name) != contents.as_bytes(), "{}", run.stderr);
    }
}

#[test]
fn the_job_runs_and_its_status_comes_through_when_gpuwhy_can_write_nothing() {
    for command in ["run", "blas run"] {
        let folder = with_logs();
        folder.shell(&format!(
            "gpuwhy {command} --report r.json -- true 2> /dev/null; rm -rf ../home/.cache"
        ));
        let before = folder.tree("");
        let output = folder.output(&format!(
            "ulimit -f 1; gpuwhy {command} --report r.json -- sh -c 'echo ran; exit 7' 2>&1 || echo $?"
        ));
        assert!(
            output.contains("ran\n") && output.contains("too large") && output.ends_with("\n7\n"),
            "{output}"
        );
        assert!(folder.tree("") == before && folder.output("ls -A ../tmp").is_empty());
        let output = folder.output(&format!(
            "ulimit -f 1; gpuwhy {command} -- head -c 9999 /dev/zero > big 2> /dev/null || echo $?"
        ));
        assert_eq!(output, "153\n", "the job itself still meets the limit");
    }
    let output =
        with_logs().output("ulimit -f 1; gpuwhy compare --run true --run : 2>&1 || echo $?");
    assert!(
        output.contains("too large") && output.contains("TMPDIR") && output.ends_with("\n2\n"),
        "{output}"
    );
}

#[test]
fn a_real_time_signal_reaches_the_job_once() {
    for target in ["0", "$PPID"] {
        // The sleep leaves time for a second copy, which must not come. There is no event to wait
        // for.
        let job = format!(
            "trap 'echo got' RTMIN+1; kill -RTMIN+1 {target}; sleep 0.5 & wait; wait; exit 3"
        );
        let mut command = gpuwhy(&["run", "--", "/bin/bash", "-c", &job]);
        let run = run(std::os::unix::process::CommandExt::process_group(&mut command, 0), b"");
        assert_eq!((run.status, &*run.stdout), (3, "got\n"), "{}", run.stderr);
    }
}

#[test]
fn metrics_that_somebody_has_added_to_are_refused() {
    let folder = with_logs();
    folder.shell("gpuwhy run --report m.prom -- true; echo 'my_metric 1' >> m.prom");
    assert_eq!(folder.run("run --report m.prom -- true").status, 125);
}
