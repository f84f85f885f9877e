//! `gpuwhy fleet`: collects the nodes' reports, and combines them into one.

mod manifest;
mod this_node;

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, bail};
use clap::{ArgGroup, Args, value_parser};
use gpuwhy_diagnose::fleet::{Node, hostlist};
use gpuwhy_evidence::{Absence, Skipped};
use gpuwhy_fleet::slurm::{self, Collector};
use gpuwhy_fleet::{Collected, INTERRUPTED, Parsed, Source};
use gpuwhy_report::Report;
use gpuwhy_report::saved::{self, SavedError};

use crate::output::{self, Coverage, Output, Status};
use crate::run::duration;
use crate::{inputs, job, progress};

const EXAMPLES: &str = "\
Examples:
  gpuwhy fleet --slurm                       Every GPU node that Slurm has
  gpuwhy fleet --slurm --probe -- -p gpu     Also test the GPUs of a partition
  gpuwhy fleet reports/                      Reports saved on each node
  gpuwhy fleet --kubernetes-manifest --image IMAGE | kubectl apply -f -
  kubectl logs -l app=gpuwhy --prefix --tail=-1 | gpuwhy fleet -";
const HOW_TO_SAVE: &str = "save one on each node with `gpuwhy --report NODE.json`, or give pasted text to `gpuwhy compare`";
/// The extensions of gpuwhy's other report formats, which are skipped in a folder.
const OTHER_FORMATS: [&str; 3] = ["md", "html", "prom"];

#[derive(Args)]
#[command(after_help = EXAMPLES)]
#[command(group(ArgGroup::new("live").args(["slurm", "kubernetes_manifest", "this_node"]).conflicts_with_all(["reports", "expect"])))]
pub struct Arguments {
    /// Saved JSON reports, or folders of them; `-` is a stream of them on standard input
    #[arg(value_name = "REPORT")]
    reports: Vec<PathBuf>,
    /// These nodes are unreachable if no report is theirs, such as gpu[001-200]
    #[arg(long, value_name = "NODES", value_parser = node_list)]
    expect: Option<NodeList>,
    /// Also test each node's GPUs, as `gpuwhy probe` does
    #[arg(long, requires = "live")]
    probe: bool,

    /// Run gpuwhy on each node through srun
    #[arg(long, help_heading = "Slurm")]
    slurm: bool,
    /// How long a job may take to start, and then to finish [default: 2m, or 5m with --probe]
    #[arg(long, value_name = "TIME", value_parser = duration, requires = "slurm", help_heading = "Slurm")]
    deadline: Option<Duration>,
    /// How long to wait for a busy node before skipping it
    #[arg(long, value_name = "TIME", value_parser = duration, default_value = "1m", requires = "slurm", help_heading = "Slurm")]
    wait: Duration,
    /// How many nodes to ask at once
    #[arg(long, value_name = "N", default_value = "128", value_parser = value_parser!(u16).range(1..=400), requires = "slurm", help_heading = "Slurm")]
    parallel: u16,
    /// Use the gpuwhy that the nodes have at this path, instead of sending this one
    #[arg(long, value_name = "PATH", requires = "slurm", help_heading = "Slurm")]
    node_gpuwhy: Option<String>,
    /// For srun. -p, -w and -x also choose the nodes
    #[arg(last = true, value_name = "SRUN_ARGS", requires = "slurm", help_heading = "Slurm")]
    srun_arguments: Vec<String>,

    /// Print a manifest that runs gpuwhy once on each GPU node
    #[arg(long, help_heading = "Kubernetes")]
    kubernetes_manifest: bool,
    #[command(flatten)]
    manifest: manifest::Arguments,
    /// Print this node's report on one line, as srun and the pods do
    #[arg(long, value_name = "NAME", num_args = 0..=1, require_equals = true, default_missing_value = "", help_heading = "On a node")]
    this_node: Option<String>,
    /// Then wait to be ended, so that the pod is not started again
    #[arg(long, requires = "this_node", help_heading = "On a node")]
    stay: bool,
}

