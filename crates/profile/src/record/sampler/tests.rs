//! The sampler on real processes. Each test samples until it sees what it waits for.

use std::io::Write;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use gpuwhy_sys::Machine;

use super::*;

struct Job(Child);

impl Drop for Job {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

fn start(script: &str, folder: &tempfile::TempDir) -> Job {
    let mut command = Command::new("sh");
    command.args(["-c", script]).current_dir(folder);
    Job(command.stdin(Stdio::piped()).spawn().unwrap())
}

/// The deadline only keeps a failure from hanging.
fn sample_until(
    pid: u32,
    collector: &Collector,
    is_wanted: impl Fn(&ProcessSample) -> bool,
) -> ProcessSample {
    let mut sampler = Sampler::new(pid, Cgroup::of(&Machine::current(), "self"), collector);
    // Other tests' children would pass for orphans that this process has adopted.
    let is_ours = |process: &ProcessSample| process.pid == pid || process.parent_pid == pid;
    let started = Instant::now();
    loop {
        let processes = sampler.sample(started.elapsed().as_secs_f64()).processes;
        if let Some(found) = processes.iter().find(|process| is_ours(process) && is_wanted(process))
        {
            return found.clone();
        }
        assert!(started.elapsed().as_secs() < 60, "{processes:?}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn discarding() -> Collector {
    Collector::new(Arc::new(drop))
}

#[test]
fn a_thread_is_seen_to_compute_sleep_and_wait() {
    let folder = tempfile::tempdir().unwrap();
    let pipe = folder.path().canonicalize().unwrap().join("samples").display().to_string();
    for (script, state) in [
        ("while :; do :; done", ThreadState::Running),
        ("exec sleep 600", ThreadState::Sleeping),
        ("exec cat", ThreadState::StandardInput),
        ("mkfifo samples; read line <> samples", ThreadState::Storage(Some(pipe))),
        ("kill -STOP $$", ThreadState::Stopped),
    ] {
        let job = start(script, &folder);
        sample_until(job.0.id(), &discarding(), |process| {
            let has_run = process.cpu_ms > 0 || state != ThreadState::Running;
            has_run && process.threads.iter().any(|thread| thread.state == state)
        });
    }
}

#[test]
fn a_child_is_the_jobs_and_has_a_role_by_its_name() {
    let folder = tempfile::tempdir().unwrap();
    for (name, role) in [("ptxas", Role::Compiler), ("docker", Role::Launcher)] {
        let job = start(&format!("ln -s $(command -v cat) {name}; ./{name}; true"), &folder);
        let child = sample_until(job.0.id(), &discarding(), |process| process.role == role);
        assert_eq!((child.name.as_str(), child.parent_pid), (name, job.0.id()));
    }
}

#[test]
fn open_weights_and_reading_are_seen() {
    let folder = tempfile::tempdir().unwrap();
    let mut job = start("exec cat 7> model.safetensors > /dev/null", &folder);
    let (pid, input) = (job.0.id(), Mutex::new(job.0.stdin.take().unwrap()));
    let process = sample_until(pid, &discarding(), |process| {
        input.lock().unwrap().write_all(b"x").unwrap();
        process.weight_file.is_some() && process.read_bytes > 0
    });
    assert!(process.weight_file.unwrap().ends_with("/model.safetensors"));
}

#[test]
fn a_listening_socket_is_seen() {
    let pid = std::process::id();
    let _listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    assert!(procfs::listens(pid, &procfs::open_files(pid)) && !procfs::listens(pid, &[]));
}

#[test]
fn the_most_specific_variable_gives_the_rank() {
    let (sender, events) = std::sync::mpsc::channel();
    let collector = Collector::new(Arc::new(move |event| sender.send(event).unwrap()));
    for pairs in
        [&[("SLURM_PROCID", "0"), ("RANK", "5")][..], &[("RANK", "x"), ("PMI_RANK", "2")], &[]]
    {
        collector.emit_rank(
            1,
            &pairs.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect(),
        );
    }
    let ranks =
        events.try_iter().map(|event| serde_json::to_value(event).unwrap()["rank"]["rank"].clone());
    assert_eq!(ranks.collect::<Vec<_>>(), [5, 2]);
}
