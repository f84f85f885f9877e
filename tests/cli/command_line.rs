use crate::support::*;

const WARNING: &str = "export CUDA_CACHE_DISABLE=1";
const ERROR: &str = "CUDA error: out of memory";

#[test]
fn exit_status_follows_the_threshold() {
    for (input, flags, status) in [
        (ERROR, &[][..], 1),
        (ERROR, &["--fail-on", "never"], 0),
        (ERROR, &["--ignore", "gpu-idle,out-of-memory"], 0),
        (WARNING, &[], 0),
        (WARNING, &["--fail-on", "warning"], 1),
        ("Dear all, it is slow.", &[], 0),
        ("Dear all, it is slow.", &["--fail-on", "error"], 2),
        (ERROR, &["--format", "yaml"], 2),
    ] {
        assert_eq!(explain(input, flags).status, status, "{input} {flags:?}");
    }
}

#[test]
fn unrecognised_text_is_told_what_to_paste() {
    let text = explain("Dear all, I typed docker run and it is slow.", &[]).stdout;
    assert!(text.contains("Nothing was recognised") && text.contains("nvidia-smi -q"), "{text}");
}

#[test]
fn an_unreadable_input_is_named_with_its_cause() {
    let folder = tempfile::tempdir().unwrap();
    let noise: Vec<u8> =
        (0..4000u32).map(|n| (n.wrapping_mul(2_654_435_761) >> 24) as u8).collect();
    let whole = gzip(include_bytes!("../fixtures/pastes.txt"));
    for (name, bytes, cause) in [
        ("absent", None, "No such file"),
        ("empty", Some(&b""[..]), "empty"),
        ("blank.gz", Some(&gzip(b" \n")), "empty"),
        ("program", Some(b"\x7fELF\x02\x01"), "binary"),
        ("noise", Some(&noise), "binary"),
        ("zeros", Some(&[0; 100]), "binary"),
        ("cut.gz", Some(&whole[..whole.len() - 100]), "cut short"),
    ] {
        let file = folder.path().join(name);
        bytes.inspect(|bytes| std::fs::write(&file, bytes).unwrap());
        let run = run(gpuwhy(&["explain", "--json", EXAMPLE]).arg(&file), b"");
        assert!(
            run.status == 2 && run.stderr.contains(name) && run.stderr.contains(cause),
            "{name}: {}",
            run.stderr
        );
        assert!(
            run.alarms().contains(&"acs-redirects-p2p".to_owned()),
            "the readable file was lost beside {name}"
        );
    }
}

#[test]
fn a_report_file_takes_its_format_from_its_extension() {
    let folder = tempfile::tempdir().unwrap();
    for (name, start) in
        [("r.json", "{"), ("r.md", "# gpuwhy"), ("r.txt", "Read"), ("r.HTML", "<!DOCTYPE")]
    {
        let file = folder.path().join(name);
        let run = explain(ERROR, &["--report", file.to_str().unwrap()]);
        let saved = std::fs::read_to_string(file).unwrap();
        assert!(
            saved.starts_with(start) && !saved.contains('\x1b') && run.stdout.starts_with("Read"),
            "{saved}"
        );
    }
    assert_eq!(explain(ERROR, &["--report", "/nonexistent/r.json"]).status, 2);
}

#[test]
fn a_report_never_replaces_its_input() {
    let file = tempfile::Builder::new().suffix(".txt").tempfile().unwrap();
    std::fs::write(&file, ERROR).unwrap();
    assert_eq!(
        run(gpuwhy(&["explain"]).arg(file.path()).arg("--report").arg(file.path()), b"").status,
        2
    );
    assert_eq!(std::fs::read_to_string(&file).unwrap(), ERROR);
}

#[test]
fn a_closed_pipe_ends_quietly() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = gpuwhy(&["rules"]).stdout(writer).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty());
}

#[test]
fn rules_prints_a_page_or_says_that_there_is_none() {
    assert!(run(&mut gpuwhy(&["rules", "xid-error"]), b"").stdout.contains("fallen off the bus"));
    assert_eq!(run(&mut gpuwhy(&["rules", "no-such-id"]), b"").status, 2);
}
