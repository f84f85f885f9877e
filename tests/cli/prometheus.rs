//! The Prometheus format, against Prometheus's own tools.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::MetadataExt;
use std::process::{Command, Stdio};

use crate::compare::{compare, taking};
use crate::fake_machine::FakeMachine;
use crate::fake_server::server;
use crate::fleet::{fleet, node};
use crate::support::*;

const TOOLS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/.test-tools/prometheus/usr/bin");
const FORMAT: [&str; 2] = ["--format", "prometheus"];

#[test]
#[ignore = "needs promtool and node_exporter"]
fn every_command_passes_promtool_and_node_exporter_serves_them_together() {
    let of_saved = |saved: &str| {
        let report: gpuwhy_report::Report = serde_json::from_str(saved).unwrap();
        report.render(gpuwhy_report::Format::Prometheus, false).unwrap()
    };
    let hostile = node("a\"} 1\n\\b", &[("driver/version/value", "550.1".into())]);
    let blas = r#"{"schema": 1, "command": "blas run", "evidence": {"blas": {"routines": [{"name": "dgemm", "calls": 5, "gpu_calls": 2}]}}}"#;
    let outputs = [
        (
            FakeMachine::with_gpus(1).with("FAKE_ECC", "1").run(&FORMAT).stdout,
            r#"gpuwhy_finding{command="check",id="ecc-errors",severity="error"} 1"#,
        ),
        (
            explain("CUDA error: out of memory", &FORMAT).stdout,
            r#"gpuwhy_findings{command="explain",severity="warning"} 0"#,
        ),
        (
            of_saved(&server(2, "").probe(&[]).stdout),
            r#"gpuwhy_probe_peer_bytes_per_second{command="probe",from="1",to="0",way="direct"} 24"#,
        ),
        (
            of_saved(include_str!("../fixtures/run-report-1.json")),
            r#"gpuwhy_job_gpu_memory_bytes{command="run",part="fixed"} 655360000"#,
        ),
        (
            of_saved(include_str!("../fixtures/scan-report-1.json")),
            r#"gpuwhy_files{command="scan",arch="sm_90",verdict="fails"} 1"#,
        ),
        (of_saved(blas), r#"gpuwhy_blas_calls{command="blas run",routine="dgemm",device="cpu"} 3"#),
        (
            compare(&[taking(10.0), taking(15.0)], &FORMAT).stdout,
            r#"figure="wall_seconds",subject="",side="B"} 1.5"#,
        ),
        (
            fleet(&[node("n1", &[]), node("n2", &[]), hostile].concat(), &FORMAT).stdout,
            "node=\"a\\\"} 1\u{fffd}\\\\b\",id=\"odd-node\"",
        ),
        (run(gpuwhy(&["rules"]).args(FORMAT), b"").stdout, r#"id="odd-node",title="A node"#),
    ];
    let folder = FakeMachine::empty();
    for (number, (text, expected)) in outputs.iter().enumerate() {
        let checked = run(
            Command::new(format!("{TOOLS}/promtool")).args(["check", "metrics"]),
            text.as_bytes(),
        );
        assert!(checked.status == 0 && text.contains(expected), "{}\n{text}", checked.stderr);
        folder.write(&format!("metrics/{number}.prom"), text);
    }

    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let mut exporter = Command::new(format!("{TOOLS}/prometheus-node-exporter"))
        .args([
            "--collector.disable-defaults",
            "--collector.textfile",
            &format!("--web.listen-address={address}"),
        ])
        .arg(format!("--collector.textfile.directory={}", folder.text("metrics")))
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    eventually(|| TcpStream::connect(address).is_ok());
    let (mut connection, mut page) = (TcpStream::connect(address).unwrap(), String::new());
    let read = connection
        .write_all(b"GET /metrics HTTP/1.0\r\n\r\n")
        .and_then(|()| connection.read_to_string(&mut page));
    drop((exporter.kill(), exporter.wait()));
    let written = outputs
        .iter()
        .flat_map(|(text, _)| text.lines())
        .filter(|line| line.starts_with("gpuwhy_"))
        .count();
    assert!(read.is_ok() && page.contains("node_textfile_scrape_error 0"), "{page}");
    assert_eq!(page.lines().filter(|line| line.starts_with("gpuwhy_")).count(), written);
}

#[test]
fn the_file_is_replaced_in_one_step() {
    let machine = FakeMachine::with_gpus(1);
    let old = "# HELP gpuwhy_old It is.\n# TYPE gpuwhy_old gauge\n";
    machine.write("metrics/gpuwhy.prom", old);
    let mut reader = std::fs::File::open(machine.path("metrics/gpuwhy.prom")).unwrap();
    machine.run(&["--report", &machine.text("metrics/gpuwhy.prom")]);
    let mut seen = String::new();
    reader.read_to_string(&mut seen).unwrap();
    let now = machine.path("metrics/gpuwhy.prom");
    assert!(seen == old && std::fs::read_to_string(&now).unwrap().starts_with("# HELP gpuwhy_"));
    assert_eq!(
        (
            now.metadata().unwrap().mode() & 0o044,
            std::fs::read_dir(machine.path("metrics")).unwrap().count()
        ),
        (0o044, 1)
    );
}
