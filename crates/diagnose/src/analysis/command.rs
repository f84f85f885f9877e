//! Splits a job's command into variables, program and arguments, to say which of them changed.

use gpuwhy_evidence::{Evidence, Varied};

use crate::words;

pub(crate) struct Command {
    /// The variables that it sets, ahead of the program or through `--vary`.
    pub variables: Vec<(String, String)>,
    pub program: Option<String>,
    /// With any `{NAME}` left in place.
    pub arguments: String,
    /// Each `{NAME}` of `--vary` with its value.
    pub placeholders: Vec<(String, String)>,
}

fn assignment(word: &str) -> Option<(&str, &str)> {
    word.split_once('=').filter(|(name, _)| words::is_variable_name(name))
}

/// `words` is the job's command line. The template of `compare --run` is used instead, if any.
pub(crate) fn of(evidence: &Evidence, words: Option<Vec<String>>) -> Option<Command> {
    let template = evidence.repeats.as_ref().and_then(|repeats| repeats.template.as_ref());
    let all = match template {
        Some(text) => shlex::split(text).unwrap_or_else(|| vec![text.clone()]),
        None => words?,
    };
    let varied = || evidence.repeats.iter().flat_map(|repeats| &repeats.varied);
    let placeholder = |name: &str| format!("{{{name}}}");
    let replace =
        |text: String, value: &Varied| text.replace(&placeholder(&value.name), &value.text);
    let fill = |text: &str| varied().fold(text.to_owned(), replace);
    let leading = all.iter().take_while(|word| *word == "env" || assignment(word).is_some());
    let (before, rest) = all.split_at(leading.count());
    let (exported, mut used): (Vec<_>, Vec<_>) = varied().partition(|value| value.is_exported);
    let exported = exported.iter().map(|value| (&*value.name, &*value.text));
    let variables = before.iter().filter_map(|word| assignment(word)).chain(exported);
    let arguments = rest.get(1..).unwrap_or_default().join(" ");
    // Masking can hide a placeholder, so one counts unless it is seen outside the arguments.
    let is_elsewhere = |placeholder: &str| {
        !arguments.contains(placeholder) && all.iter().any(|word| word.contains(placeholder))
    };
    used.retain(|value| !is_elsewhere(&placeholder(&value.name)));
    Some(Command {
        variables: variables.map(|(name, text)| (name.to_owned(), fill(text))).collect(),
        program: rest.first().map(|word| fill(word)),
        placeholders: used.iter().map(|arg| (placeholder(&arg.name), arg.text.clone())).collect(),
        arguments,
    })
}
