use std::fmt;
use std::str::FromStr;

use crate::json::{apply, json_string};

/// A compute capability, or a compilation target such as `sm_90a`.
#[apply(json_string!)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Arch {
    /// Ten times the major version plus the minor: 86 for 8.6.
    pub number: u32,
    pub suffix: Suffix,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::Display)]
pub enum Suffix {
    #[strum(to_string = "")]
    Plain,
    /// This architecture only.
    #[strum(to_string = "a")]
    Specific,
    /// This architecture and later ones of its family.
    #[strum(to_string = "f")]
    Family,
}

impl Arch {
    pub const fn new(number: u32) -> Self {
        Self { number, suffix: Suffix::Plain }
    }

    pub fn major(self) -> u32 {
        self.number / 10
    }

    pub fn minor(self) -> u32 {
        self.number % 10
    }

    /// The form that PyTorch and NVIDIA's tables use: `8.6`.
    pub fn dotted(self) -> String {
        format!("{}.{}", self.major(), self.minor())
    }
}

impl FromStr for Arch {
    type Err = String;

    /// Reads `sm_90`, `compute_90a`, `9.0` and `90`.
    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().to_ascii_lowercase();
        let prefixes = ["sm_", "compute_", "sm"];
        let bare = prefixes.iter().find_map(|prefix| lower.strip_prefix(prefix)).unwrap_or(&lower);
        let (digits, suffix) = match (bare.strip_suffix('a'), bare.strip_suffix('f')) {
            (Some(digits), _) => (digits, Suffix::Specific),
            (_, Some(digits)) => (digits, Suffix::Family),
            _ => (bare, Suffix::Plain),
        };
        let number = match digits.split_once('.') {
            Some((major, minor)) if minor.len() == 1 => format!("{major}{minor}").parse(),
            _ => digits.parse(),
        };
        match number {
            Ok(number @ 10..=999) => Ok(Self { number, suffix }),
            _ => Err(format!("{text:?} is not an architecture such as sm_90 or 9.0")),
        }
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sm_{}{}", self.number, self.suffix)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_every_spelling() {
        for (text, expected) in
            [("9.0", "sm_90"), ("compute_90a", "sm_90a"), ("12.0", "sm_120"), ("SM100f", "sm_100f")]
        {
            assert_eq!(text.parse::<Arch>().unwrap().to_string(), expected);
        }
        assert!("9".parse::<Arch>().is_err());
        assert!("8.65".parse::<Arch>().is_err());
    }
}
