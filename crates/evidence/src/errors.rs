//! The status codes of NVIDIA's libraries: the vocabulary that parsers and rules share.

use std::fmt;
use std::sync::LazyLock;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Quote, table};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Api {
    /// The runtime and the driver, which have shared their numbers since CUDA 10.1.
    Cuda,
    Cublas,
    Curand,
    Cudnn,
    Cusolver,
    Cusparse,
    Nvml,
    #[default]
    #[serde(other)]
    Unknown,
}

impl Api {
    pub const KNOWN: [Self; 7] = [
        Self::Cuda,
        Self::Cublas,
        Self::Curand,
        Self::Cudnn,
        Self::Cusolver,
        Self::Cusparse,
        Self::Nvml,
    ];
}

impl fmt::Display for Api {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Cuda => "CUDA",
            Self::Cublas => "cuBLAS",
            Self::Curand => "cuRAND",
            Self::Cudnn => "cuDNN",
            Self::Cusolver => "cuSOLVER",
            Self::Cusparse => "cuSPARSE",
            Self::Nvml => "NVML",
            Self::Unknown => "library",
        })
    }
}

/// A call that failed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ApiError {
    pub api: Api,
    /// In today's numbering, whichever the log used.
    pub code: u32,
    /// Whether it came from a call that starts CUDA or a library.
    pub at_start: bool,
    /// The same log shows a successful start after it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub outdated: bool,
    pub quote: Quote,
}

impl ApiError {
    pub fn definition(&self) -> Option<&'static ErrorCode> {
        error_codes().iter().find(|known| (known.api, known.code) == (self.api, self.code))
    }
}

impl fmt::Display for ApiError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} error ", self.api)?;
        let words = || self.quote.text.split(|c: char| !c.is_ascii_digit());
        let is_quoted = |number: &u32| words().any(|word| word.parse() == Ok(*number));
        let old = self.definition().and_then(|known| known.old_code);
        match old.filter(|old| is_quoted(old) && !is_quoted(&self.code)) {
            Some(old) => write!(f, "{old}, today's {}", self.code)?,
            None => write!(f, "{}", self.code)?,
        }
        match self.definition().and_then(|known| known.messages.first().or(known.names.first())) {
            Some(wording) => write!(f, " ({})", wording.trim_start_matches('~')),
            None => Ok(()),
        }
    }
}

/// A row of `data/error-codes.tsv`.
#[derive(Debug)]
pub struct ErrorCode {
    pub api: Api,
    pub code: u32,
    pub old_code: Option<u32>,
    pub names: Vec<&'static str>,
    /// Those marked `~` are everyday words, which mean this error only beside the library's name.
    pub messages: Vec<&'static str>,
    pub usual_cause: &'static str,
}

pub fn error_codes() -> &'static [ErrorCode] {
    static CODES: LazyLock<Vec<ErrorCode>> = LazyLock::new(|| {
        let list = |cell: &'static str| cell.split('|').filter(|item| *item != "-").collect();
        table::rows(include_str!("../data/error-codes.tsv"))
            .map(|[api, code, old_code, names, messages, usual_cause]| ErrorCode {
                api: *Api::KNOWN
                    .iter()
                    .find(|known| known.to_string() == api)
                    .expect("a known library"),
                code: table::required(code),
                old_code: table::optional(old_code),
                names: list(names),
                messages: list(messages),
                usual_cause,
            })
            .collect()
    });
    &CODES
}
