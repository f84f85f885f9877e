//! No format shows a secret, and Markdown and HTML name nobody.

use crate::support::*;
use crate::toolkit::{Folder, PTX_ONLY, library};

const FORMATS: [&str; 5] = ["text", "json", "markdown", "html", "prometheus"];
const SECRET_ARGUMENTS: &str = "--wandb-key=S3CR3T --key=S3CR3T wandb.key=S3CR3T KEY=S3CR3T --api-key A S3CR3T \
    --gradio-auth u:S3CR3T --ngrok S3CR3T --passwd S3CR3T -p S3CR3T -pS3CR3T --token -S3CR3T \
    postgres://bob:p@S3CR3T@db 'https://host/v1?key=S3CR3T' https://hooks.example.org/T1/S3CR3T \
    -H 'X-Auth: S3CR3T' '{\"k\": \"S3CR3T\"}' /no/S3CR3T --batch-size 32 --dtype=bf16 data";
const SECRET_SCRIPT: &str = r#"'echo wandb login S3CR3T; : --password "a S3CR3T"; DB_PASSWORD=ab,S3CR3T true --batch-size 32'"#;

#[test]
fn every_format_masks_secrets() {
    let log = "HF_TOKEN=hunter2hunter2 https://ada:hunter2@example.org/a CUDA error: out of memory\nAWS_SECRET_ACCESS_KEY=hunter2";
    for format in ["text", "json", "markdown", "html"] {
        let report = explain(log, &["--format", format]).stdout;
        assert!(report.contains("[masked]") && !report.contains("hunter2"), "{report}");
    }
}

#[test]
fn markdown_and_html_name_nobody_unless_asked() {
    let log = "lovelace:12:13 [0] /home/ada/a.py /scratch/ada/b GPU-12345678-1234-1234-1234-123456789abc CUDA error: out of memory";
    for format in ["markdown", "html"] {
        let anonymous = explain(log, &["--format", format]).stdout;
        let named = explain(log, &["--format", format, "--identify"]).stdout;
        for name in ["lovelace", "ada/", "123456789abc"] {
            assert!(!anonymous.contains(name) && named.contains(name), "{name}: {anonymous}");
        }
    }
}

#[test]
fn quoted_text_stays_text() {
    let saved = r#"{"schema": 1, "command": "run", "findings": [{"id": "<b>", "severity": "error",
        "summary": "<img src=x> [a](http://example.org) \u001b[2J\u009b", "fix": "<script>\n# title",
        "evidence": [{"source": "a", "text": "```\n<i>"}], "references": [{"url": "javascript:a()", "kind": "vendor"}]}]}"#;
    let markdown = explain(saved, &["--format", "markdown"]).stdout;
    assert!(markdown.contains(r"\<img src=x\> \[a\](http\://example.org)"), "{markdown}");
    assert!(
        markdown.contains("````text\n```\u{fffd}<i> (a)\n````")
            && markdown.contains("\\<script\\>\n\n\\# title"),
        "{markdown}"
    );
    assert!(!markdown.contains("<javascript") && !markdown.contains("<b>"));
    for format in ["text", "json"] {
        let shown = run(
            gpuwhy(&["explain", "-", "--format", format]).env("CLICOLOR_FORCE", "1"),
            saved.as_bytes(),
        )
        .stdout;
        assert!(!shown.contains("\x1b[2J") && !shown.contains('\u{9b}'));
    }
}

fn with_data() -> Folder {
    Folder::with(&[("data", "")])
}

