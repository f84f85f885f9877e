//! Parses nvblas.conf, the configuration file of NVIDIA's NVBLAS, which the library honours.

use std::io;
use std::path::Path;

use crate::Routine;
use crate::calibration::read_start;

pub const FILE_VARIABLE: &str = "NVBLAS_CONFIG_FILE";
pub const DEFAULT_FILE: &str = "nvblas.conf";
const MAX_BYTES: u64 = 1 << 20;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Config {
    pub cpu_library: Option<String>,
    /// Empty for `ALL` and `ALL0`, and without a list.
    pub gpus: Vec<u32>,
    pub lists_all_gpus: bool,
    pub log_file: Option<String>,
    pub trace: bool,
    pub disabled: Vec<Routine>,
    /// The keywords that tune NVBLAS's own engine.
    pub tuning: Vec<String>,
    /// Each with its line number.
    pub bad_lines: Vec<(usize, String)>,
}

impl Config {
    pub fn read(file: &Path) -> io::Result<Self> {
        let bytes = read_start(file, MAX_BYTES + 1)?;
        if bytes.len() as u64 > MAX_BYTES {
            return Err(io::Error::other("it is larger than 1 MiB"));
        }
        Ok(Self::parse(&String::from_utf8_lossy(&bytes)))
    }

    fn parse(text: &str) -> Self {
        let mut config = Self::default();
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        for (number, line) in (1..).zip(text.split(['\n', '\r']).map(str::trim)) {
            if !line.is_empty() && !line.starts_with('#') && config.apply(line).is_none() {
                config.bad_lines.push((number, line.to_owned()));
            }
        }
        config
    }

    /// `None` if the line is not understood.
    fn apply(&mut self, line: &str) -> Option<()> {
        let (keyword, rest) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
        let is_comment = |(at, _): &(usize, &str)| *at == 0 || rest[..*at].ends_with([' ', '\t']);
        let end = rest.match_indices('#').find(is_comment).map_or(rest.len(), |(at, _)| at);
        let value = Some(rest[..end].trim().trim_matches('"')).filter(|value| !value.is_empty());
        let routine = |name: &str| Routine::named(name).filter(|found| !found.family.is_lapack());
        match keyword.strip_prefix("NVBLAS_")? {
            "CPU_BLAS_LIB" => self.cpu_library = Some(value?.to_owned()),
            "LOGFILE" => self.log_file = Some(value?.to_owned()),
            "TRACE_LOG_ENABLED" => self.trace = true,
            "GPU_LIST" => {
                let is_all = matches!(value?, "ALL" | "ALL0");
                self.gpus = if is_all { Vec::new() } else { parse_gpus(value?)? };
                self.lists_all_gpus = is_all;
            }
            "AUTOPIN_MEM_ENABLED" => self.tuning.push(keyword.to_owned()),
            "TILE_DIM" if value?.parse::<u32>().is_ok() => self.tuning.push(keyword.to_owned()),
            other if let Some(name) = other.strip_prefix("GPU_DISABLED_") => {
                self.disabled.push(routine(name)?);
            }
            other => {
                routine(other.strip_prefix("CPU_RATIO_")?)?;
                value?.parse::<f64>().ok()?;
                self.tuning.push(keyword.to_owned());
            }
        }
        Some(())
    }
}

pub fn parse_gpus(list: &str) -> Option<Vec<u32>> {
    let words = list.split([' ', '\t', ',']).filter(|word| !word.is_empty());
    words.map(|word| word.parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const FILE: &str = "# ours\nNVBLAS_LOGFILE  blas.log\n\nNVBLAS_CPU_BLAS_LIB /a b/c#.so # fast\n\
        NVBLAS_GPU_LIST 1 2\nNVBLAS_TILE_DIM 2048\nNVBLAS_GPU_DISABLED_SGEMM\n\
        NVBLAS_CPU_RATIO_CGEMM 0.07\nNVBLAS_TRACE_LOG_ENABLED\nNVBLAS_GPU_LIST=0\nTILE_DIM 1\n";

    #[test]
    fn reads_every_keyword() {
        let config = Config::parse(FILE);
        assert_eq!(config.cpu_library.as_deref(), Some("/a b/c#.so"));
        assert_eq!((config.log_file.as_deref(), config.trace), (Some("blas.log"), true));
        assert_eq!(config.gpus, [1, 2]);
        assert_eq!(config.tuning, ["NVBLAS_TILE_DIM", "NVBLAS_CPU_RATIO_CGEMM"]);
        assert_eq!(config.bad_lines, [(10, "NVBLAS_GPU_LIST=0".into()), (11, "TILE_DIM 1".into())]);
        assert_eq!(config.disabled, [Routine::named("sgemm").unwrap()]);
    }

    #[test]
    fn a_byte_order_mark_and_other_line_endings_read_the_same() {
        for text in [format!("\u{feff}{}", FILE.replace('\n', " \r\n")), FILE.replace('\n', "\r")] {
            assert_eq!(Config::parse(&text), Config::parse(FILE));
        }
    }

    #[test]
    fn utf_16_is_reported_as_bad_lines() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let units = "\u{feff}NVBLAS_GPU_LIST 1".encode_utf16();
        std::fs::write(&file, units.flat_map(u16::to_le_bytes).collect::<Vec<_>>()).unwrap();
        assert_eq!(Config::read(file.path()).unwrap().bad_lines.len(), 1);
    }

    proptest! {
        #[test]
        fn an_added_line_leaves_the_later_ones_their_meaning(
            line in "(NVBLAS_(GPU_LIST|LOGFILE|TILE_DIM|CPU_RATIO_|GPU_DISABLED_))?[ #\"\t0-9é\u{a0}]{0,9}",
        ) {
            let config = Config::parse(&format!("{line}\n{FILE}"));
            prop_assert_eq!((config.gpus, config.log_file), (vec![1, 2], Some("blas.log".to_owned())));
        }
    }
}
