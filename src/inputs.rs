//! Reading what people hand over: pasted text and saved reports, in any mix.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use gpuwhy_evidence::Snapshots;
use gpuwhy_logs as text;
use gpuwhy_profile::recording;
use gpuwhy_report::{Report, saved};

pub const STANDARD_INPUT: &str = "-";
/// A saved report shows itself within this much of an input.
const HEAD_BYTES: u64 = 4096;

pub fn name(path: &Path) -> String {
    match path == Path::new(STANDARD_INPUT) {
        true => "standard input".to_owned(),
        false => path.display().to_string(),
    }
}

/// A folder stands for the files in it. An empty one stays, to be reported.
pub fn files_in(path: PathBuf) -> Vec<PathBuf> {
    let entries = path.read_dir().into_iter().flatten().flatten();
    let visible = entries.filter(|entry| !entry.file_name().to_string_lossy().starts_with('.'));
    let mut files: Vec<PathBuf> =
        visible.map(|entry| entry.path()).filter(|file| file.is_file()).collect();
    files.sort();
    if files.is_empty() { vec![path] } else { files }
}

/// As UTF-8, however it was saved.
pub fn open(path: &Path) -> Result<Box<dyn Read + Send>, text::InputError> {
    match path == Path::new(STANDARD_INPUT) {
        true => text::decode(io::stdin()),
        false => text::decode(File::open(path)?),
    }
}

/// Text goes to `snapshots`, and each saved report to `take`. What came before an error is kept.
pub fn read(
    path: &Path,
    snapshots: &mut Snapshots,
    mut take: impl FnMut(Report, &mut Snapshots),
) -> anyhow::Result<()> {
    let mut text = open(path)?;
    let mut head = Vec::new();
    let mut read = text.by_ref().take(HEAD_BYTES).read_to_end(&mut head);
    if recording::is_recording(&head) {
        let (evidence, node) = recording::replay(head.as_slice().chain(text))?;
        take(Report { node, evidence, ..Report::default() }, snapshots);
        return Ok(());
    }
    if let Some(start) = saved::find_start(&head) {
        read = text.by_ref().take(saved::MAX_BYTES).read_to_end(&mut head);
        let too_large = head.len() as u64 > saved::MAX_BYTES;
        let json = saved::as_text(&head[start..]);
        let (reports, rest) = match saved::parse(&json) {
            Err(_) if too_large => {
                bail!("a saved report may be {} MiB at most", saved::MAX_BYTES >> 20)
            }
            parsed => parsed?,
        };
        let around = [&head[..start], &head[head.len() - rest.len()..]].concat();
        reports.into_iter().for_each(|report| take(report, snapshots));
        head = around;
    }
    let scanned = text::read(&name(path), head.as_slice().chain(text), snapshots);
    read.and(scanned).context("it is cut short or damaged")
}
