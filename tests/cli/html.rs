//! The HTML report, in a real browser. The pages stay in target/tmp/html, to be looked at.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use crate::compare::{STEADY, compare, repeated, saved_run};
use crate::fake_server::{ACS_ON, port, port_address, server};
use crate::support::*;

const MARKUP: &str = "</title></pre><img src=x onerror=alert(1)><script>alert(1)</script>\"'";

fn chromium(folder: &Path, flags: &[&str], page: &str) -> String {
    let profile = tempfile::tempdir().unwrap();
    let mut command = Command::new("chromium-headless-shell");
    command.args([
        "--disable-gpu",
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND",
    ]);
    command.args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
    command.arg(format!("--user-data-dir={}", profile.path().display())).args(flags);
    let output =
        command.arg(format!("file://{}/{page}", folder.display())).current_dir(folder).output();
    String::from_utf8(output.expect("run scripts/test, which installs Chromium").stdout).unwrap()
}

fn percent_decoded(text: &str) -> Vec<u8> {
    let mut parts = text.split('%');
    let start = parts.next().unwrap().bytes();
    start
        .chain(parts.flat_map(|part| {
            [u8::from_str_radix(&part[..2], 16).unwrap()].into_iter().chain(part[2..].bytes())
        }))
        .collect()
}

fn pages() -> Vec<(&'static str, String, Value)> {
    let html = ["--format", "html"];
    let page = |saved: &str| explain(saved, &html).stdout;
    let machine = server(8, "slow-pair 1 *");
    machine.bridge(&port(1), ACS_ON);
    let point = |size: u64| {
        let work = (size as f64).powi(3);
        let (cpu, gpu) = (1e-7 + work / 2e11, 1e-4 + work / 3e12);
        json!({ "size": size, "dimensions": [size, size, size], "cpu_seconds": cpu, "gpuwhy_seconds": cpu.min(gpu), "on_gpu": gpu < cpu, "forced_seconds": gpu })
    };
    let curve = json!({ "routine": "dgemm", "shape": "square", "crossover": 512, "points": ([64, 128, 256, 512, 2048, 8192].map(point)) });
    let blas = json!({ "schema": 1, "command": "blas bench", "findings": [], "evidence": { "blas": { "action": "bench", "curves": [curve] } } });
    let hostile = |seconds: f64, suffix: &str| {
        let text = json!(format!("{MARKUP}{}{suffix}", "W".repeat(150)));
        let kernel = json!([{ "name": MARKUP, "seconds": 1.0, "mean_microseconds": seconds }]);
        let changes = [
            ("job/command", json!([text])),
            ("job/kernels", kernel),
            ("job/wall_seconds", json!(seconds)),
            ("host/kernel", text),
        ];
        let finding = json!([{ "id": format!("{MARKUP}{suffix}"), "severity": "error", "summary": MARKUP, "fix": format!("`{MARKUP}`\n$ {MARKUP}"),
            "evidence": [{ "source": MARKUP, "text": MARKUP }], "references": [{ "url": "javascript:alert(1)", "kind": "vendor" }] }]);
        saved_run(&changes).replacen("\"findings\": []", &format!("\"findings\": {finding}"), 1)
    };
    let line = json!({ "file": MARKUP, "line": 1, "function": MARKUP, "code": MARKUP, "call": MARKUP, "idle_seconds": 5.0 });
    let hostile_lines = saved_run(&[
        ("job/lines", json!([line])),
        ("job/stalls", json!([{ "source": line, "reason": "computing", "seconds": 9.0 }])),
        (
            "job/excerpts",
            json!([{ "file": MARKUP, "first_line": 1, "code": [MARKUP, "W".repeat(200)] }]),
        ),
        (
            "job/call_tree",
            json!([{ "name": MARKUP, "idle_seconds": 5.0 }, { "depth": 9, "name": MARKUP, "idle_seconds": 50.0 }]),
        ),
    ]);
    vec![
        ("run", page(include_str!("../fixtures/run-report-1.json")), json!([".timeline"])),
        (
            "lines",
            run(
                gpuwhy(&["explain", "tests/fixtures/recordings/torch-item-metrics.jsonl.gz"])
                    .args(html),
                b"",
            )
            .stdout,
            json!([".source", ".flame", ".timeline"]),
        ),
        ("hostile-lines", page(&hostile_lines), json!([".source", ".flame", ".timeline"])),
        ("scan", page(include_str!("../fixtures/scan-report-1.json")), json!(["td.good"])),
        (
            "paste",
            page(include_str!("../../examples/four-gpu-server.txt")),
            json!([".heat", ".tree"]),
        ),
        ("probe", page(&machine.probe(&["--risky-pairs"]).stdout), json!([".heat", ".tree"])),
        ("blas", page(&blas.to_string()), json!([".curve"])),
        (
            "compare",
            compare(&[10.0, 11.5, 10.1].map(|seconds| repeated(seconds, STEADY)), &html).stdout,
            json!([".timeline", ".intervals"]),
        ),
        (
            "hostile",
            compare(&[hostile(10.0, "a"), hostile(20.0, "b")], &html).stdout,
            json!([".timeline", ".intervals"]),
        ),
        ("rules", run(gpuwhy(&["rules"]).args(html), b"").stdout, json!([])),
    ]
}

