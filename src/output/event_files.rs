//! Where `run --record` and `run --timeline` go. As with a report, each replaces only its own kind.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use gpuwhy_profile::FinishedProfile;
use gpuwhy_profile::recording::{MAX_EVENT_BYTES, Mask};

use super::destination::{Contents, Destination};
use super::{Output, complain};

struct EventFile {
    name: PathBuf,
    contents: Contents<'static>,
    destination: Destination,
}

impl EventFile {
    fn choose(
        name: PathBuf,
        contents: Contents<'static>,
        others: &[PathBuf],
    ) -> anyhow::Result<Self> {
        let destination = Destination::choose(&name, contents, others)?;
        let (_, flag) = contents.name_and_flag();
        ensure!(matches!(destination, Destination::File(..)), "{flag} needs a regular file");
        Ok(Self { name, contents, destination })
    }

    fn write(&self, bytes: &[u8], if_cut: Option<String>) -> anyhow::Result<()> {
        self.destination.deliver(&self.name, bytes, self.contents)?;
        if_cut.inspect(|warning| complain(warning));
        Ok(())
    }
}

pub struct EventFiles {
    recording: Option<EventFile>,
    timeline: Option<EventFile>,
}

impl EventFiles {
    /// `others` are the files that the job writes.
    pub fn choose(
        recording: Option<PathBuf>,
        timeline: Option<PathBuf>,
        others: &[PathBuf],
        output: &Output,
    ) -> anyhow::Result<Self> {
        let with_recording: Vec<PathBuf> = others.iter().chain(&recording).cloned().collect();
        let timeline =
            timeline.map(|name| EventFile::choose(name, Contents::Timeline, &with_recording));
        let recording = recording.map(|name| EventFile::choose(name, Contents::Recording, others));
        if recording.is_some() {
            output.has_recording.get_or_init(|| ());
        }
        Ok(Self { recording: recording.transpose()?, timeline: timeline.transpose()? })
    }

    /// The job's command must have been masked. A file that fails does not lose the other.
    pub fn save(self, mut profile: FinishedProfile, output: &Output) -> anyhow::Result<()> {
        let names = gpuwhy_report::NameMask::of(profile.raw_evidence());
        let mask = names.map(|names| move |event| names.apply_to_json(event));
        let mask = mask.as_ref().map(|mask| mask as Mask);
        let timeline = self.timeline.map(|file| {
            let (bytes, is_cut) = profile.timeline(mask).context("no events were kept")?;
            file.write(
                &bytes,
                is_cut.then(|| {
                    "the timeline reached its size limit, and ends before the job did".into()
                }),
            )
        });
        if let Some(file) = self.recording {
            let evidence = profile.raw_evidence();
            *evidence = gpuwhy_report::as_saved(std::mem::take(evidence), output.identify)?;
            let (bytes, is_cut) = profile.into_recording(mask).context("no events were kept")??;
            let limit = MAX_EVENT_BYTES >> 20;
            file.write(
                &bytes,
                is_cut.then(|| {
                    format!("the recording holds only the job's first {limit} MiB of events")
                }),
            )?;
        }
        timeline.unwrap_or(Ok(()))
    }
}
