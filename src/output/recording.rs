//! Where `run --record` goes. As with a report, only an earlier recording is ever replaced.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use gpuwhy_profile::FinishedProfile;
use gpuwhy_profile::recording::{MAX_EVENT_BYTES, Mask};

use super::destination::{Contents, Destination};
use super::{Output, complain};

pub struct RecordingFile {
    name: PathBuf,
    destination: Destination,
}

impl RecordingFile {
    /// `others` are the files that the job writes.
    pub fn choose(name: PathBuf, others: &[PathBuf], output: &Output) -> anyhow::Result<Self> {
        let destination = Destination::choose(&name, Contents::Recording, others)?;
        ensure!(matches!(destination, Destination::File(..)), "--record needs a regular file");
        output.has_recording.get_or_init(|| ());
        Ok(Self { name, destination })
    }

    /// The job's command must have been masked.
    pub fn save(self, mut profile: FinishedProfile, output: &Output) -> anyhow::Result<()> {
        let evidence = profile.raw_evidence();
        let names = gpuwhy_report::NameMask::of(evidence);
        *evidence = gpuwhy_report::as_saved(std::mem::take(evidence), output.identify)?;
        let mask = names.map(|names| move |event| names.apply_to_json(event));
        let recording = profile.into_recording(mask.as_ref().map(|mask| mask as Mask));
        let (bytes, is_cut) = recording.context("no events were kept")??;
        self.destination.deliver(&self.name, &bytes, Contents::Recording)?;
        if is_cut {
            let limit = MAX_EVENT_BYTES >> 20;
            complain(&format!("the recording holds only the job's first {limit} MiB of events"));
        }
        Ok(())
    }
}
