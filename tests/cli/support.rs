use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::Value;

pub use crate::evidence::put;

pub const EXAMPLE: &str = "examples/four-gpu-server.txt";

pub struct Run {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

pub fn gpuwhy(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_gpuwhy"));
    command.args(arguments).env_clear().current_dir(env!("CARGO_MANIFEST_DIR"));
    command
}

pub fn run(command: &mut Command, input: &[u8]) -> Run {
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut stdin = child.stdin.take().unwrap();
    let output = std::thread::scope(|scope| {
        // The command may refuse its input without reading all of it.
        scope.spawn(move || stdin.write_all(input));
        child.wait_with_output().unwrap()
    });
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Run {
        status: output.status.code().unwrap(),
        stdout: text(output.stdout),
        stderr: text(output.stderr),
    }
}

pub fn explain(input: impl AsRef<[u8]>, flags: &[&str]) -> Run {
    run(gpuwhy(&["explain", "-"]).args(flags), input.as_ref())
}

impl Run {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("no report: {}", self.stderr))
    }

    fn ids(&self, notes: bool) -> Vec<String> {
        let report = self.json();
        let findings = report["findings"].as_array().unwrap().iter();
        findings
            .filter(|found| (found["severity"] == "note") == notes)
            .map(|found| found["id"].as_str().unwrap().to_owned())
            .collect()
    }

    /// The ids above a note, in order.
    pub fn alarms(&self) -> Vec<String> {
        self.ids(false)
    }

    pub fn notes(&self) -> Vec<String> {
        self.ids(true)
    }

    pub fn finding(&self, id: &str) -> Value {
        let report = self.json();
        let found = report["findings"].as_array().unwrap().iter().find(|found| found["id"] == id);
        found.unwrap_or_else(|| panic!("no {id} in {:#}", report["findings"])).clone()
    }

    pub fn says(&self, id: &str, key: &str, words: &str) -> bool {
        self.finding(id)[key].as_str().unwrap().contains(words)
    }

    pub fn skips(&self, check: &str) -> bool {
        self.json()["skipped"].as_array().unwrap().iter().any(|entry| entry["check"] == check)
    }
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(2026);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}

/// Waits for what another process brings about. The deadline only keeps a failure from hanging.
pub fn eventually(is_so: impl Fn() -> bool) {
    let deadline = std::time::Instant::now() + std::time::Duration::from_secs(60);
    while !is_so() {
        assert!(std::time::Instant::now() < deadline, "it never happened");
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
}

/// Whether all of `stored` is in `now`, which may have gained keys.
pub fn holds(now: &Value, stored: &Value) -> bool {
    match (now, stored) {
        (_, Value::Object(all)) => all.iter().all(|(key, value)| holds(&now[key], value)),
        (Value::Array(a), Value::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| holds(a, b))
        }
        _ => now == stored,
    }
}

/// The text of /proc/PID/stat for a process with one thread.
pub fn proc_stat(pid: u32, name: &str, state: &str, started_ticks: u64) -> String {
    format!("{pid} ({name}) {state} {}1 0 {started_ticks}{}", "0 ".repeat(16), " 0".repeat(30))
}
