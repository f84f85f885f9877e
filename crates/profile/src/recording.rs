//! The file that `run --record` writes: JSON Lines in gzip. A header is followed by a line for each
//! event, and a last line with what was read at the end.

use std::io::{self, BufRead, BufReader, Read, Write};

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use gpuwhy_evidence::{Evidence, Skipped};
use gpuwhy_profile_protocol::{self as protocol, Time};
use serde::{Deserialize, Serialize};

use crate::analyze::Profile;
use crate::event::{End, Event};

const FORMAT: u32 = 1;
const FIRST_KEY: &[u8] = br#""gpuwhy_recording":"#;
const END_LINE: &[u8] = br#"{"end":"#;
/// The limit of the events, before compression.
pub const MAX_EVENT_BYTES: u64 = 512 << 20;
const MAX_LINE_BYTES: u64 = 32 << 20;
/// At one time. Each has a timeline of up to 128 KiB.
const MAX_PROCESSES: usize = 4096;

/// Rewrites an event's line of JSON. What is secret is known only once the job has ended.
pub type Mask<'a> = &'a dyn Fn(String) -> serde_json::Result<String>;

#[derive(Serialize, Deserialize)]
struct Header {
    gpuwhy_recording: u32,
    tool_version: String,
}

#[derive(Serialize, Deserialize)]
struct EndLine {
    end: End,
}

/// Compresses events in memory, so that a slow or full disk cannot hold up the job.
pub(crate) struct Writer {
    compressed: GzEncoder<Vec<u8>>,
    bytes_left: u64,
    /// When the size limit was reached.
    cut_at: Option<Time>,
}

fn encoder() -> GzEncoder<Vec<u8>> {
    GzEncoder::new(Vec::new(), Compression::new(3))
}

fn line(value: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(value).expect("events have only string keys");
    line.push(b'\n');
    line
}

impl Writer {
    pub(crate) fn with_limit(bytes_left: u64) -> Self {
        let mut writer = Self { compressed: encoder(), bytes_left, cut_at: None };
        let tool_version = env!("CARGO_PKG_VERSION").to_owned();
        writer.add(&Header { gpuwhy_recording: FORMAT, tool_version });
        writer
    }

    pub(crate) fn add(&mut self, event: &impl Serialize) {
        if self.cut_at.is_some() {
            return;
        }
        let line = line(event);
        match self.bytes_left.checked_sub(line.len() as u64) {
            Some(left) if self.compressed.write_all(&line).is_ok() => self.bytes_left = left,
            _ => self.cut_at = Some(protocol::now()),
        }
    }

    /// The events so far, with `mask` applied. Each call of the result reads them from the start.
    pub(crate) fn events<'a>(
        &'a mut self,
        mask: Option<Mask<'a>>,
    ) -> impl Fn() -> Box<dyn Iterator<Item = Event> + 'a> {
        drop(self.compressed.flush());
        let compressed = self.compressed.get_ref().as_slice();
        move || {
            // The stream has no end yet, which is an error after its last line.
            let lines = BufReader::new(GzDecoder::new(compressed)).lines().map_while(Result::ok);
            let masked =
                lines.filter_map(move |line| mask.map_or(Ok(line.clone()), |mask| mask(line)).ok());
            Box::new(masked.filter_map(|line| serde_json::from_str(&line).ok()))
        }
    }

    pub(crate) fn is_cut(&self) -> bool {
        self.cut_at.is_some()
    }

    /// Returns the file's bytes, and whether it reached the limit. If so, it ends at that moment.
    pub(crate) fn finish(
        mut self,
        mut end: End,
        mask: Option<Mask>,
    ) -> io::Result<(Vec<u8>, bool)> {
        if let Some(mask) = mask {
            let events = std::mem::replace(&mut self.compressed, encoder()).finish()?;
            for line in BufReader::new(GzDecoder::new(&events[..])).lines() {
                self.compressed.write_all(mask(line? + "\n")?.as_bytes())?;
            }
        }
        if let Some((time, job)) = self.cut_at.zip(end.evidence.job.as_mut()) {
            (end.time, job.exit_status, job.still_running) = (time.min(end.time), None, true);
            let reason = "the recording reached its size limit, and ends before the job did";
            end.evidence.skipped.push(Skipped::new("the rest of the job", reason));
        }
        self.compressed.write_all(&line(&EndLine { end }))?;
        Ok((self.compressed.finish()?, self.cut_at.is_some()))
    }
}

/// Whether text that has been decompressed starts like a recording.
pub fn is_recording(head: &[u8]) -> bool {
    head.strip_prefix(b"{").is_some_and(|rest| rest.trim_ascii_start().starts_with(FIRST_KEY))
}

/// Whether a file that has not been decompressed is a recording.
pub fn is_recording_file(file: impl Read) -> bool {
    let mut head = [0; 1 + FIRST_KEY.len()];
    GzDecoder::new(file).read_exact(&mut head).is_ok() && is_recording(&head)
}

#[derive(Debug, thiserror::Error)]
pub enum ReplayError {
    #[error("it is a recording in format {0}, and this gpuwhy reads format {FORMAT}; upgrade it")]
    Newer(u32),
    #[error("line {0} of the recording is damaged: {1}")]
    Damaged(usize, serde_json::Error),
    #[error("the recording is cut short")]
    CutShort,
    #[error("a recording may have {} MiB of events at most", MAX_EVENT_BYTES >> 20)]
    TooLarge,
    #[error("a recording may have {MAX_PROCESSES} processes at a time at most")]
    TooManyProcesses,
    #[error("something follows the end of the recording; give each recording as its own file")]
    TrailingText,
    #[error("the recording is cut short or damaged")]
    Read(#[from] io::Error),
}

/// Analyses a decompressed recording. Returns the evidence, and the name of the job's machine.
pub fn replay(text: impl Read) -> Result<(Evidence, Option<String>), ReplayError> {
    let (mut text, mut profile) = (BufReader::new(text), Profile::default());
    let (mut line, mut total_bytes) = (Vec::new(), 0);
    for number in 1.. {
        line.clear();
        let bytes = text.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? as u64;
        let damaged = |error: serde_json::Error| match line.ends_with(b"\n") || !error.is_eof() {
            true => ReplayError::Damaged(number, error),
            false if bytes == MAX_LINE_BYTES => ReplayError::TooLarge,
            false => ReplayError::CutShort,
        };
        total_bytes += bytes;
        if number == 1 {
            let header: Header = serde_json::from_slice(&line).map_err(damaged)?;
            if header.gpuwhy_recording > FORMAT {
                return Err(ReplayError::Newer(header.gpuwhy_recording));
            }
        } else if line.starts_with(END_LINE) {
            let EndLine { mut end } = serde_json::from_slice(&line).map_err(damaged)?;
            // Only reading to the end verifies gzip's checksum.
            if !gpuwhy_sys::read_up_to(text, MAX_LINE_BYTES)?.trim_ascii().is_empty() {
                return Err(ReplayError::TrailingText);
            }
            let node = end.node.take();
            return Ok((profile.summarize(end), node));
        } else if total_bytes > MAX_EVENT_BYTES {
            break;
        } else {
            let event = serde_json::from_slice(&line).map_err(damaged)?;
            let sampled =
                if let Event::Sample(sample) = &event { sample.processes.len() } else { 0 };
            if sampled.max(profile.live_processes()) > MAX_PROCESSES {
                return Err(ReplayError::TooManyProcesses);
            }
            profile.apply(event);
        }
    }
    Err(ReplayError::TooLarge)
}

#[cfg(test)]
mod tests;
