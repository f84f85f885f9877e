use crate::support::*;

#[test]
fn every_format_masks_secrets() {
    let log = "HF_TOKEN=hunter2hunter2 https://ada:hunter2@example.org/a CUDA error: out of memory\nAWS_SECRET_ACCESS_KEY=hunter2";
    for format in ["text", "json", "markdown", "html"] {
        let report = explain(log, &["--format", format]).stdout;
        assert!(report.contains("[masked]") && !report.contains("hunter2"), "{report}");
    }
}

#[test]
fn shortening_a_line_does_not_uncover_a_secret() {
    for padding in (0..80).step_by(4) {
        let log = format!(
            "{} Bearer hunter2hunter2 {} CUDA error: out of memory",
            "a ".repeat(150),
            "b".repeat(padding)
        );
        assert!(!format!("{:?}", report_of(log.as_bytes())).contains("hunter2"));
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