#[derive(Clone)]
struct NodeList(Vec<String>);

fn node_list(text: &str) -> Result<NodeList, String> {
    let wrong = || format!("give up to {} names, such as gpu[001-200],login", hostlist::MAX_NODES);
    hostlist::expand(text).map(NodeList).ok_or_else(wrong)
}

enum Saved {
    Node(Node),
    /// A report of `fleet` or `compare`, which is about several machines.
    MultiMachine(Box<Report>),
}

/// Keeps only what the comparison needs, so that thousands of reports fit in memory.
fn summarize(saved: Result<Report, SavedError>, ignored_ids: &[String]) -> Parsed<Saved> {
    match saved {
        Ok(report) if report.is_comparison_or_fleet() => {
            Parsed::Report(None, Saved::MultiMachine(report.into()))
        }
        Ok(Report { node, command, time, evidence, mut findings, skipped, .. }) => {
            findings.retain(|finding| !ignored_ids.contains(&finding.id));
            let name =
                node.filter(|name| !["", "localhost"].contains(&hostlist::short(name.trim())));
            let time = humantime::parse_rfc3339_weak(&time).unwrap_or(UNIX_EPOCH);
            let time = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
            let node = Node::new(command, time, &evidence, findings, skipped);
            Parsed::Report(name, Saved::Node(node))
        }
        Err(error @ SavedError::TooNew { .. }) => Parsed::Unsupported(error.to_string()),
        Err(SavedError::Damaged(why)) => Parsed::Invalid(format!("its report is damaged: {why}")),
        Err(SavedError::NoReport) => Parsed::Invalid("its answer is JSON, but not a report".into()),
    }
}

/// Returns the exit status.
pub fn run(arguments: Arguments, output: &Output) -> anyhow::Result<u8> {
    if let Some(name) = &arguments.this_node {
        return this_node::run(name, arguments.probe, arguments.stay, output);
    }
    if arguments.kubernetes_manifest {
        output::print(&manifest::write(&arguments.manifest, arguments.probe))?;
        return Ok(Status::Success as u8);
    }
    let ignored_ids = output.ignored();
    let parse = move |json: &[u8]| {
        let reports = saved::parse_each(&saved::as_text(json));
        reports.into_iter().map(|report| summarize(report, &ignored_ids)).collect()
    };
    let mut collected = if arguments.slurm {
        output.validate("fleet", &[])?;
        let default_timeout = Duration::from_mins(if arguments.probe { 5 } else { 2 });
        let collector = Collector::new(slurm::Options {
            srun_arguments: arguments.srun_arguments,
            probe: arguments.probe,
            node_gpuwhy: arguments.node_gpuwhy,
            timeout: arguments.deadline.unwrap_or(default_timeout),
            queue_timeout: arguments.wait,
            parallel: arguments.parallel.into(),
        })?;
        progress::of_steps(|show| collector.run(&parse, show))
    } else {
        gpuwhy_fleet::read(sources(&arguments.reports, output)?, Box::new(parse))?
    };
    arguments.expect.into_iter().for_each(|expected| add_missing(expected, &mut collected));
    let interruption = collected.interruption;
    let status = deliver(collected, output)?;
    Ok(interruption.map_or(status as u8, |signal| job::end_as_by(signal as u8)))
}

/// Adds the expected nodes that are not in the input under any name, with or without their domain.
fn add_missing(NodeList(mut expected): NodeList, collected: &mut Collected<Saved>) {
    let answered = collected.reports.iter().map(|(name, _)| name);
    let names = answered.chain(collected.absent.iter().map(|(name, _)| name));
    let seen: HashSet<_> =
        names.chain(&collected.aliases).map(|name| hostlist::short(name)).collect();
    expected.retain(|name| !seen.contains(hostlist::short(name)));
    let absence = match collected.interruption {
        Some(_) => Absence::skipped(INTERRUPTED),
        None => Absence::unreachable("it was expected, and has no report in the input"),
    };
    // A pod that gave no node name is on one of the missing nodes, which must not count twice.
    let is_pod = |name: &str| name.starts_with("pod/") && !expected.is_empty();
    let pods = collected.absent.extract_if(.., |(name, _)| is_pod(name));
    collected.ignored.extend(pods.map(|(name, absence)| (name, absence.reason)));
    collected.absent.extend(expected.into_iter().map(|name| (name, absence.clone())));
}

