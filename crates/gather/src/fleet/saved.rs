//! Reads files and standard input on all cores, and works out whose each report is.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, BufReader};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use gpuwhy_evidence::Absence;
use rayon::prelude::*;

use super::stream::{Piece, Splitter};
use super::{Collected, Parsed, rubbish};
use crate::job::process::signals::Signals;
use crate::text::{self, InputError};

const BUFFER_BYTES: usize = 64 << 10;
const POLL: Duration = Duration::from_millis(50);
/// After Ctrl-C, what a dying kubectl has already written is still read.
const LAST_CALL: Duration = Duration::from_millis(500);

enum Event<T> {
    /// With the name that a damaged one still shows.
    Value {
        label: Option<String>,
        parsed: Parsed<T>,
        named: Option<String>,
    },
    Other(Piece),
    Failed(InputError),
    Done,
}

/// What one input showed.
struct Input<T> {
    reports: Vec<(Option<String>, T)>,
    /// By label.
    greeted: BTreeMap<Option<String>, Vec<String>>,
    answered: BTreeSet<Option<String>>,
    silent: BTreeMap<Option<String>, Absence>,
    named: Vec<(String, Absence)>,
    unreadable: Option<String>,
    is_done: bool,
}

/// The `"node"` of a report that cannot be parsed.
fn name_in(bytes: &[u8]) -> Option<String> {
    let after = &bytes[memchr::memmem::find(&bytes[..bytes.len().min(4096)], b"\"node\":")? + 7..];
    serde_json::Deserializer::from_slice(after).into_iter().next()?.ok()
}

fn read_one<T: Send>(
    path: &Path,
    parse: &(impl Fn(&[u8]) -> Vec<Parsed<T>> + Sync),
    send: impl Fn(Event<T>) + Sync,
) {
    let handle = |piece: io::Result<Piece>| match piece {
        Ok(Piece::Json { label, bytes }) => {
            for parsed in parse(&bytes) {
                let named = matches!(parsed, Parsed::Rubbish(_)).then(|| name_in(&bytes)).flatten();
                send(Event::Value { label: label.clone(), parsed, named });
            }
        }
        Ok(other) => send(Event::Other(other)),
        Err(error) => send(Event::Failed(error.into())),
    };
    let is_stream = path == Path::new("-");
    let opened = if is_stream {
        text::decode(io::stdin())
    } else {
        File::open(path).map_err(InputError::from).and_then(text::decode)
    };
    match opened.map(|text| Splitter::new(BufReader::with_capacity(BUFFER_BYTES, text))) {
        Ok(pieces) if is_stream || path.metadata().is_ok_and(|own| own.len() > 4 << 20) => {
            pieces.par_bridge().for_each(handle)
        }
        Ok(pieces) => pieces.for_each(handle),
        Err(error) => send(Event::Failed(error)),
    }
    send(Event::Done);
}

impl<T> Input<T> {
    fn new() -> Self {
        let (reports, greeted, answered, silent, named) = Default::default();
        Self { reports, greeted, answered, silent, named, unreadable: None, is_done: false }
    }

    fn add(&mut self, event: Event<T>) {
        match event {
            Event::Value { label, parsed: Parsed::Report(name, report), .. } => {
                self.reports.push((name.or(label.clone()), report));
                self.answered.insert(label);
            }
            Event::Value { label, parsed: Parsed::Refused(reason), .. } => {
                self.unreadable = Some(reason);
                self.answered.insert(label);
            }
            Event::Value { label, parsed: Parsed::Rubbish(reason), named: Some(name) } => {
                self.named.push((name, Absence::unreachable(reason)));
                self.answered.insert(label);
            }
            Event::Value { label, parsed: Parsed::Rubbish(reason), .. } => {
                drop(self.silent.insert(label, Absence::unreachable(reason)))
            }
            Event::Other(Piece::Greeting { label, node }) => {
                self.greeted.entry(label).or_default().push(node)
            }
            Event::Other(Piece::Text { label, line }) => {
                self.silent
                    .entry(label)
                    .or_insert_with(|| rubbish("its answer is no report", &line));
            }
            Event::Other(Piece::Json { .. }) => {}
            Event::Failed(InputError::Unreadable(error)) => {
                self.unreadable = Some(error.to_string())
            }
            Event::Failed(error) => {
                drop(self.silent.insert(
                    None,
                    Absence::unreachable(format!("its answer is no report: {error}")),
                ))
            }
            Event::Done => self.is_done = true,
        }
    }

