//! The flags that every reporting command shares: where the report goes, and the exit status.

mod destination;
mod messages;
mod recording;

use std::io::Write;
use std::os::fd::RawFd;
use std::path::PathBuf;
use std::sync::OnceLock;

use anyhow::Result;
use clap::{Args, ValueEnum};
use gpuwhy_diagnose::Severity;
use gpuwhy_evidence::Evidence;
use gpuwhy_privacy::{self as privacy, Lookup};
use gpuwhy_report::{Format, Report, signature};
use gpuwhy_sys::Machine;

pub use self::destination::Contents;
use self::destination::{Destination, STANDARD_ERROR, STANDARD_OUTPUT};
pub use self::messages::{COLUMNS, complain, print, print_error, print_fix};
pub use self::recording::RecordingFile;

/// The exit status.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Status {
    Success = 0,
    Findings = 1,
    CouldNotWork = 2,
}

/// How much a command could check.
#[derive(Clone, Copy)]
pub enum Coverage {
    Complete,
    /// There was nothing to check, for this reason. It fails only with an explicit `--fail-on`.
    NothingToJudge(&'static str),
    /// Files inside an input could not be read. It fails only with an explicit `--fail-on`.
    Partial,
    /// An input could not be read, or some of the work failed.
    Failed,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum FailOn {
    Error,
    Warning,
    Never,
}

#[derive(Args)]
#[command(next_help_heading = "Report")]
pub struct Output {
    /// The format of standard output [default: text]
    #[arg(long, global = true)]
    format: Option<Format>,
    /// Short for --format json
    #[arg(long, global = true, conflicts_with = "format")]
    json: bool,
    /// Also write the report to a file, as .txt, .json, .md, .html or .prom; `-` is standard
    /// output. It replaces only an earlier report
    #[arg(long, global = true, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Exit with 1 for a finding at least this severe. When given, having nothing to check exits
    /// with 2 [default: error]
    #[arg(long, global = true, value_name = "SEVERITY")]
    fail_on: Option<FailOn>,
    /// Leave these findings out
    #[arg(long, global = true, value_name = "ID,...", value_delimiter = ',')]
    ignore: Vec<String>,
    /// Keep the job's whole command, secrets too; and in Markdown and HTML, user and host names,
    /// serial numbers and UUIDs
    #[arg(long, global = true)]
    identify: bool,
    #[arg(skip)]
    destination: OnceLock<Destination>,
    #[arg(skip)]
    has_recording: OnceLock<()>,
}

/// A report of one snapshot, taken on this machine.
pub fn report(command: &str, evidence: Evidence) -> Report {
    Report { node: Machine::current().name(), ..Report::new(command, vec![evidence]) }
}

struct Rendered {
    command: String,
    worst_severity: Option<Severity>,
    printed: String,
    for_file: Option<String>,
}

impl Output {
    pub fn format(&self) -> Format {
        self.format.unwrap_or(if self.json { Format::Json } else { Format::Text })
    }

    /// Refuses, before any work is done, a `--report` that cannot be written as asked. `files` are
    /// those that the command reads or writes.
    pub fn validate(&self, command: &str, files: &[PathBuf]) -> Result<()> {
        self.validate_for(Contents::ReportOf(command), files)
    }

    /// Like [`Self::validate`]. It may be called again once the command is known.
    pub fn validate_for(&self, contents: Contents, files: &[PathBuf]) -> Result<()> {
        if let Some(file) = &self.report {
            drop(self.destination.set(Destination::choose(file, contents, files)?));
        }
        Ok(())
    }

    pub fn warn_of_unknown_ids(&self) {
        for id in self.ignore.iter().filter(|id| gpuwhy_diagnose::rule(id.trim()).is_none()) {
            let hint = "`gpuwhy rules` lists them";
            complain(&format!("--ignore: this release has no finding {id:?}; {hint}"));
        }
    }

    pub fn has_file(&self) -> bool {
        self.report.is_some()
    }

    fn file_format(&self) -> Format {
        self.report.as_deref().and_then(destination::format_of).unwrap_or(self.format())
    }

    /// Whether `--report` names `stream` and `format`, so that the report would be printed twice.
    fn would_repeat(&self, stream: RawFd, format: Format) -> bool {
        self.file_format() == format
            && self.destination.get().is_some_and(|place| place.is_descriptor(stream))
    }

    /// Prints the report, writes it to `--report`, and returns the exit status.
    pub fn deliver(&self, report: Report, coverage: Coverage) -> Result<Status> {
        let rendered = self.render(report, STANDARD_OUTPUT, self.format())?;
        let printed = print(&rendered.printed);
        self.write_report(&rendered)?;
        printed.map(|()| self.status(rendered.worst_severity, coverage))
    }

    /// For output that is not a report, such as the man page. `heading` precedes it in a file.
    pub fn deliver_page(
        &self,
        heading: impl Fn(Format) -> String,
        render: impl Fn(Format) -> String,
    ) -> Result<Status> {
        let (heading, page) = (heading(self.file_format()), render(self.file_format()));
        self.validate_for(Contents::Page(&page), &[])?;
        print(&render(self.format()))?;
        if !self.would_repeat(STANDARD_OUTPUT, self.format()) {
            self.write(heading, &page, Contents::Page(&page))?;
        }
        Ok(Status::Success)
    }

    /// For commands that run a job, which owns standard output and the exit status. Text goes to
    /// standard error, and only an explicit `--fail-on` gives a status.
    pub fn deliver_beside_a_job(&self, report: Report, coverage: Coverage) -> Result<Status> {
        let (stream, format) = match self.has_file() || self.format() == Format::Text {
            true => (STANDARD_ERROR, Format::Text),
            false => (STANDARD_OUTPUT, self.format()),
        };
        let rendered = self.render(report, stream, format)?;
        // The file comes first, since the terminal may be gone or stalled.
        let written = self.write_report(&rendered);
        if stream == STANDARD_ERROR {
            drop(anstream::stderr().write_all(format!("\n{}", rendered.printed).as_bytes()));
        } else {
            print(&rendered.printed)?;
        }
        let status = self.is_gate().then(|| self.status(rendered.worst_severity, coverage));
        written.map(|()| status.unwrap_or(Status::Success))
    }

    pub fn mask_commands<'a>(
        &self,
        lookup: &Lookup,
        all: impl IntoIterator<Item = &'a mut Evidence>,
    ) {
        if !self.identify {
            let is_saved = self.has_recording.get().is_some()
                || [self.format(), self.file_format()].contains(&Format::Json);
            privacy::mask_commands(lookup, is_saved, all);
        }
    }

    /// A report saved with `--identify`, or by an earlier release, may hold secrets.
    pub fn mask_saved(&self, mut report: Report) -> Report {
        self.mask_commands(&Lookup::new(None), report.snapshots_mut());
        report.without_masked_values_in_findings()
    }

    /// Renders the report in `format` for `stream`, and again for `--report` if that is given.
    fn render(&self, report: Report, stream: RawFd, format: Format) -> Result<Rendered> {
        let report = self.without_ignored(report).noting_users(privacy::users(&Machine::current()));
        let (command, worst_severity) =
            (report.command.clone(), report.findings.iter().map(|finding| finding.severity).max());
        let file_format =
            (self.has_file() && !self.would_repeat(stream, format)).then(|| self.file_format());
        let formats: Vec<Format> = [format].into_iter().chain(file_format).collect();
        let mut texts = report.into_formats(&formats, self.identify)?.into_iter();
        let (printed, for_file) = (texts.next().unwrap_or_default(), texts.next());
        Ok(Rendered { command, worst_severity, printed, for_file })
    }

    /// Whether an explicit `--fail-on` can fail the command, as in a CI check.
    pub fn is_gate(&self) -> bool {
        self.fail_on.is_some_and(|severity| severity != FailOn::Never)
    }

    pub fn ignored(&self) -> Vec<String> {
        self.ignore.iter().map(|id| id.trim().to_owned()).collect()
    }

    pub fn without_ignored(&self, mut report: Report) -> Report {
        let ignored = self.ignored();
        report.findings.retain(|finding| !ignored.contains(&finding.id));
        report
    }

    fn write_report(&self, Rendered { command, for_file, .. }: &Rendered) -> Result<()> {
        let Some(text) = for_file else { return Ok(()) };
        let heading = signature::file_heading(self.file_format(), command);
        self.write(heading, text, Contents::ReportOf(command))
    }

    fn write(&self, heading: String, text: &str, contents: Contents) -> Result<()> {
        let Some((named, destination)) = self.report.as_ref().zip(self.destination.get()) else {
            return Ok(());
        };
        let mut whole =
            if let Destination::File(..) = destination { heading } else { String::new() };
        whole.extend(anstream::adapter::strip_str(text));
        destination.deliver(named, whole.as_bytes(), contents)
    }

    fn status(&self, worst_severity: Option<Severity>, coverage: Coverage) -> Status {
        let fails = match self.fail_on.unwrap_or(FailOn::Error) {
            FailOn::Error => worst_severity >= Some(Severity::Error),
            FailOn::Warning => worst_severity >= Some(Severity::Warning),
            FailOn::Never => false,
        };
        let is_explicit = self.fail_on.is_some();
        let reason = match coverage {
            Coverage::Failed => return Status::CouldNotWork,
            Coverage::Partial if is_explicit => "some files could not be read",
            _ if fails => return Status::Findings,
            Coverage::NothingToJudge(reason) if is_explicit => reason,
            _ => return Status::Success,
        };
        complain(&format!("{reason}, and --fail-on never passes without looking"));
        Status::CouldNotWork
    }
}