/// A pipe is not opened, since that would take bytes from it.
fn is_recording(path: &Path) -> bool {
    path.is_file() && File::open(path).is_ok_and(gpuwhy_profile::recording::is_recording_file)
}

fn sources(paths: &[PathBuf], output: &Output) -> anyhow::Result<Vec<Source>> {
    if paths.is_empty() && io::stdin().is_terminal() {
        bail!("give saved reports, --slurm or --kubernetes-manifest; see `gpuwhy fleet --help`");
    }
    let mut all = Vec::from_iter(paths.is_empty().then(|| PathBuf::from(inputs::STANDARD_INPUT)));
    for path in paths {
        if is_recording(path) {
            let path = path.display();
            bail!("{path} is a recording; make a report of it with `gpuwhy explain --report`");
        }
        let mut files = inputs::files_in(path.clone());
        files.retain(|file| {
            let extension = file.extension().unwrap_or_default();
            let may_be_report = || {
                OTHER_FORMATS.iter().all(|other| extension != *other)
                    && (extension == "json" || !is_recording(file))
            };
            !file.is_dir() && (file == path || may_be_report())
        });
        if files.is_empty() {
            path.read_dir().with_context(|| format!("cannot read {}", path.display()))?;
            bail!("{} holds no JSON reports; {HOW_TO_SAVE}", path.display());
        }
        all.extend(files);
    }
    output.validate("fleet", &all)?;
    let given: HashSet<&PathBuf> = paths.iter().collect();
    Ok(all.into_iter().map(|path| Source { is_argument: given.contains(&path), path }).collect())
}

fn deliver(collected: Collected<Saved>, output: &Output) -> anyhow::Result<Status> {
    let Collected { reports, absent, unreadable, ignored, listed_gpus, .. } = collected;
    let (mut nodes, mut several) = (Vec::new(), Vec::new());
    for (name, saved) in reports {
        match saved {
            Saved::Node(mut node) => {
                node.listed_gpus = listed_gpus.get(&name).map_or(0, |count| *count as usize);
                nodes.push((name, node));
            }
            Saved::MultiMachine(report) => several.push((name, report)),
        }
    }
    for (name, reason) in &unreadable {
        output::complain(&format!("cannot read {name}: {reason}"));
    }
    if nodes.len() + several.len() + absent.len() == 0 {
        if let Some((name, _)) = ignored.first() {
            let others = if ignored.len() > 1 { ", nor does any other file" } else { "" };
            bail!("{name} holds no JSON report{others}; {HOW_TO_SAVE}");
        }
        return Ok(Status::CouldNotWork);
    }
    // A saved fleet report that is given alone is shown as it is.
    let is_alone = several.len() == 1 && nodes.len() + absent.len() == 0;
    let saved_fleet = several.pop_if(|(_, report)| is_alone && report.fleet.is_some());
    let mut report =
        saved_fleet.map_or_else(|| Report::of_fleet(nodes, absent), |(_, saved)| *saved);
    let reason = "it is about several machines; `gpuwhy explain` shows it";
    report.add_skipped(several.into_iter().map(|(name, _)| Skipped::new(name, reason)));
    report.skipped.extend(ignored.into_iter().map(|(name, reason)| Skipped::new(name, reason)));
    for (name, reason) in &unreadable {
        report.add_skipped([Skipped::new(name, format!("cannot be read: {reason}"))]);
    }
    let nobody_answered = report.fleet.as_ref().is_some_and(|fleet| fleet.answered() == 0);
    let coverage = match report.why_incomplete() {
        _ if nobody_answered || !unreadable.is_empty() => Coverage::Failed,
        Some(reason) => Coverage::NothingToJudge(reason),
        None => Coverage::Complete,
    };
    output.deliver(report, coverage)
}