    fn finish(mut self, path: &Path, into: &mut Collected<T>) {
        let is_stream = path == Path::new("-");
        let shown =
            if is_stream { "standard input".to_owned() } else { path.display().to_string() };
        let file = path
            .file_name()
            .filter(|_| !is_stream)
            .map_or(shown.clone(), |name| name.to_string_lossy().into());
        let file = [".gz", ".json", ".jsonl", ".log", ".out", ".txt"]
            .iter()
            .fold(&*file, |name, end| name.trim_end_matches(end))
            .to_owned();
        let is_blank =
            self.answered.is_empty() && self.greeted.is_empty() && self.unreadable.is_none();
        into.absent.append(&mut self.named);
        for (label, nodes) in &self.greeted {
            let absence = match self.silent.remove(label).filter(|_| label.is_some()) {
                Some(absence) => absence,
                None if self.is_done => Absence::unreachable("it started, and has not finished"),
                None => Absence::excused("it had not finished when gpuwhy was interrupted"),
            };
            into.absent.extend(nodes.iter().map(|node| (node.clone(), absence.clone())));
        }
        // In plain text, what looks like a label is more likely a time or a line number.
        let has_labels = self.answered.iter().chain(self.greeted.keys()).any(Option::is_some);
        let unlabelled = self.silent.get(&None).or(self.silent.values().next()).cloned();
        let is_node = |label: &String| {
            !self.answered.contains(&Some(label.clone()))
                && (has_labels || label.starts_with("pod/"))
        };
        let before = into.absent.len();
        into.absent.extend(
            self.silent
                .iter()
                .filter_map(|(label, own)| Some((label.clone().filter(is_node)?, own.clone()))),
        );
        if is_blank && into.absent.len() == before {
            let absence =
                unlabelled.unwrap_or_else(|| Absence::unreachable("its answer is no report"));
            match (self.is_done, is_stream) {
                (false, _) => into
                    .absent
                    .push((file.clone(), Absence::excused("gpuwhy was interrupted first"))),
                (true, true) => self.unreadable = Some("it holds no report".to_owned()),
                (true, false) => into.absent.push((file.clone(), absence)),
            }
        }
        into.unreadable.extend(self.unreadable.map(|reason| (shown, reason)));
        let is_one = self.reports.iter().filter(|(name, _)| name.is_none()).count() == 1;
        for (number, (name, report)) in (1..).zip(self.reports) {
            let fallback = || if is_one { file.clone() } else { format!("{file}#{number}") };
            into.reports.push((name.unwrap_or_else(fallback), report));
        }
    }
}

/// `-` is standard input. It must be called before any thread starts.
pub fn read<T: Send + 'static>(
    paths: &[PathBuf],
    parse: impl Fn(&[u8]) -> Vec<Parsed<T>> + Send + Sync + 'static,
) -> io::Result<Collected<T>> {
    let signals = Signals::hold();
    let (sender, events): (Sender<(usize, Event<T>)>, _) = mpsc::channel();
    let all = paths.to_vec();
    // It is left behind if a stream never ends.
    std::thread::Builder::new().spawn(move || {
        all.par_iter().enumerate().for_each(|(position, path)| {
            read_one(path, &parse, |event| drop(sender.send((position, event))))
        });
    })?;
    let mut inputs: Vec<Input<T>> = paths.iter().map(|_| Input::new()).collect();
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
    for (mut input, path) in inputs.into_iter().zip(paths) {
        // Ctrl-C also ends the stream, which then only seems complete.
        input.is_done &= collected.interruption.is_none() || path != Path::new("-");
        input.finish(path, &mut collected);
    }
    Ok(collected)
}
