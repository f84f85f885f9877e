//! The status codes of NVIDIA's libraries, by name, message or number, in anyone's log.

use gpuwhy_evidence::{Api, ApiError, ErrorCode, Message, MessageKind, error_codes};

use super::lookalikes::{
    is_about_host_memory, is_of_a_trial, is_of_the_drivers_start, is_quantity, is_reported_name,
    speaker,
};
use super::sink::Sink;
use super::source_code::is_source_code;
use super::spot::{Spot, head, tail};

const CUDA_OUT_OF_MEMORY: u32 = 2;
/// Words that show a failed call to be one that starts CUDA or a library.
const START_WORDS: [&str; 8] = [
    "cuinit",
    "devicecount",
    "setdevice",
    "initiali",
    "init fail",
    "_init(",
    "create",
    "primaryctx",
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Spelling {
    Name,
    Message,
    /// Words that any program might print, such as "out of memory".
    Everyday,
}

pub(crate) fn phrases() -> impl Iterator<Item = (&'static str, &'static ErrorCode, Spelling)> {
    error_codes().iter().flat_map(|code| {
        let names = code.names.iter().map(move |name| (*name, code, Spelling::Name));
        names.chain(code.messages.iter().map(move |message| match message.strip_prefix('~') {
            Some(words) => (words, code, Spelling::Everyday),
            None => (*message, code, Spelling::Message),
        }))
    })
}

/// Two statuses can share a message, and then a name in the line says which is meant.
fn stands_by_another_name(code: &ErrorCode, spot: Spot) -> bool {
    let is_twin =
        |other: &&ErrorCode| other.usual_cause == code.usual_cause && other.messages.is_empty();
    let mut names = error_codes().iter().filter(is_twin).flat_map(|other| &other.names);
    names.any(|name| spot.before_in_line().contains(name) || spot.after_in_line(64).contains(name))
}

pub(crate) fn record(code: &ErrorCode, spelling: Spelling, spot: Spot, sink: &mut Sink) {
    let genuine = match spelling {
        Spelling::Name => is_reported_name(spot),
        Spelling::Message => !stands_by_another_name(code, spot),
        Spelling::Everyday => speaker(spot) == Some(code.api),
    };
    if genuine {
        add(code, spot, sink);
    }
}

/// A bare number is read in today's numbering if it can be, and otherwise in the old one.
pub(crate) fn record_number(api: Api, number: u32, spot: Spot, sink: &mut Sink) {
    if is_quantity(number, spot) {
        return;
    }
    let codes = || error_codes().iter().filter(|code| code.api == api);
    if let Some(code) = codes()
        .find(|code| code.code == number)
        .or(codes().find(|code| code.old_code == Some(number)))
    {
        add(code, spot, sink);
    }
}

/// A driver that lacked the memory to start gives that status to every later call, so only the
/// start is recorded.
fn absorbed_by_a_failed_start(spot: Spot, sink: &mut Sink) -> bool {
    if sink.evidence.has(MessageKind::DriverStartLackedMemory) {
        return true;
    }
    let has_failed = is_of_the_drivers_start(spot) && !is_of_a_trial(spot) && !is_source_code(spot);
    if has_failed {
        sink.recognised("CUDA errors");
        sink.evidence.add_message(Message::new(MessageKind::DriverStartLackedMemory, spot.quote()));
    }
    has_failed
}

fn add(code: &ErrorCode, spot: Spot, sink: &mut Sink) {
    let is_of_memory = (code.api, code.code) == (Api::Cuda, CUDA_OUT_OF_MEMORY);
    if is_of_memory && absorbed_by_a_failed_start(spot, sink) {
        return;
    }
    let known = sink.evidence.error(code.api, &[code.code]).map(|error| error.at_start);
    if known == Some(true) || is_of_memory && is_about_host_memory(spot) || is_of_a_trial(spot) {
        return;
    }
    let context = [tail(spot.before(), 160), spot.text(), head(spot.after(), 50)].concat();
    let context = context.to_ascii_lowercase().replace('\n', " ");
    let at_start = START_WORDS.iter().any(|word| context.contains(word));
    if (known.is_none() || at_start) && !is_source_code(spot) {
        sink.recognised(&format!("{} errors", code.api));
        sink.evidence.add_error(ApiError {
            api: code.api,
            code: code.code,
            at_start,
            outdated: false,
            quote: spot.quote(),
        });
    }
}
