use std::collections::BTreeSet;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::bail;
use gpuwhy_diagnose::Finding;
use gpuwhy_evidence::Skipped;
use gpuwhy_evidence::Snapshots;
use gpuwhy_report::Report;

use crate::inputs::{self, STANDARD_INPUT};
use crate::output::{self, Contents, Coverage, Output, Status};

const WHAT_TO_PASTE: &str = "nothing was recognised; give the job's whole error output, and that of `nvidia-smi -q` and `sudo dmesg`, or run `gpuwhy check` on that machine";

const EXAMPLES: &str = "\
Examples:
  gpuwhy explain train.log nvidia-smi.txt      Several files about one machine
  sudo dmesg | gpuwhy explain -                The output of another command
  gpuwhy explain run.json --report run.html    A saved report in another format";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Text, gzip or saved JSON reports about one machine; `-` is standard input, and a folder
    /// stands for the files in it
    #[arg(value_name = "FILE")]
    paths: Vec<PathBuf>,
}

/// Inputs about one machine.
#[derive(Default)]
pub struct Inputs {
    snapshots: Snapshots,
    saved: Saved,
}

/// What saved reports have beside their evidence.
#[derive(Default)]
struct Saved {
    findings: Vec<Finding>,
    nodes: BTreeSet<String>,
}

pub fn run(Arguments { mut paths }: Arguments, output: &Output) -> anyhow::Result<Status> {
    if paths.is_empty() {
        if io::stdin().is_terminal() {
            bail!("explain needs a file, or `-` to read what you paste (end it with Ctrl-D)");
        }
        paths.push(STANDARD_INPUT.into());
    }
    let paths: Vec<PathBuf> = paths.into_iter().flat_map(inputs::files_in).collect();
    // A saved comparison or fleet keeps its own command, which only reading it shows.
    output.validate_for(Contents::AnyReport, &paths)?;
    let (mut found, mut skipped, mut unreadable) = (Inputs::default(), Vec::new(), 0);
    let mut of_several = Vec::new();
    for path in &paths {
        let (name, before) = (inputs::name(path), (found.progress(), of_several.len()));
        let admit = |report: Report| {
            if !report.is_of_several() {
                return Some(report);
            }
            of_several.push((name.clone(), report));
            None
        };
        if let Err(error) = found.read(path, output, admit) {
            output::complain(&format!("cannot read {name}: {error:#}"));
            skipped.push(Skipped::new(name, format!("cannot be read: {error:#}")));
            unreadable += 1;
        } else if (found.progress(), of_several.len()) == before {
            skipped.push(Skipped::new(name, WHAT_TO_PASTE));
        }
    }
    // By itself it is shown as it was saved, which is how to get it in another format.
    let is_alone = of_several.len() == 1 && found.progress() == 0;
    let whole = of_several.pop_if(|_| is_alone).map(|(_, report)| report);
    of_several.into_iter().for_each(|(name, report)| found.add_report(report, &name));
    let coverage = match (unreadable, found.progress() > 0 || is_alone) {
        (all, false) if all == paths.len() => return Ok(Status::CouldNotWork),
        (1.., _) => Coverage::Failed,
        (0, false) => Coverage::NothingToJudge("nothing was recognised"),
        (0, true) => whole
            .as_ref()
            .and_then(Report::shortfall)
            .map_or(Coverage::Looked, Coverage::NothingToJudge),
    };
    let mut report = whole.unwrap_or_else(|| found.into_report());
    report.add_skipped(skipped);
    output.validate(&report.command, &paths)?;
    output.deliver(report, coverage)
}

impl Inputs {
    /// It grows whenever something is recognised.
    pub fn progress(&self) -> u64 {
        self.snapshots.informative_pieces() + self.saved.findings.len() as u64
    }

    /// `admit` may keep a saved report for itself.
    pub fn read(
        &mut self,
        path: &Path,
        output: &Output,
        mut admit: impl FnMut(Report) -> Option<Report>,
    ) -> anyhow::Result<()> {
        inputs::read(path, &mut self.snapshots, |report, snapshots| {
            admit(output.mask_saved(report))
                .into_iter()
                .for_each(|own| self.saved.add(own, &inputs::name(path), snapshots));
        })
    }

    pub fn add_report(&mut self, report: Report, name: &str) {
        self.saved.add(report, name, &mut self.snapshots);
    }

    pub fn into_report(self) -> Report {
        let Saved { findings, mut nodes } = self.saved;
        let mut report = Report::new("explain", self.snapshots.finish());
        report.node = nodes.pop_first().filter(|_| nodes.is_empty());
        // A saved finding may rest on more than was saved, so it stands in for today's of its id.
        report.findings.retain(|finding| !findings.iter().any(|kept| kept.id == finding.id));
        report.add_findings(findings);
        report
    }
}

impl Saved {
    fn add(&mut self, report: Report, name: &str, snapshots: &mut Snapshots) {
        self.findings.extend(report.findings_to_keep(name));
        self.nodes.extend(report.node);
        std::iter::once(report.evidence)
            .chain(report.other_snapshots)
            .for_each(|own| snapshots.add(own));
    }
}