#[test]
#[ignore = "needs a browser"]
fn every_kind_of_page_fits_a_phone_in_light_and_dark_and_loads_nothing() {
    let folder = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("html");
    std::fs::create_dir_all(&folder).unwrap();
    std::fs::write(folder.join("browser.html"), include_str!("../fixtures/browser.html")).unwrap();
    let pages = pages();
    pages.iter().for_each(|(name, page, _)| {
        std::fs::write(folder.join(format!("{name}.html")), page).unwrap()
    });
    let names: Vec<&str> = pages.iter().map(|(name, ..)| *name).collect();
    let dump = chromium(
        &folder,
        &["--allow-file-access-from-files", "--dump-dom"],
        &format!("browser.html?{}", names.join(",")),
    );
    let encoded = dump.split("<pre id=\"result\">").nth(1).unwrap().split('<').next().unwrap();
    let mut found: Value = serde_json::from_slice(&percent_decoded(encoded)).unwrap();

    assert!(found["hostile light"]["text"].as_str().unwrap().matches(MARKUP).count() > 5);
    for (name, _, pictures) in &pages {
        for scheme in ["light", "dark"] {
            let result = &mut found[format!("{name} {scheme}")];
            result["text"].take();
            let seen = json!([
                result["overflow"],
                result["requests"],
                result["active"],
                result["is_dark"],
                result["pictures"]
            ]);
            assert_eq!(seen, json!([0, 0, 0, scheme == "dark", pictures]), "{name} {result}");
            assert!(result["contrast"].as_f64().unwrap() >= 4.5, "{name} {result}");
            assert!(
                ["blas", "rules"].contains(name) || result["first_heading"] == "Findings",
                "{name} {result}"
            );
        }
    }
    assert_eq!(found["paste light"]["faults"], json!(["0000:19:00.0", "0000:19:08.0"]));
    let faults = found["probe light"]["faults"].as_array().unwrap();
    assert!(
        faults.len() > 2
            && faults.contains(&json!(port_address(1)))
            && !faults.contains(&json!(port_address(2)))
    );

    drop(std::fs::remove_file(folder.join("probe.pdf")));
    chromium(&folder, &["--print-to-pdf=probe.pdf"], "probe.html");
    assert!(std::fs::read(folder.join("probe.pdf")).unwrap().starts_with(b"%PDF"));
}

#[test]
fn large_changes_keep_their_order_in_the_plot() {
    let sides = [10.0, 25.0, 70.0].map(|seconds| repeated(seconds, STEADY));
    let page = compare(&sides, &["--format", "html"]).stdout;
    let place = |rest: &str| rest.split('%').next().unwrap().parse::<f64>().unwrap();
    let dots: Vec<f64> = page.split("<circle cx=\"").skip(1).map(place).collect();
    assert!(dots[0] + 10.0 < dots[1] && dots[1] <= 100.0, "{dots:?}");
}
