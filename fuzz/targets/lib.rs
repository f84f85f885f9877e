//! What the fuzz targets share.

pub mod mutation;

use std::io::Write;
use std::path::{Path, PathBuf};

use gpuwhy_evidence::{Arch, Version};
use gpuwhy_jit::cache::bundle::{Gpu, Origin};
use gpuwhy_report::{Format, Report, saved};

pub const GPU: Arch = Arch::new(90);

/// Rendering is slow, so the input's length picks one format.
pub fn render(report: &Report, input: &[u8]) {
    use Format::{Html, Json, Markdown, Prometheus, Text};
    let format = [Text, Json, Markdown, Html, Prometheus][input.len() % 5];
    let shown = report.render(format, !input.len().is_multiple_of(4)).expect("it renders");
    let is_stray = |c: char| c.is_control() && !matches!(c, '\n' | '\t' | '\x1b');
    assert!(!shown.contains(is_stray), "a control character is shown");
    match format {
        Json => assert_eq!(saved::parse(&shown).expect("it opens again").0.len(), 1),
        Html => assert!(!shown.contains("<script"), "markup got through"),
        _ => {}
    }
}

pub fn file_with(contents: &[u8]) -> std::fs::File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(contents).unwrap();
    file
}

pub fn files_below(folder: &Path) -> Vec<PathBuf> {
    let children = folder.read_dir().unwrap().map(Result::unwrap);
    let files = children.flat_map(|child| match child.file_type().unwrap().is_dir() {
        true => files_below(&child.path()),
        false => vec![child.path()],
    });
    files.collect()
}

/// The machine of tests/fixtures/cache-bundle-1.tar.gz.
pub fn origin() -> Origin {
    Origin { driver: Some(Version::new(&[580, 178, 4])), gpus: vec![Gpu { name: None, arch: GPU }] }
}
