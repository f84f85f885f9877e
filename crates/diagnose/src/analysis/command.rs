//! A job's command, taken apart so that a change can be named.

use gpuwhy_evidence::Evidence;

use crate::words;

pub(crate) struct Command {
    /// The variables that it sets, ahead of the program or through `--vary`.
    pub variables: Vec<(String, String)>,
    pub program: Option<String>,
    /// With any `{NAME}` left in place.
    pub arguments: String,
    /// What each of those stood for.
    pub placeholders: Vec<(String, String)>,
}

fn assignment(word: &str) -> Option<(&str, &str)> {
    word.split_once('=').filter(|(name, _)| words::is_variable_name(name))
}

/// `words` are those of its job, as [`crate::analysis::masked::commands`] gives them.
pub(crate) fn of(evidence: &Evidence, words: Option<Vec<String>>) -> Option<Command> {
    let template = evidence.repeats.as_ref().and_then(|repeats| repeats.template.as_ref());
    let all = match template {
        Some(text) => shlex::split(text).unwrap_or_else(|| vec![text.clone()]),
        None => words?,
    };
    let varied = || evidence.repeats.iter().flat_map(|repeats| &repeats.varied);
    let place = |name: &str| format!("{{{name}}}");
    let fill = |text: &str| {
        varied().fold(text.to_owned(), |text, own| text.replace(&place(&own.name), &own.text))
    };
    let leading = all.iter().take_while(|word| *word == "env" || assignment(word).is_some());
    let (before, rest) = all.split_at(leading.count());
    let exported = varied().filter(|own| own.is_exported).map(|own| (&*own.name, &*own.text));
    let variables = before.iter().filter_map(|word| assignment(word)).chain(exported);
    let arguments = rest.get(1..).unwrap_or_default().join(" ");
    // A place may have been masked along with the word around it.
    let is_elsewhere =
        |place: &str| !arguments.contains(place) && all.iter().any(|word| word.contains(place));
    let used = varied().filter(|own| !own.is_exported && !is_elsewhere(&place(&own.name)));
    Some(Command {
        variables: variables.map(|(name, text)| (name.to_owned(), fill(text))).collect(),
        program: rest.first().map(|word| fill(word)),
        placeholders: used.map(|own| (place(&own.name), own.text.clone())).collect(),
        arguments,
    })
}
