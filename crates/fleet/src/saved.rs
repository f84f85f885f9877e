//! Reads files and standard input on all cores.

use std::fs::File;
use std::io::{self, BufReader};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use rayon::prelude::*;

use super::input::{Event, Input};
use super::stream::{Piece, START_BYTES, Splitter};
use super::{Collected, Parsed};
use gpuwhy_logs::{self as text, InputError};
use gpuwhy_sys::signals::Signals;
use gpuwhy_sys::ulimit::in_parallel;

/// A larger file probably holds many reports, which are parsed side by side.
const LARGE_BYTES: u64 = 4 << 20;
const BUFFER_BYTES: usize = 64 << 10;
const POLL: Duration = Duration::from_millis(50);
/// After Ctrl-C, what a dying kubectl has already written is still read.
const LAST_CALL: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct Source {
    /// `-` is standard input.
    pub path: PathBuf,
    /// It was not merely found in a folder.
    pub is_named: bool,
}

impl Source {
    pub(super) fn is_stream(&self) -> bool {
        self.path == Path::new("-")
    }

    /// Whether it stands for a node even if it holds no report.
    pub(super) fn is_a_nodes(&self, is_among_reports: bool) -> bool {
        self.path.file_name().is_some_and(|name| name.to_string_lossy().contains(".json"))
            || self.is_named && is_among_reports
    }

    pub(super) fn shown(&self) -> String {
        if self.is_stream() { "standard input".to_owned() } else { self.path.display().to_string() }
    }

    pub(super) fn node_name(&self) -> String {
        let file = self.path.file_name().filter(|_| !self.is_stream());
        let file = file.map_or(self.shown(), |name| name.to_string_lossy().into());
        let ends = [".gz", ".json", ".jsonl", ".log", ".out", ".txt"];
        ends.iter().fold(&*file, |name, end| name.trim_end_matches(end)).to_owned()
    }
}

/// The `"node"` of a report that cannot be parsed.
fn name_in(bytes: &[u8]) -> Option<String> {
    let after =
        &bytes[memchr::memmem::find(&bytes[..bytes.len().min(START_BYTES)], b"\"node\":")? + 7..];
    serde_json::Deserializer::from_slice(after).into_iter().next()?.ok()
}

fn read_one<T: Send>(
    source: &Source,
    parse: &(impl Fn(&[u8]) -> Vec<Parsed<T>> + Sync),
    send: impl Fn(Event<T>) + Sync,
) {
    let handle = |piece: io::Result<Piece>| match piece {
        Ok(Piece::Json { label, bytes }) => {
            for parsed in parse(&bytes) {
                let named =
                    (!matches!(parsed, Parsed::Report(..))).then(|| name_in(&bytes)).flatten();
                send(Event::Value { label: label.clone(), parsed, named });
            }
        }
        Ok(Piece::TooLong { label, start }) => {
            let parsed = Parsed::Refused("a report in it is past the limit of 32 MiB".to_owned());
            send(Event::Value { label, parsed, named: name_in(&start) })
        }
        Ok(other) => send(Event::Other(other)),
        Err(error) => send(Event::Failed(error.into())),
    };
    let (path, is_stream) = (&source.path, source.is_stream());
    let opened = if is_stream {
        text::decode(io::stdin())
    } else {
        File::open(path).map_err(InputError::from).and_then(text::decode)
    };
    match opened.map(|text| Splitter::new(BufReader::with_capacity(BUFFER_BYTES, text))) {
        Ok(pieces) if is_stream || path.metadata().is_ok_and(|own| own.len() > LARGE_BYTES) => {
            pieces.par_bridge().for_each(handle)
        }
        Ok(pieces) => pieces.for_each(handle),
        Err(error) => send(Event::Failed(error)),
    }
    send(Event::Done);
}

/// It must be called before any thread starts.
pub fn read<T: Send + 'static>(
    sources: &[Source],
    parse: impl Fn(&[u8]) -> Vec<Parsed<T>> + Send + Sync + 'static,
) -> io::Result<Collected<T>> {
    let signals = Signals::hold();
    let (sender, events): (Sender<(usize, Event<T>)>, _) = mpsc::channel();
    let all = sources.to_vec();
    // It is left behind if a stream never ends.
    let reader = std::thread::Builder::new().spawn(move || {
        in_parallel(usize::MAX, || {
            all.par_iter().enumerate().for_each(|(position, source)| {
                read_one(source, &parse, |event| drop(sender.send((position, event))))
            })
        })
    });
    reader.map_err(|error| io::Error::other(format!("cannot start a thread: {error}")))?;
    let mut inputs: Vec<Input<T>> = sources.iter().map(|_| Input::new()).collect();
    let (mut collected, mut deadline) = (Collected::default(), None);
    while deadline.is_none_or(|deadline| Instant::now() < deadline) {
        match events.recv_timeout(POLL) {
            Ok((position, event)) => inputs[position].add(event),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => deadline = Some(Instant::now()),
        }
        if let Some(signal) = signals.request_to_end() {
            collected.interruption = Some(signal);
            deadline.get_or_insert(Instant::now() + LAST_CALL);
        }
    }
    let has_reports = inputs.iter().any(Input::has_answers);
    for (mut input, source) in inputs.into_iter().zip(sources) {
        // Ctrl-C also ends the stream, which then only seems complete.
        input.is_done &= collected.interruption.is_none() || !source.is_stream();
        input.finish(source, has_reports, &mut collected);
    }
    Ok(collected)
}
