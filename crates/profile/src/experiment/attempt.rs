//! One run of one command. A helper process profiles it, as `gpuwhy run` would.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Child;
use std::time::Duration;

use gpuwhy_evidence::{Evidence, OutputFile, Run, path_text};
use gpuwhy_sys::signals::Signals;
use gpuwhy_sys::{process, read_up_to};
use rustix::process::{self as system, Pid, Signal};

use super::Candidate;
use crate::{Options, Profiler, checksum};

pub const ATTEMPT_COMMAND: &str = "__attempt";
/// A difference further on is found by the hash, and not quoted.
const KEPT_OUTPUT_BYTES: u64 = 256 << 10;
/// Rates are read from this much of the end of each stream.
const RATE_BYTES: u64 = 16 << 20;
const LAST_BYTES: u64 = 4096;
const LAST_LINES: usize = 5;
const EVIDENCE_FILE: &str = "evidence";
const ERRORS_FILE: &str = "errors";
/// More than the evidence of a run takes.
const EVIDENCE_BYTES: usize = 1 << 20;

pub(crate) struct Attempt {
    pub evidence: Evidence,
    pub output_start: Vec<u8>,
    pub last_error_lines: Vec<String>,
}

/// Without pipefail, `job | tee log` would succeed whatever became of the job.
fn shell() -> &'static [&'static str] {
    match Path::new("/bin/bash").exists() {
        true => &["/bin/bash", "-o", "pipefail"],
        false => &["/bin/sh"],
    }
}

/// A value that changes whenever the file is written.
fn stamp(file: &String) -> Option<(u64, i64, i64)> {
    std::fs::metadata(file).ok().map(|file| (file.ino(), file.ctime(), file.ctime_nsec()))
}

/// Returns the signal that asked gpuwhy to end. The job gets it too, and a second one kills it.
fn wait(child: &mut Child, signals: &Signals) -> io::Result<Option<i32>> {
    let (pid, mut asked) = (Pid::from_child(child), None);
    while child.try_wait()?.is_none() {
        if let Some(signal) = signals.next_request_to_end(Duration::from_secs(1)) {
            let passed_on =
                if asked.replace(signal.as_raw()).is_some() { Signal::KILL } else { signal };
            // It may not have its own group yet.
            let _ = system::kill_process_group(pid, passed_on)
                .or_else(|_| system::kill_process(pid, passed_on));
        }
    }
    Ok(asked)
}

fn end_of(mut file: &File, bytes: u64) -> io::Result<impl Read + Send> {
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(bytes)))?;
    Ok(file.take(bytes))
}

fn last_lines(file: &File) -> io::Result<Vec<String>> {
    let end = read_up_to(end_of(file, LAST_BYTES)?, LAST_BYTES)?;
    let text = String::from_utf8_lossy(&end);
    let lines = text.split(['\n', '\r']).map(str::trim).filter(|line| !line.is_empty());
    let lines: Vec<String> = lines.map(str::to_owned).collect();
    Ok(lines[lines.len().saturating_sub(LAST_LINES)..].to_vec())
}

pub(super) fn no_room(error: io::Error) -> io::Error {
    let (folder, fix) = (path_text::of(&std::env::temp_dir()), "set TMPDIR to a folder with room");
    io::Error::other(format!("cannot keep the runs' output in {folder}: {error}; {fix}"))
}

/// The inner error is the signal that interrupted the run. `flags` are for the helper.
pub(crate) fn make(
    candidate: &Candidate,
    flags: &[&str],
    folder: &Path,
    signals: &Signals,
) -> io::Result<Result<Attempt, i32>> {
    let paths = [EVIDENCE_FILE, "output", ERRORS_FILE].map(|name| folder.join(name));
    // A daemon of the last run may still write to the old files.
    paths.iter().for_each(|file| drop(std::fs::remove_file(file)));
    let [saved, output, errors] = paths;
    let before: Vec<_> = candidate.output_files.iter().map(stamp).collect();
    let mut command = process::helper(ATTEMPT_COMMAND, "gpuwhy")?;
    command.arg(folder).args(flags).arg("--").args(shell()).args(["-c", &candidate.command]);
    let exported = candidate.varied.iter().filter(|value| value.is_exported);
    command.envs(exported.map(|value| (&value.name, &value.text)));
    // Files, since a reader would compete with the job, and wait for any daemon that it leaves.
    command.stdout(File::create(&output).map_err(no_room)?);
    let errors = File::create_new(errors).map_err(no_room)?;
    signals.restore_in(&mut command);
    if let Some(signal) = wait(&mut command.spawn()?, signals)? {
        return Ok(Err(signal));
    }
    let last_error_lines = last_lines(&errors)?;
    let failed = |why: &str| io::Error::other(format!("the command could not be profiled: {why}"));
    let Ok(answer) = serde_json::from_slice(&std::fs::read(saved).unwrap_or_default()) else {
        // On a full disk the helper could not write its error either, so test for that.
        std::fs::write(folder.join("space-test"), vec![0; EVIDENCE_BYTES]).map_err(no_room)?;
        let why = format!("gpuwhy's helper died. {}", last_error_lines.join(" "));
        return Err(failed(why.trim_end()));
    };
    let mut evidence: Evidence = Result::map_err(answer, |why: String| failed(&why))?;
    if let Some(job) = &mut evidence.job {
        let hash = |(file, before): (&String, _)| match stamp(file) == before {
            // This run did not write it, so its contents are an earlier run's.
            true => OutputFile { path: file.clone(), ..OutputFile::default() },
            false => checksum::hash(file.as_ref(), &mut Vec::new()),
        };
        job.outputs = candidate.output_files.iter().zip(before).map(hash).collect();
        let path = Run::STANDARD_OUTPUT.to_owned();
        job.outputs.push(OutputFile { path, ..checksum::hash(&output, &mut Vec::new()) });
        // Standard output comes last, so that it wins a tie: progress bars go to the other stream.
        let output = File::open(&output)?;
        let both =
            end_of(&errors, RATE_BYTES)?.chain(&b"\n"[..]).chain(end_of(&output, RATE_BYTES)?);
        job.printed_rates = gpuwhy_logs::rates(both);
    }
    let output_start = read_up_to(File::open(output)?, KEPT_OUTPUT_BYTES)?;
    Ok(Ok(Attempt { evidence, output_start, last_error_lines }))
}

/// The helper's main function. It leaves the terminal, so a job that asks for a password fails at once.
pub fn serve_attempt(folder: &Path, command: &[OsString], options: Options) -> io::Result<()> {
    let profile = || {
        system::setsid()?;
        // The helper's own standard error is for the log of `-v`.
        let stderr = Some(File::options().append(true).open(folder.join(ERRORS_FILE))?);
        let options = Options { capture_stderr: true, stderr, ..options };
        let (profiler, mut job) = Profiler::start(command, options)?;
        io::Result::Ok(profiler.finish(job.wait(None)).summarize())
    };
    let answer = profile().map_err(|error| error.to_string());
    std::fs::write(folder.join(EVIDENCE_FILE), serde_json::to_vec(&answer)?)
}
