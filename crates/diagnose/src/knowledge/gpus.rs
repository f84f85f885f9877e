//! What a GPU's name says about it.

use std::sync::LazyLock;

use gpuwhy_evidence::{Arch, table};

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum Class {
    DataCentre,
    Workstation,
    Geforce,
    Jetson,
}

pub struct Model {
    pub arch: Option<Arch>,
    pub class: Class,
    /// A link narrower than x16 that is normal for it.
    pub normal_lanes: Option<u32>,
    names: Vec<Vec<String>>,
}

static MODELS: LazyLock<Vec<Model>> = LazyLock::new(|| {
    table::rows(include_str!("../../data/gpus.tsv"))
        .map(|[arch, class, lanes, names]| Model {
            arch: table::optional(arch),
            class: table::required(class),
            normal_lanes: table::optional(lanes),
            names: names.split('|').map(words).collect(),
        })
        .collect()
});

/// A name's words in upper case, the same for `rtx4090` and `RTX 4090`.
fn words(name: &str) -> Vec<String> {
    let name = name.to_ascii_uppercase();
    let name = name.replace("RTX", "RTX ").replace("GTX", "GTX ").replace("0TI", "0 TI");
    let parts = name.split(|c: char| !c.is_ascii_alphanumeric());
    parts.filter(|word| !word.is_empty()).map(str::to_owned).collect()
}

fn contains(name: &[String], wanted: &[String]) -> bool {
    name.windows(wanted.len()).any(|window| window == wanted)
}

/// Whether `name` contains `wanted` as whole words: A10 is not in A100.
pub(crate) fn has_words(name: &str, wanted: &str) -> bool {
    contains(&words(name), &words(wanted))
}

/// The model with the longest match. A name that was cut short counts only if all the models that
/// it could be have one architecture.
pub fn by_name(name: &str) -> Option<&'static Model> {
    let rows =
        || MODELS.iter().flat_map(|model| model.names.iter().map(move |known| (model, known)));
    let mut name_words = words(name);
    // nvidia-smi's table cuts names short, even in the middle of a number.
    let is_cut = name.strip_suffix("...").is_some_and(|rest| !rest.ends_with([' ', '-']));
    let cut = name_words.pop_if(|_| is_cut);
    let matches = rows().filter(|(_, known)| contains(&name_words, known));
    if let Some((model, _)) = matches.max_by_key(|(_, known)| known.len()) {
        return Some(model);
    }
    let cut = cut?;
    let mut possible = rows().filter(|(_, known)| {
        (0..known.len()).any(|at| {
            known[at].starts_with(&cut)
                && name_words.ends_with(&known[..at])
                && (at > 0 || cut.len() > 2)
        })
    });
    let (first, _) = possible.next()?;
    possible.all(|(other, _)| other.arch == first.arch).then_some(first)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn look_alike_names_are_told_apart() {
        for (name, expected) in [
            ("NVIDIA A10", Some(86)),
            ("NVIDIA A100-SXM4-80GB", Some(80)),
            ("NVIDIA RTX A1000", Some(86)),
            ("Quadro RTX 6000", Some(75)),
            ("NVIDIA RTX 6000 Ada Gene...", Some(89)),
            ("NVIDIA RTX PRO 6000 Blackwell Server Edition", Some(120)),
            ("GeForce GTX TITAN X", Some(52)),
            ("TITAN X (Pascal)", Some(61)),
            ("GeForce GTX 108...", Some(61)),
            ("Tesla V100-PCIE...", Some(70)),
            ("NVIDIA GeForce RTX 3050 A Laptop GPU", Some(89)),
            ("NVIDIA GeForce RTX 3050 Laptop GPU", Some(86)),
            ("rtx4090", Some(89)),
            ("GeForce GTX TIT...", None),
            ("NVIDIA A10...", None),
            ("NVIDIA GeForce ...", None),
            ("GeForce GT 730", None),
        ] {
            assert_eq!(
                by_name(name).and_then(|model| model.arch).map(|arch| arch.number),
                expected,
                "{name}"
            );
        }
    }
}
