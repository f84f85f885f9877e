//! The flags that every reporting command shares, and what they decide: where the report goes, and
//! the exit status.

use std::io::{self, IsTerminal, Write};
use std::os::fd::RawFd;
use std::path::PathBuf;
use std::sync::OnceLock;

use anyhow::Context;
use clap::{Args, ValueEnum};
use gpuwhy_diagnose::Severity;
use gpuwhy_evidence::{Evidence, redact};
use gpuwhy_gather::host::Machine;
use gpuwhy_gather::privacy::{self, Lookup};
use gpuwhy_report::{Format, Report, signature};

use crate::report_file::{self, Contents, Destination, STANDARD_ERROR, STANDARD_OUTPUT};

pub const COLUMNS: usize = 80;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Status {
    Fine = 0,
    Findings = 1,
    CouldNotWork = 2,
}

/// How much of its job a command could do.
#[derive(Clone, Copy)]
pub enum Coverage {
    Looked,
    /// There was nothing to judge, for this reason. Only a gate fails for that.
    NothingToJudge(&'static str),
    /// Files inside an input could not be read. Only a gate fails for that.
    Partial,
    /// An input could not be read, or some of the work failed.
    Failed,
}

#[derive(Clone, Copy, ValueEnum)]
enum FormatName {
    Text,
    Json,
    Markdown,
    Html,
    Prometheus,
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
    format: Option<FormatName>,
    /// Short for --format json
    #[arg(long, global = true, conflicts_with = "format")]
    json: bool,
    /// Also write the report to a file, as .txt, .json, .md, .html or .prom; `-` is standard
    /// output. It replaces only an earlier report
    #[arg(long, global = true, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Exit with 1 for a finding this grave. When given, finding nothing to judge exits with 2
    /// [default: error]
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
}

impl Output {
    pub fn format(&self) -> Format {
        match self.format {
            Some(FormatName::Json) => Format::Json,
            Some(FormatName::Markdown) => Format::Markdown,
            Some(FormatName::Html) => Format::Html,
            Some(FormatName::Prometheus) => Format::Prometheus,
            _ if self.json => Format::Json,
            _ => Format::Text,
        }
    }

    /// Refuses, before any work is done, a `--report` that cannot be written as asked. `files` are
    /// those that the command reads or writes.
    pub fn validate(&self, command: &str, files: &[PathBuf]) -> anyhow::Result<()> {
        self.validate_for(Contents::ReportOf(command), files)
    }

    /// It may be called again when more is known.
    pub fn validate_for(&self, contents: Contents, files: &[PathBuf]) -> anyhow::Result<()> {
        if let Some(file) = &self.report {
            drop(self.destination.set(Destination::choose(file, contents, files)?));
        }
        Ok(())
    }

    pub fn warn_of_unknown_ids(&self) {
        for id in self.ignore.iter().filter(|id| gpuwhy_diagnose::rule(id.trim()).is_none()) {
            complain(&format!(
                "--ignore: this release has no finding {id:?}; `gpuwhy rules` lists them"
            ));
        }
    }

    pub fn has_file(&self) -> bool {
        self.report.is_some()
    }

    fn file_format(&self) -> Format {
        self.report.as_deref().and_then(report_file::format_of).unwrap_or(self.format())
    }

    /// Whether `--report` asks for just what is printed there anyway.
    fn would_repeat(&self, stream: RawFd, format: Format) -> bool {
        self.file_format() == format
            && self.destination.get().is_some_and(|place| place.is_descriptor(stream))
    }

    pub fn deliver(&self, report: Report, coverage: Coverage) -> anyhow::Result<Status> {
        let report = self.prepare(report);
        let printed = print(&report.render(self.format(), self.identify)?);
        if !self.would_repeat(STANDARD_OUTPUT, self.format()) {
            self.write_report(&report)?;
        }
        printed.map(|()| self.status(&report, coverage))
    }

    /// For a command whose result is a page, and no report. `heading` starts it in a file.
    pub fn deliver_page(
        &self,
        heading: impl Fn(Format) -> String,
        render: impl Fn(Format) -> String,
    ) -> anyhow::Result<Status> {
        let (heading, page) = (heading(self.file_format()), render(self.file_format()));
        self.validate_for(Contents::Page(&page), &[])?;
        print(&render(self.format()))?;
        if !self.would_repeat(STANDARD_OUTPUT, self.format()) {
            self.write(heading, &page, Contents::Page(&page))?;
        }
        Ok(Status::Fine)
    }

