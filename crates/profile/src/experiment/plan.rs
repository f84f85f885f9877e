//! Which commands are run, and which is compared with which.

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

#[derive(Debug, thiserror::Error)]
pub enum PlanError {
    #[error("there is nothing to compare: give --run twice, or --vary with several values")]
    OneSide,
    #[error("that makes more than {MAX_SIDES} commands; vary less at a time")]
    TooMany,
    #[error("a --run is empty")]
    Empty,
    #[error("--vary {0} is given twice")]
    Twice(String),
    #[error("the commands have no {{{0}}}, but they have {{{1}}}; is that misspelt?")]
    Misspelt(String, String),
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
) -> Result<Vec<Candidate>, PlanError> {
    if commands.iter().any(|command| command.trim().is_empty()) {
        return Err(PlanError::Empty);
    }
    let counts = variables.iter().map(|variable| variable.values.len());
    if counts.fold(commands.len(), usize::saturating_mul) > MAX_SIDES {
        return Err(PlanError::TooMany);
    }
    let is_choice = |variable: &Variable| commands.len() == 1 && variable.values.len() > 1;
    let is_words = |variable: &Variable| {
        is_choice(variable) && variable.values.iter().any(|text| text.parse::<f64>().is_err())
    };
    let compared = variables.iter().position(is_words).or(variables.iter().position(is_choice));
    let group_size = compared.map_or(commands.len(), |position| variables[position].values.len());
    if group_size < 2 {
        return Err(PlanError::OneSide);
    }
    let mut values = Vec::new();
    for (position, Variable { name, values: texts }) in variables.iter().enumerate() {
        let is_exported = !commands.iter().any(|command| template::has(command, name));
        if variables[..position].iter().any(|other| other.name == *name) {
            return Err(PlanError::Twice(name.clone()));
        }
        let is_alike = |placeholder: &&str| {
            let [a, b] = [placeholder, name.as_str()].map(str::to_lowercase);
            variables.iter().all(|variable| variable.name != *placeholder)
                && (a.starts_with(&b)
                    || b.starts_with(&a)
                    || placeholder.to_uppercase() == *placeholder)
        };
        let mut placeholders = commands.iter().flat_map(|command| template::placeholders(command));
        if let Some(placeholder) = placeholders.find(is_alike).filter(|_| is_exported) {
            return Err(PlanError::Misspelt(name.clone(), placeholder.to_owned()));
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
