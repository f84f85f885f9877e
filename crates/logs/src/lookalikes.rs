//! Tells a status that a library returned from text that only looks like one.

use gpuwhy_evidence::Api;

use super::spot::{Spot, head, tail};

/// Words that make the "error" after them a difference between two results.
const MEASURE_WORDS: [&str; 13] = [
    "max", "maximum", "mean", "average", "avg", "abs", "absolute", "rel", "relative", "rms", "l2",
    "vs", "versus",
];

/// CUDA has one status for the GPU's memory and for pinned memory of the host.
const HOST_WORDS: [&str; 6] =
    ["bytes on host", "pinned", "hostalloc", "mallochost", "allochost", "hostregister"];
/// The calls, and how llama.cpp and Ollama word their failure.
const DRIVER_START_WORDS: [&str; 5] = [
    "cuinit",
    "getdevicecount",
    "devicegetcount",
    "ggml_cuda_init: failed to initialize",
    "driver library init failure",
];
const LATER_CALL_WORDS: [&str; 8] =
    ["malloc", "memalloc", "allocate", "create", "cuctx", "primaryctx", " context", "setdevice"];
/// What test runners print beside a test's name.
const VERDICTS: [&str; 5] = [" PASSED", "[ OK ]", "[ RUN ]", "... ok", "--- PASS"];
/// What compilers say of a name that an old header lacks.
const UNDECLARED: [&str; 4] = ["undeclared", "was not declared", "is undefined", "did you mean"];
const INITIALIZATION_ERROR: u32 = 3;

fn nearby_in_line(spot: Spot) -> String {
    [tail(spot.before_in_line(), 120), spot.text(), spot.after_in_line(120)].concat()
}

pub(crate) fn is_about_host_memory(spot: Spot) -> bool {
    let line = nearby_in_line(spot).to_ascii_lowercase();
    HOST_WORDS.iter().any(|word| line.contains(word))
}

/// Whether a status is that of the call that starts the driver, before any GPU is opened.
pub(crate) fn is_of_the_drivers_start(spot: Spot) -> bool {
    // ONNX Runtime names the call last, after a path.
    let line = [tail(spot.before_in_line(), 120), spot.text(), spot.after_in_line(400)]
        .concat()
        .to_ascii_lowercase();
    let has_any = |words: &[&str]| words.iter().any(|word| line.contains(word));
    has_any(&DRIVER_START_WORDS) && !has_any(&LATER_CALL_WORDS)
}

/// NVIDIA's images try forward compatibility first, quote why it failed, and start without it.
pub(crate) fn is_of_a_trial(spot: Spot) -> bool {
    tail(spot.before(), 200).rsplit_once("[[").is_some_and(|(lead, quoted)| {
        lead.trim_end().ends_with("unavailable:") && !quoted.contains("]]")
    })
}

/// Whether the number that ends a match is a measurement, a time or a count, and no status.
pub(crate) fn is_quantity(number: u32, spot: Spot) -> bool {
    let phrase = spot.text().trim_end_matches(|c: char| c.is_ascii_digit());
    if phrase.len() == spot.text().len() {
        return false;
    }
    let goes_on = matches!(
        spot.after().as_bytes(),
        [b'.' | b',' | b':' | b'/' | b'-', b'0'..=b'9', ..] | [b'%', ..] | [b' ', b'%', ..]
    );
    let is_negative = phrase.strip_suffix('-').is_some_and(|own| own.ends_with([' ', ':', '=']));
    let word = spot.before_in_line().trim_end_matches([' ', '.']).rsplit([' ', '(', '[']).next();
    let is_measured = MEASURE_WORDS.iter().any(|own| own.eq_ignore_ascii_case(word.unwrap_or("")));
    let next = head(spot.after(), 8).to_ascii_lowercase();
    let precedes = |words: &[&str]| words.iter().any(|own| next.starts_with(own));
    // deviceQuery spells a status out after an arrow. 3 is often quoted without, and is a rare count.
    let is_bare = phrase.trim_end_matches([' ', ':', '\n']).ends_with("returned")
        && number != INITIALIZATION_ERROR
        && !["->", "result"].iter().any(|own| next.trim_start().starts_with(own));
    let counts_gpus = number <= 16
        && phrase.to_ascii_lowercase().contains("count")
        && (is_bare || precedes(&[" device", " gpu", " cuda d"]));
    // As in "2 tests passed". A line may also have been wrapped just there.
    let starts_a_sentence = phrase.ends_with('\n')
        && !phrase.trim_end().ends_with([':', '='])
        && matches!(next.as_bytes(), [b' ', b'a'..=b'z', ..])
        && !precedes(&[" at ", " in ", " on ", " from ", " wh", " during"]);
    goes_on || is_negative || is_measured || counts_gpus || starts_a_sentence
}

/// False for part of a longer name, for ordinary words, and for source code or a test about it.
pub(crate) fn is_reported_name(spot: Spot) -> bool {
    let continues = spot.after().starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_');
    let (before, line) = (spot.before_in_line().trim_end(), nearby_in_line(spot));
    !continues
        && !spot.before().ends_with('_')
        && !VERDICTS.iter().chain(&UNDECLARED).any(|words| line.contains(words))
        && !spot.text().contains(' ')
        && !["==", "!=", "case", "except", "enumeration value '"]
            .iter()
            .any(|code| before.ends_with(code))
}

/// The library named last before everyday words, when they follow it as a status does.
pub(crate) fn speaker(spot: Spot) -> Option<Api> {
    // The kernel's own "Out of memory: Killed process" may follow any line.
    // TensorFlow's "UNKNOWN ERROR (303)" is a number that it has no name for.
    if spot.after().starts_with(": Kill")
        || spot.text() == "UNKNOWN ERROR" && spot.after().trim_start().starts_with('(')
    {
        return None;
    }
    let before = tail(spot.before(), 120).to_ascii_lowercase();
    let before = before.trim_end_matches([' ', '\n', '\'', '"']);
    let is_status = before.ends_with([':', ')', '(', '=', '-', '>', ',', ']'])
        || before.ends_with(|c: char| c.is_ascii_digit())
        || ["cuda", "error", "failure", "with"].iter().any(|word| before.ends_with(word));
    // One line break may be a wrap; what lies beyond two is another message.
    let sentence =
        before.rmatch_indices('\n').nth(1).map_or(before, |(position, _)| &before[position..]);
    let speakers = [
        ("cuda", Some(Api::Cuda)),
        ("cuinit", Some(Api::Cuda)),
        ("cumem", Some(Api::Cuda)),
        ("cuctx", Some(Api::Cuda)),
        ("nvml", Some(Api::Nvml)),
        ("nvidia-container-cli", None),
        ("pinned memory", None),
        (": task", None),
        ("device handle", None),
    ];
    let last = speakers
        .into_iter()
        .filter_map(|(word, api)| Some((sentence.rfind(word)?, api)))
        .max_by_key(|(at, _)| *at);
    let (at, api) = last.filter(|_| is_status)?;
    // A line of several words is another program's, unless the one before broke off in an error.
    let is_another_line = sentence[at..].split_once('\n').is_some_and(|(first, second)| {
        second.contains(' ') && !["err", "fail"].iter().any(|word| first.contains(word))
    });
    api.filter(|_| !is_another_line)
}
