use std::cmp::Ordering;
use std::fmt;
use std::str::FromStr;

use crate::json::{apply, json_string};

/// A dotted version, printed as it was written. 570.124.06 > 570.26, and 384.90.0 == 384.90.
#[apply(json_string!)]
#[derive(Clone, Debug)]
pub struct Version {
    fields: Vec<u32>,
    text: String,
}

impl Version {
    pub fn new(fields: &[u32]) -> Self {
        let text = fields.iter().map(u32::to_string).collect::<Vec<_>>().join(".");
        Self { fields: fields.to_vec(), text }
    }

    /// From CUDA's integer form: 12040 is 12.4.
    pub fn from_cuda_integer(number: u32) -> Self {
        Self::new(&[number / 1000, number % 1000 / 10])
    }

    pub fn field(&self, position: usize) -> u32 {
        self.fields.get(position).copied().unwrap_or(0)
    }

    pub fn major(&self) -> u32 {
        self.field(0)
    }

    /// Major and minor only.
    pub fn release(&self) -> Self {
        Self::new(&[self.field(0), self.field(1)])
    }

    /// How many fields were written.
    pub fn precision(&self) -> usize {
        self.fields.len()
    }

    /// Equal as far as both go: people shorten 535.104.05 to 535.104.
    pub fn agrees_with(&self, other: &Self) -> bool {
        self.fields.iter().zip(&other.fields).all(|(ours, theirs)| ours == theirs)
    }
}

impl FromStr for Version {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = |field: &str| field.parse().ok().filter(|_| !field.starts_with('+'));
        let fields: Option<Vec<u32>> = text.split('.').map(number).collect();
        let fields =
            fields.ok_or_else(|| format!("{text:?} is not a version such as 550.54.15"))?;
        Ok(Self { fields, text: text.to_owned() })
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl Ord for Version {
    fn cmp(&self, other: &Self) -> Ordering {
        (0..self.fields.len().max(other.fields.len()))
            .map(|position| self.field(position).cmp(&other.field(position)))
            .find(|order| order.is_ne())
            .unwrap_or(Ordering::Equal)
    }
}

impl PartialOrd for Version {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Version {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Version {}

#[cfg(test)]
mod tests {
    use super::*;

    fn v(text: &str) -> Version {
        text.parse().unwrap()
    }

    #[test]
    fn compares_by_number_and_prints_as_written() {
        assert!(v("570.124.06") > v("570.26"));
        assert_eq!(v("384.90.0"), v("384.90"));
        assert_eq!(v("535.161.08").to_string(), "535.161.08");
        assert_eq!(Version::from_cuda_integer(12040), v("12.4"));
    }

    #[test]
    fn rejects_what_is_no_version() {
        for text in ["", "N/A", "1..2", "+1", "99999999999"] {
            assert!(text.parse::<Version>().is_err(), "{text}");
        }
    }
}