    /// Text goes to standard error, and only an explicit `--fail-on` gives a status.
    pub fn deliver_beside_a_job(
        &self,
        report: Report,
        coverage: Coverage,
    ) -> anyhow::Result<Status> {
        let report = self.prepare(report);
        // The file comes first, since the terminal may be gone or stalled.
        let written = match self.would_repeat(STANDARD_ERROR, Format::Text) {
            true => Ok(()),
            false => self.write_report(&report),
        };
        if self.format() == Format::Text || self.has_file() {
            let text = report.render(Format::Text, self.identify)?;
            drop(anstream::stderr().write_all(format!("\n{text}").as_bytes()));
        } else {
            print(&report.render(self.format(), self.identify)?)?;
        }
        let status = if self.is_gate() { self.status(&report, coverage) } else { Status::Fine };
        written.map(|()| status)
    }

    pub fn mask_commands<'a>(
        &self,
        lookup: &Lookup,
        all: impl IntoIterator<Item = &'a mut Evidence>,
    ) {
        if !self.identify {
            let is_saved = [self.format(), self.file_format()].contains(&Format::Json);
            privacy::mask_commands(&Machine::current(), lookup, is_saved, all);
        }
    }

    /// One that was saved with `--identify`, or by an earlier release, may hold secrets.
    pub fn mask_saved(&self, mut report: Report) -> Report {
        let all = std::iter::once(&mut report.evidence).chain(&mut report.other_snapshots);
        self.mask_commands(&Lookup::new(&Machine::current(), None), all);
        report.without_masked_values_in_findings()
    }

    fn prepare(&self, report: Report) -> Report {
        self.without_ignored(report).noting_users(privacy::users(&Machine::current()))
    }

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

    fn write_report(&self, report: &Report) -> anyhow::Result<()> {
        if !self.has_file() {
            return Ok(());
        }
        let (format, command) = (self.file_format(), &report.command);
        let text = report.render(format, self.identify)?;
        self.write(signature::file_heading(format, command), &text, Contents::ReportOf(command))
    }

    fn write(&self, heading: String, text: &str, contents: Contents) -> anyhow::Result<()> {
        let Some((named, destination)) = self.report.as_ref().zip(self.destination.get()) else {
            return Ok(());
        };
        let mut whole =
            if let Destination::File(..) = destination { heading } else { String::new() };
        whole.extend(anstream::adapter::strip_str(text));
        let named = named.display();
        let elsewhere =
            destination.write(&whole, contents).with_context(|| format!("cannot write {named}"))?;
        if let Some(path) = elsewhere {
            complain(&format!(
                "something else has come to use {named}, so the report is in {}",
                path.display()
            ));
        }
        Ok(())
    }

    fn status(&self, report: &Report, coverage: Coverage) -> Status {
        let threshold = match self.fail_on.unwrap_or(FailOn::Error) {
            FailOn::Error => Some(Severity::Error),
            FailOn::Warning => Some(Severity::Warning),
            FailOn::Never => None,
        };
        let fails = threshold.is_some_and(|threshold| {
            report.findings.iter().any(|finding| finding.severity >= threshold)
        });
        match coverage {
            Coverage::Failed => Status::CouldNotWork,
            Coverage::Partial if self.fail_on.is_some() => {
                complain(
                    "some files could not be read, and --fail-on never passes without looking",
                );
                Status::CouldNotWork
            }
            _ if fails => Status::Findings,
            Coverage::NothingToJudge(reason) if self.fail_on.is_some() => {
                complain(&format!("{reason}, and --fail-on never passes without looking"));
                Status::CouldNotWork
            }
            _ => Status::Fine,
        }
    }
}

/// A reader that has seen enough, as `head` has, is no error.
pub fn print(text: &str) -> anyhow::Result<()> {
    let mut out = anstream::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(error).context("cannot write to standard output")
        }
        _ => Ok(()),
    }
}

pub fn complain(message: &str) {
    print_error(&format!("gpuwhy: {}", redact::printable(message)));
}

/// It is wrapped on a terminal. In a log its lines stay whole, so that a search finds all of one.
pub fn print_error(text: &str) {
    let width = if io::stderr().is_terminal() { COLUMNS } else { usize::MAX };
    let whole_words = (textwrap::Options::new(width).break_words(false))
        .word_splitter(textwrap::WordSplitter::NoHyphenation)
        .subsequent_indent("  ");
    let lines: String =
        text.lines().map(|line| textwrap::fill(line, &whole_words) + "\n").collect();
    // With standard error closed there is nobody to tell.
    drop(anstream::stderr().write_all(lines.as_bytes()));
}

/// An error that comes with a fix, in which a line that starts with `$ ` is a command.
#[derive(Debug)]
pub struct Advised {
    pub reason: String,
    pub fix: String,
}

impl Advised {
    pub fn print_fix(&self) {
        let mut text = String::new();
        gpuwhy_report::render_fix(&mut text, &self.fix);
        drop(anstream::stderr().write_all(text.as_bytes()));
    }
}

impl std::fmt::Display for Advised {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.reason)
    }
}

impl std::error::Error for Advised {}
