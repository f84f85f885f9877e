//! Which commands are run, and which is compared with which.

use anyhow::{Result, bail, ensure};
use gpuwhy_evidence::Varied;
use itertools::Itertools;

use super::template;

pub const MAX_SIDES: usize = 64;

/// A `--vary`.
#[derive(Clone)]
pub struct Variable {
    pub name: String,
    pub values: Vec<String>,
}

/// One command with one value for each variable.
pub struct Candidate {
    pub command: String,
    pub varied: Vec<Varied>,
    /// As it was given, on one line.
    pub template: String,
    pub output_files: Vec<String>,
    /// The position of its baseline. For a baseline, that is its own position.
    pub baseline: usize,
}

/// Several commands are compared with each other, under each choice of values. A single one is
/// compared across the first variable that is not all numbers, since those are usually sizes.
pub fn plan(
    commands: &[String],
    variables: &[Variable],
    output_files: &[String],
) -> Result<Vec<Candidate>> {
    ensure!(commands.iter().all(|command| !command.trim().is_empty()), "a --run is empty");
    let counts = variables.iter().map(|variable| variable.values.len());
    let sides = counts.fold(commands.len(), usize::saturating_mul);
    ensure!(sides <= MAX_SIDES, "that makes more than {MAX_SIDES} commands; vary less at a time");
    let is_choice = |variable: &Variable| commands.len() == 1 && variable.values.len() > 1;
    let is_words = |variable: &Variable| {
        is_choice(variable) && variable.values.iter().any(|text| text.parse::<f64>().is_err())
    };
    let compared = variables.iter().position(is_words).or(variables.iter().position(is_choice));
    let group_size = compared.map_or(commands.len(), |position| variables[position].values.len());
    if group_size < 2 {
        bail!("there is nothing to compare: give --run twice, or --vary with several values");
    }
    if let Some(name) = variables.iter().map(|variable| &variable.name).duplicates().next() {
        bail!("--vary {name} is given twice");
    }
    let mut values = Vec::new();
    for (position, Variable { name, values: texts }) in variables.iter().enumerate() {
        let is_exported = !commands.iter().any(|command| template::has(command, name));

        let is_alike = |placeholder: &&str| {
            let [a, b] = [placeholder, name.as_str()].map(str::to_lowercase);
            variables.iter().all(|variable| variable.name != *placeholder)
                && (a.starts_with(&b)
                    || b.starts_with(&a)
                    || placeholder.to_uppercase() == *placeholder)
        };
        let mut placeholders = commands.iter().flat_map(|command| template::placeholders(command));
        if let Some(placeholder) = placeholders.find(is_alike).filter(|_| is_exported) {
            bail!(
                "the commands have no {{{name}}}, but they have {{{placeholder}}}; is that misspelt?"
            );
        }
        let is_condition = compared != Some(position);
        let varied = |text| Varied { name: name.clone(), text, is_exported, is_condition };
        values.push(texts.iter().cloned().map(varied).collect::<Vec<_>>());
    }
    // The last one changes fastest, which keeps each group of compared commands together.
    values.sort_by_key(|values| values.iter().any(|value| !value.is_condition));
    let mut all = Vec::new();
    for varied in values.into_iter().multi_cartesian_product() {
        for text in commands {
            let fill = |file: &String| {
                varied.iter().fold(file.clone(), |file, value| {
                    file.replace(&format!("{{{}}}", value.name), &value.text)
                })
            };
            all.push(Candidate {
                template: text.replace("\\\n", "").replace(['\n', '\t'], " "),
                command: template::fill(text, &varied),
                output_files: output_files.iter().map(fill).collect(),
                varied: varied.clone(),
                baseline: all.len() / group_size * group_size,
            });
        }
    }
    Ok(all)
}
