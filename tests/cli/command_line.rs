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
    for (name, start) in [
        ("r.json", "{"),
        ("r.md", "# gpuwhy"),
        ("r.txt", "Report of gpuwhy explain"),
        ("r.HTML", "<!DOCTYPE"),
    ] {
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
fn a_closed_pipe_ends_quietly() {
    let (paste, report) = ("examples/two-machines/fast.txt", "tests/fixtures/check-report-1.json");
    let commands = format!(
        "rules,schema,man,--help,completions bash,explain {paste},compare {paste} {paste},\
         scan --gpu H100 examples,fleet --fail-on never {report},fleet --kubernetes-manifest --image a"
    );
    for command in commands.split(',') {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let words: Vec<&str> = command.split(' ').collect();
        let output = gpuwhy(&words).stdout(writer).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{command}: {output:?}");
    }
}

#[test]
fn rules_prints_a_page_or_says_that_there_is_none() {
    assert!(run(&mut gpuwhy(&["rules", "xid-error"]), b"").stdout.contains("fallen off the bus"));
    assert_eq!(run(&mut gpuwhy(&["rules", "no-such-id"]), b"").status, 2);
}

#[test]
fn a_page_goes_to_the_report_file_too() {
    let folder = crate::toolkit::Folder::with(&[("page.md", "")]);
    folder.run("rules xid-error --report page.md");
    assert_eq!(
        folder.read("page.md"),
        folder.run("rules xid-error --format markdown").stdout.as_bytes()
    );
    let schema = folder.run("schema --report page.json").stdout;
    assert_eq!(folder.read("page.json"), schema.as_bytes());
}

/// Each command that `--help` lists, such as `cache warm`.
fn commands_below(parent: &[&str]) -> Vec<(String, String)> {
    let help = run(gpuwhy(parent).arg("--help"), b"").stdout;
    let listed = help.split("\nCommands:\n").nth(1).unwrap_or("").split("\n\n").next().unwrap();
    let names = listed.lines().filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    let inner = names.filter(|name| !["", "help"].contains(name));
    let below: Vec<_> =
        inner.flat_map(|name| commands_below(&[parent, &[name]].concat())).collect();
    [vec![(parent.join(" "), help)], below].concat()
}

#[test]
fn every_command_has_examples_the_shared_flags_and_a_place_in_the_manual() {
    let printed = |arguments: &[&str]| run(&mut gpuwhy(arguments), b"").stdout;
    let (manual, commands) = (printed(&["man"]), commands_below(&[]));
    let completions = ["bash", "zsh", "fish"].map(|shell| printed(&["completions", shell]));
    assert!(commands.len() > 20 && commands.iter().any(|(name, _)| name == "cache import"));
    for (name, help) in &commands {
        let examples = help.split("\nExamples:\n").nth(1).unwrap_or_else(|| panic!("{help}"));
        assert!(
            examples.contains(&format!("gpuwhy {name}")) && help.contains("--fail-on"),
            "{help}"
        );
        assert!(help.lines().all(|line| line.chars().count() <= 80), "{help}");
        assert!(name.is_empty() || manual.contains(&format!(".SH \"gpuwhy {name}\"")), "{name}");
        let word = name.rsplit(' ').next().unwrap();
        assert!(completions.iter().all(|script| script.contains(word)), "{name}");
    }
    let helper = gpuwhy_probe::WORKER_COMMAND;
    assert!(completions.iter().chain([&manual]).all(|text| !text.contains(helper)));
}

#[test]
fn bash_completes_commands_and_flags() {
    let script = r#"source <("$0" completions bash)
        COMP_WORDS=(gpuwhy "$@") COMP_CWORD=$#
        _gpuwhy gpuwhy "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[*]}""#;
    for (typed, offered) in [("ca", "cache\n"), ("cache w", "warm\n"), ("scan --dr", "--driver\n")]
    {
        let mut bash = std::process::Command::new("bash");
        bash.args(["-c", script, env!("CARGO_BIN_EXE_gpuwhy")]).args(typed.split(' '));
        assert_eq!(run(&mut bash, b"").stdout, offered);
    }
}

#[test]
#[ignore = "needs script"]
fn a_terminal_gets_colour_unless_told_not_to_and_wrapped_errors() {
    let on_a_terminal = |variables: &str, arguments: &str| {
        let line =
            format!("env -i TERM=xterm {variables} {} {arguments}", env!("CARGO_BIN_EXE_gpuwhy"));
        run(std::process::Command::new("script").args(["-qc", &line, "/dev/null"]), b"").stdout
    };
    for arguments in [&format!("explain {EXAMPLE}"), "rules xid-error", "scan --help", "--wrong"] {
        assert!(on_a_terminal("", arguments).contains("\x1b[1m"), "{arguments}");
        assert!(!on_a_terminal("NO_COLOR=1", arguments).contains("\x1b["), "{arguments}");
    }
    let error = on_a_terminal("", "run --json -- true");
    assert!(error.lines().count() == 2 && error.lines().all(|line| line.len() <= 80), "{error}");
    let error = on_a_terminal("NO_COLOR=1", "blas bench --routine x");
    assert!(error.contains("dgecon") && error.lines().all(|line| line.len() <= 80), "{error}");
}
