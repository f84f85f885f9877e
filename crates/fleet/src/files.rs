//! Reads saved reports from files and standard input, on all cores.

use std::fs::File;
use std::io::{self, BufReader};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use gpuwhy_evidence::Absence;
use gpuwhy_logs::{InputError, decode};
use gpuwhy_sys::lock;
use gpuwhy_sys::signals::Signals;
use gpuwhy_sys::ulimit::in_parallel;
use rayon::prelude::*;

use crate::input::{Input, Source};
use crate::stream::{Label, Piece, Splitter};
use crate::{Collected, MAX_REPORT_BYTES, NO_REPORT, Parse, Parsed, unreachable_with_output};

/// A larger file probably holds many reports, which are then parsed in parallel.
const LARGE_BYTES: u64 = 4 << 20;
const BUFFER_BYTES: usize = 64 << 10;
const POLL: Duration = Duration::from_millis(50);
/// After Ctrl-C, reading goes on this long, for what a dying kubectl has already written.
const GRACE_PERIOD: Duration = Duration::from_millis(500);

fn read_source<T: Send>(source: &Source, parse: &Parse<T>, input: &Mutex<Input<T>>) {
    let add = |piece: io::Result<(Label, Piece)>| match piece {
        Ok((label, Piece::Json(json))) => {
            let values = match json.len() {
                ..=MAX_REPORT_BYTES => parse(&json),
                _ => vec![Parsed::Unsupported("a report in it is past the limit of 32 MiB".into())],
            };
            values.into_iter().for_each(|value| lock(input).add(label.clone(), value, &json));
        }
        Ok((label, Piece::Started(node))) => {
            lock(input).started.entry(label).or_default().push(node)
        }
        Ok((label, Piece::Text(line))) => {
            lock(input).failures.entry(label).or_insert(unreachable_with_output(NO_REPORT, &line));
        }
        Err(error) => lock(input).read_error = Some(error.to_string()),
    };
    let text = match source.is_stdin() {
        true => decode(io::stdin()),
        false => File::open(&source.path).map_err(InputError::from).and_then(decode),
    };
    let is_large = || source.path.metadata().is_ok_and(|file| file.len() > LARGE_BYTES);
    match text.map(|text| Splitter::new(BufReader::with_capacity(BUFFER_BYTES, text))) {
        Ok(pieces) if source.is_stdin() || is_large() => pieces.par_bridge().for_each(add),
        Ok(pieces) => pieces.for_each(add),
        Err(InputError::Unreadable(error)) => add(Err(error)),
        Err(error) => {
            let absence = Absence::unreachable(format!("{NO_REPORT}: {error}"));
            lock(input).failures.insert(None, absence);
        }
    }
    lock(input).is_complete = true;
}

/// Reads until the sources end, or until Ctrl-C. It must be called before any thread starts.
pub fn read<T: Send + 'static>(
    sources: Vec<Source>,
    parse: Box<Parse<T>>,
) -> io::Result<Collected<T>> {
    let signals = Signals::hold();
    let inputs: Arc<[_]> =
        sources.into_iter().map(|source| (source, Mutex::new(Input::new()))).collect();
    let (shared, (sender, done)) = (inputs.clone(), mpsc::channel());
    // This thread is abandoned if a stream never ends.
    let reader = std::thread::Builder::new().spawn(move || {
        let read = |(source, input): &(Source, _)| read_source(source, &*parse, input);
        in_parallel(usize::MAX, || shared.par_iter().for_each(read));
        sender.send(())
    });
    reader.map_err(|error| io::Error::other(format!("cannot start a thread: {error}")))?;
    let (mut collected, mut deadline) = (Collected::default(), None);
    while deadline.is_none_or(|deadline| Instant::now() < deadline) {
        if done.recv_timeout(POLL) != Err(RecvTimeoutError::Timeout) {
            deadline = Some(Instant::now());
        }
        if let Some(signal) = signals.request_to_end() {
            collected.interruption = Some(signal);
            deadline.get_or_insert(Instant::now() + GRACE_PERIOD);
        }
    }
    let has_reports = inputs.iter().any(|(_, input)| !lock(input).answered.is_empty());
    for (source, input) in inputs.iter() {
        let mut input = std::mem::replace(&mut *lock(input), Input::new());
        // Ctrl-C also ends the program that writes the stream, which then only seems complete.
        input.is_complete &= collected.interruption.is_none() || !source.is_stdin();
        input.finish(source, has_reports, &mut collected);
    }
    Ok(collected)
}
