//! Tells a status that a library returned from text that only looks like one.
//!
//! Add no word here. Answer a new false alarm with a lower confidence in its finding's rule.

use gpuwhy_evidence::Api;

use crate::span::{Span, head, tail};

/// After these, "error" is a numerical error, as in `Max CUDA error: 2`.
const MEASURE_WORDS: [&str; 13] = [
    "max", "maximum", "mean", "average", "avg", "abs", "absolute", "rel", "relative", "rms", "l2",
    "vs", "versus",
];

/// CUDA reports "out of memory" for pinned host memory too. These words show that it is meant.
const HOST_WORDS: [&str; 6] =
    ["bytes on host", "pinned", "hostalloc", "mallochost", "allochost", "hostregister"];
/// The calls that start the driver, and how llama.cpp and Ollama word their failure.
const DRIVER_START_WORDS: [&str; 5] = [
    "cuinit",
    "getdevicecount",
    "devicegetcount",
    "ggml_cuda_init: failed to initialize",
    "driver library init failure",
];
/// Calls that can only fail once the driver has started.
const LATER_CALL_WORDS: [&str; 8] =
    ["malloc", "memalloc", "allocate", "create", "cuctx", "primaryctx", " context", "setdevice"];
/// What test runners print beside a test's name.
const TEST_RESULTS: [&str; 5] = [" PASSED", "[ OK ]", "[ RUN ]", "... ok", "--- PASS"];
/// What compilers say of a name that an old header lacks.
const UNDECLARED: [&str; 4] = ["undeclared", "was not declared", "is undefined", "did you mean"];
/// What stands before a name that source code tests for, or that a compiler quotes.
const CODE_BEFORE_NAME: [&str; 5] = ["==", "!=", "case", "except", "enumeration value '"];
const INITIALIZATION_ERROR: u32 = 3;

/// The span with up to 120 bytes of its line before it, and `bytes_after` after it.
fn nearby_in_line(span: Span, bytes_after: usize) -> String {
    [tail(span.before_in_line(), 120), span.text(), span.after_in_line(bytes_after)].concat()
}

pub(crate) fn is_about_host_memory(span: Span) -> bool {
    let line = nearby_in_line(span, 120).to_ascii_lowercase();
    HOST_WORDS.iter().any(|word| line.contains(word))
}

/// Whether a status comes from the call that starts the driver, before any GPU is opened.
pub(crate) fn is_from_driver_start(span: Span) -> bool {
    // ONNX Runtime names the call last, after a path.
    let line = nearby_in_line(span, 400).to_ascii_lowercase();
    let has_any = |words: &[&str]| words.iter().any(|word| line.contains(word));
    has_any(&DRIVER_START_WORDS) && !has_any(&LATER_CALL_WORDS)
}

/// NVIDIA's container images try forward compatibility, print `unavailable: [[STATUS]]` if it
/// fails, and then start normally. Returns whether the span is inside those brackets.
pub(crate) fn is_in_compat_check(span: Span) -> bool {
    tail(span.before(), 200).rsplit_once("[[").is_some_and(|(before, quoted)| {
        before.trim_end().ends_with("unavailable:") && !quoted.contains("]]")
    })
}

/// Whether the number that ends a match is a measurement, a time or a count, not a status.
pub(crate) fn is_quantity(number: u32, span: Span) -> bool {
    let phrase = span.text().trim_end_matches(|c: char| c.is_ascii_digit());
    if phrase.len() == span.text().len() {
        return false;
    }
    let number_continues = matches!(
        span.after().as_bytes(),
        [b'.' | b',' | b':' | b'/' | b'-', b'0'..=b'9', ..] | [b'%', ..] | [b' ', b'%', ..]
    );
    let is_negative = phrase.strip_suffix('-').is_some_and(|text| text.ends_with([' ', ':', '=']));
    let word = span.before_in_line().trim_end_matches([' ', '.']).rsplit([' ', '(', '[']).next();
    let word = word.unwrap_or_default();
    let is_measured = MEASURE_WORDS.iter().any(|known| known.eq_ignore_ascii_case(word));
    let next = head(span.after(), 8).to_ascii_lowercase();
    let is_followed_by = |words: &[&str]| words.iter().any(|word| next.starts_with(word));
    // `cudaGetDeviceCount returned 2` may count GPUs. It is a status if deviceQuery's `->` or
    // `Result` follows, or if it is 3, which is a common status and a rare number of GPUs.
    let is_bare = phrase.trim_end_matches([' ', ':', '\n']).ends_with("returned")
        && number != INITIALIZATION_ERROR
        && !["->", "result"].iter().any(|word| next.trim_start().starts_with(word));
    let counts_gpus = number <= 16
        && phrase.to_ascii_lowercase().contains("count")
        && (is_bare || is_followed_by(&[" device", " gpu", " cuda d"]));
    // A number that starts a line may start a sentence ("2 tests passed"), unless the words after
    // it show that a message was wrapped there ("2 at a.cu:5").
    let starts_a_sentence = phrase.ends_with('\n')
        && !phrase.trim_end().ends_with([':', '='])
        && matches!(next.as_bytes(), [b' ', b'a'..=b'z', ..])
        && !is_followed_by(&[" at ", " in ", " on ", " from ", " wh", " during"]);
    number_continues || is_negative || is_measured || counts_gpus || starts_a_sentence
}

/// Whether a status name was printed as a result. It was not if it is part of a longer name, is
/// ordinary words with spaces, or stands in source code or in the name of a test.
pub(crate) fn is_reported_name(span: Span) -> bool {
    let continues = span.after().starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_');
    let (before, line) = (span.before_in_line().trim_end(), nearby_in_line(span, 120));
    !continues
        && !span.before().ends_with('_')
        && !TEST_RESULTS.iter().chain(&UNDECLARED).any(|words| line.contains(words))
        && !span.text().contains(' ')
        && !CODE_BEFORE_NAME.iter().any(|code| before.ends_with(code))
}

/// Which library, if any, reports a generic message such as "out of memory": the one named last
/// before it, provided that the message follows as a status does, as in `CUDA error: `.
pub(crate) fn reporting_library(span: Span) -> Option<Api> {
    // The kernel's own "Out of memory: Killed process" may follow any line.
    // TensorFlow's "UNKNOWN ERROR (303)" is a number that it has no name for.
    if span.after().starts_with(": Kill")
        || span.text() == "UNKNOWN ERROR" && span.after().trim_start().starts_with('(')
    {
        return None;
    }
    let before = tail(span.before(), 120).to_ascii_lowercase();
    let before = before.trim_end_matches([' ', '\n', '\'', '"']);
    let is_status = before.ends_with([':', ')', '(', '=', '-', '>', ',', ']'])
        || before.ends_with(|c: char| c.is_ascii_digit())
        || ["cuda", "error", "failure", "with"].iter().any(|word| before.ends_with(word));
    // One line break may be a wrap; what lies beyond two is another message.
    let sentence =
        before.rmatch_indices('\n').nth(1).map_or(before, |(position, _)| &before[position..]);
    // `None` marks a source that is not a GPU library, such as Slurm's `: task`.
    let sources = [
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
    let named = sources.into_iter().filter_map(|(word, api)| Some((sentence.rfind(word)?, api)));
    let (at, api) = named.max_by_key(|(at, _)| *at).filter(|_| is_status)?;
    // If the library is named in the line above, that line must be the start of an error message.
    let is_another_line = sentence[at..].split_once('\n').is_some_and(|(first, second)| {
        second.contains(' ') && !["err", "fail"].iter().any(|word| first.contains(word))
    });
    api.filter(|_| !is_another_line)
}