#[test]
fn a_command_keeps_only_what_is_harmless_in_every_format() {
    let folder = with_data();
    for job in [
        format!("run -- true {SECRET_ARGUMENTS}"),
        format!("blas run -- true {SECRET_ARGUMENTS}"),
        format!("run -- bash -ec {SECRET_SCRIPT}"),
        format!("compare --runs 1 --warmup 0 --run {SECRET_SCRIPT} --run 'true S3CR3T'"),
        "run --capture-stderr -- sh -c 'echo CUDA error: out of memory $0 >&2' S3CR3T --batch-size 32".into(),
    ] {
        folder.shell(&format!(
            "rm -f *.json; for flags in '--report masked.json' '--identify --report whole.json'; do
                 gpuwhy $flags {job} > /dev/null 2>&1; done"
        ));
        let text = |name| String::from_utf8(folder.read(name)).unwrap();
        assert!(text("whole.json").contains("S3CR3T"), "{job}");
        let masked = text("masked.json");
        assert!(!masked.contains("S3CR3T") && masked.contains("--batch-size") && masked.contains("32"), "{masked}");
        for format in FORMATS {
            let shown = folder.run(&format!("explain whole.json --format {format}"));
            assert!(shown.stdout.len() > 100 && !shown.stdout.contains("S3CR3T"), "{}", shown.stdout);
        }
    }
    let job = "run --json --report - -- true --dtype=bf16 data absent --lr 3e-4";
    let command = folder.run(job).json()["evidence"]["job"]["command"].to_string();
    assert_eq!(command, r#"["true","--dtype=bf16","data","[masked]","--lr","3e-4"]"#);
}

#[test]
fn the_hint_for_a_launcher_holds_no_secret() {
    let folder = with_data();
    let output = folder.output(
        "ln -s /bin/true docker; ln -s /bin/true ssh
         gpuwhy run -- ./docker run -e K=S3CR3T org/img:1 ./my-app --seed 1 S3CR3T 2>&1
         gpuwhy run -- ./ssh box 'a; b S3CR3T' c 2>&1",
    );
    assert!(output.contains(":ro IMAGE gpuwhy run -- COMMAND\n"), "{output}");
    assert!(!output.contains("S3CR3T"), "{output}");
}

#[test]
fn compare_tells_masked_arguments_apart_and_names_a_batch_size() {
    let (folder, elsewhere) = (with_data(), with_data());
    let save = |folder: &Folder, name: &str, arguments: &str| {
        folder.run(&format!("run --report {name} -- true --out ckpt {arguments}"));
        folder.path(name).display().to_string()
    };
    let base = save(&folder, "a.json", "--model alpha --batch 32");
    // The first run has made its folder by now.
    folder.shell("mkdir ckpt");
    let compared = |other: String| folder.run(&format!("compare --json {base} {other}"));
    let differences = |run: &Run| {
        run.json()["comparison"]["differences"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|row| row["name"] == "arguments")
            .map(|row| row["values"].to_string())
            .collect::<String>()
    };
    for (arguments, shown) in [
        ("--model alpha --batch 32", ""),
        (
            "--model beta --batch 32",
            r#"["… --model [masked]1 --batch 32","… --model [masked]2 --batch 32"]"#,
        ),
        (
            "--amp --model beta --batch 32",
            r#"["… [masked] --model [masked]1 --batch 32","… [masked] --amp --model [masked]2 --batch 32"]"#,
        ),
        ("--model alpha --batch 64", r#"["… --batch 32","… --batch 64"]"#),
    ] {
        let run = compared(save(&folder, "b.json", arguments));
        assert!(differences(&run) == shown && !run.skips("arguments"), "{}", run.stdout);
    }
    let run = compared(save(&elsewhere, "b.json", "--model alpha --batch 32"));
    assert!(differences(&run).is_empty() && run.skips("arguments"), "{}", run.stdout);
    let digests = |folder: &Folder| {
        save(folder, "c.json", "hunter2");
        serde_json::from_slice::<serde_json::Value>(&folder.read("c.json")).unwrap()["evidence"]["masking"]["digests"][3].clone()
    };
    assert_ne!(digests(&folder), digests(&elsewhere), "a digest could be guessed");

    let names = |arguments: &str| {
        let output = folder
            .output(&format!("gpuwhy compare --json --runs 1 --warmup 0 {arguments} 2> /dev/null"));
        let report: serde_json::Value = serde_json::from_str(&output).unwrap();
        assert_eq!(report["comparison"]["differences"].as_array().unwrap().len(), 1, "{output}");
        [0, 1]
            .map(|side| report["comparison"]["sides"][side]["name"].as_str().unwrap().to_owned())
            .join(" | ")
    };
    assert_eq!(
        names("--run 'true k alpha' --run 'true k beta'"),
        "true [masked] [masked]1 | true [masked] [masked]2"
    );
    assert_eq!(
        names("--run 'true o-{N}.png' --vary N=8,16"),
        "N=8 true [masked] | N=16 true [masked]"
    );
    assert_eq!(
        names("--run 'true --pin {N}' --vary N=12,34"),
        "N=[masked]1 true --pin [masked] | N=[masked]2 true --pin [masked]"
    );
}

#[test]
#[ignore = "needs nvcc"]
fn a_fix_names_the_file_whatever_its_path_holds() {
    for name in [r"token=abc", r"a\nb", r"caf\351"] {
        let folder = Folder::baking(&[("libk.so", library(PTX_ONLY))]);
        let output = folder.output(&format!(
            "d=$(printf '{name}'); mkdir \"$d\"; cp libk.so \"$d\"
             gpuwhy scan \"$d\" --gpu 90 --report saved.json | grep -o 'gpuwhy bake.*' > live
             gpuwhy explain saved.json | grep -o 'gpuwhy bake.*' > again
             . ./live; gpuwhy bake \"$d\" --restore; . ./again"
        ));
        assert_eq!(output.matches("with 1 file baked").count(), 2, "{output}");
    }
}

#[test]
#[ignore = "needs nvcc"]
fn anonymising_replaces_known_names_and_no_word_of_a_command() {
    let files =
        ["scratch/cache/libk.so", "home/bake/libk.so"].map(|name| (name, library(PTX_ONLY)));
    for user in ["alicew", "cache", "warm", "driver"] {
        let folder = Folder::with(&files).and("USER", user);
        let output = folder.output("gpuwhy scan $PWD --gpu 90 --driver 580 --format markdown");
        for words in [
            "gpuwhy cache warm ",
            "gpuwhy bake ",
            " --driver 580 ",
            "that GPU's driver compile",
            "/home/[user]/",
        ] {
            assert!(output.contains(words), "{user}: {words}: {output}");
        }
        assert_eq!(output.contains("/scratch/cache/"), user != "cache");
    }
    let log = "/data/alicew /home/group/alicew/a /global/homes/a/alicew /scratch/gpfs/alicew pytorch@sha256:abc \
        {\"_HOSTNAME\":\"lovelace\"} CUDA error: out of memory";
    let saved = run(gpuwhy(&["explain", "-", "--json"]).env("SUDO_USER", "alicew"), log.as_bytes());
    for format in ["markdown", "html"] {
        let shown = explain(&saved.stdout, &["--format", format]).stdout;
        assert!(!shown.contains("alicew") && !shown.contains("lovelace"), "{shown}");
        assert!(
            shown.contains("/home/group/[user]/a") && shown.contains("pytorch@sha256:abc"),
            "{shown}"
        );
    }
}

#[test]
fn twenty_thousand_users_are_all_replaced() {
    let paths: Vec<String> =
        (0..20_000).map(|number| format!("/home/user{number}/data/a.py")).collect();
    let saved = serde_json::json!({"schema": 1, "tool_version": "0.1.0", "command": "run", "findings": [{"summary": paths.join(" ")}]});
    let shown = explain(saved.to_string(), &["--format", "html"]).stdout;
    assert_eq!(shown.matches("/home/[user]/data").count(), paths.len());
}

#[test]
fn a_secret_stays_out_of_parsed_arguments_an_entry_point_and_a_failed_start() {
    let folder = with_data();
    folder.shell(r#"printf '#!/bin/sh\n' > docker; printf '#!/bin/sh\necho "${1#-p}" $2 | tr :, "  "\n' > job; chmod +x docker job"#);
    for command in [
        "run -- ./docker run img postgres://b:S3CR3T@db/x",
        "run -- ./docker run img S3CR3T",
        "run -- HF_TOKEN=S3CR3T true",
        "run -- 'python a.py --code S3CR3T'",
        "compare --runs 2 --vary B=8,16 --run './job -pS3CR3T {B}'",
        "compare --runs 2 --vary B=8,16 --run './job bob:S3CR3T,other {B}'",
    ] {
        let output = folder.output(&format!("gpuwhy {command} 2>&1 || true"));
        assert!(output.contains("[masked]") && !output.contains("S3CR3T"), "{output}");
    }
}
