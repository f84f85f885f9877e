mod manifest;
mod this_node;

use std::collections::HashSet;
use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, bail};
use clap::{ArgGroup, Args, value_parser};
use gpuwhy_diagnose::fleet::{Node, hostlist};
use gpuwhy_evidence::{Absence, Skipped};
use gpuwhy_fleet::slurm::{self, Survey};
use gpuwhy_fleet::{self as fleet, Collected, Parsed, Source};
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
/// What gpuwhy writes beside its JSON.
const NOT_REPORTS: [&str; 3] = ["md", "html", "prom"];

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

/// A report of `fleet` or `compare` is about several machines, and no node's own.
enum Saved {
    Node(Node),
    Several(Box<Report>),
}

fn parse(bytes: &[u8], ignored: &[String]) -> Vec<Parsed<Saved>> {
    let parsed = |found: Result<Report, SavedError>| match found {
        Ok(report) if report.is_of_several() => {
            Parsed::Report(None, Saved::Several(Box::new(report)))
        }
        Ok(Report { node, command, time, evidence, mut findings, skipped, .. }) => {
            findings.retain(|own| !ignored.contains(&own.id));
            let name =
                node.filter(|name| !["", "localhost"].contains(&hostlist::short(name.trim())));
            let time = humantime::parse_rfc3339_weak(&time)
                .ok()
                .and_then(|own| own.duration_since(UNIX_EPOCH).ok());
            let time = time.unwrap_or_default().as_secs();
            Parsed::Report(
                name,
                Saved::Node(Node::new(command, time, &evidence, findings, skipped)),
            )
        }
        Err(error @ SavedError::TooNew { .. }) => Parsed::Refused(error.to_string()),
        Err(SavedError::Damaged(error)) => {
            Parsed::Rubbish(format!("its report is damaged: {error}"))
        }
        Err(SavedError::NoReport) => {
            Parsed::Rubbish("its answer is JSON, but no report".to_owned())
        }
    };
    saved::parse_each(&saved::as_text(bytes)).into_iter().map(parsed).collect()
}

/// Returns the exit status.
pub fn run(arguments: Arguments, output: &Output) -> anyhow::Result<u8> {
    if let Some(name) = &arguments.this_node {
        return this_node::run(name, arguments.probe, arguments.stay, output);
    }
    if arguments.kubernetes_manifest {
        output::print(&manifest::write(&arguments.manifest, arguments.probe))?;
        return Ok(Status::Fine as u8);
    }
    let ignored = output.ignored();
    let parse = move |bytes: &[u8]| parse(bytes, &ignored);
    let mut collected = match arguments.slurm {
        true => {
            output.validate("fleet", &[])?;
            let survey = Survey::prepare(slurm_options(&arguments))?;
            progress::of_steps(|show| {
                survey.run(parse, |done, all| show(format!("{done} of {all} nodes are done")))
            })
        }
        false => fleet::read(&files(&arguments.reports, output)?, parse)?,
    };
    arguments.expect.into_iter().for_each(|expected| add_missing(expected, &mut collected));
    let interruption = collected.interruption;
    let status = deliver(collected, output)?;
    Ok(interruption.map_or(status as u8, |signal| job::end_as_by(signal as u8)))
}

/// A node may be there under its prefix or its file's name, and with or without its domain.
fn add_missing(NodeList(mut expected): NodeList, collected: &mut Collected<Saved>) {
    let named =
        collected.reports.iter().map(|own| &own.0).chain(collected.absent.iter().map(|own| &own.0));
    let seen: HashSet<&str> =
        named.chain(&collected.aliases).map(|name| hostlist::short(name)).collect();
    expected.retain(|name| !seen.contains(hostlist::short(name)));
    let absence = match collected.interruption {
        Some(_) => Absence::excused("gpuwhy was interrupted first"),
        None => Absence::unreachable("it was expected, and has no report in the input"),
    };
    // Those pods are on these nodes, which must not be counted twice.
    let pods = collected
        .absent
        .extract_if(.., |(name, _)| name.starts_with("pod/") && !expected.is_empty());
    collected.strays.extend(pods.map(|(name, own)| (name, own.reason)));
    collected.absent.extend(expected.into_iter().map(|name| (name, absence.clone())));
}

fn slurm_options(arguments: &Arguments) -> slurm::Options {
    slurm::Options {
        srun_arguments: arguments.srun_arguments.clone(),
        node_flags: arguments.probe.then(|| "--probe".to_owned()).into_iter().collect(),
        installed: arguments.node_gpuwhy.clone(),
        deadline: arguments.deadline.unwrap_or(Duration::from_secs(if arguments.probe {
            300
        } else {
            120
        })),
        wait: arguments.wait,
        parallel: arguments.parallel.into(),
    }
}

fn files(paths: &[PathBuf], output: &Output) -> anyhow::Result<Vec<Source>> {
    if paths.is_empty() && io::stdin().is_terminal() {
        bail!(
            "fleet needs saved reports, --slurm or --kubernetes-manifest; see `gpuwhy fleet --help`"
        );
    }
    let mut all: Vec<PathBuf> =
        paths.is_empty().then(|| inputs::STANDARD_INPUT.into()).into_iter().collect();
    for path in paths {
        let is_other = |file: &PathBuf| {
            file != path
                && file.extension().is_some_and(|own| NOT_REPORTS.iter().any(|other| own == *other))
        };
        let before = all.len();
        all.extend(
            inputs::files_in(path.clone())
                .into_iter()
                .filter(|file| !is_other(file) && !file.is_dir()),
        );
        if all.len() == before {
            path.read_dir().with_context(|| format!("cannot read {}", path.display()))?;
            bail!("{} holds no JSON reports; {HOW_TO_SAVE}", path.display());
        }
    }
    output.validate("fleet", &all)?;
    let named: HashSet<&PathBuf> = paths.iter().collect();
    Ok(all.into_iter().map(|path| Source { is_named: named.contains(&path), path }).collect())
}

fn deliver(collected: Collected<Saved>, output: &Output) -> anyhow::Result<Status> {
    let Collected { reports, absent, unreadable, strays, listed_gpus, .. } = collected;
    let (mut nodes, mut several) = (Vec::new(), Vec::new());
    for (name, saved) in reports {
        match saved {
            Saved::Node(mut node) => {
                node.listed_gpus = listed_gpus.get(&name).map_or(0, |count| *count as usize);
                nodes.push((name, node));
            }
            Saved::Several(report) => several.push((name, report)),
        }
    }
    unreadable
        .iter()
        .for_each(|(name, reason)| output::complain(&format!("cannot read {name}: {reason}")));
    if nodes.len() + several.len() + absent.len() == 0 {
        if let Some((name, _)) = strays.first() {
            let others = if strays.len() > 1 { ", nor does any other file" } else { "" };
            bail!("{name} holds no JSON report{others}; {HOW_TO_SAVE}");
        }
        return Ok(Status::CouldNotWork);
    }
    let is_alone = several.len() == 1 && nodes.len() + absent.len() == 0;
    let whole = several.pop_if(|(_, own)| is_alone && own.fleet.is_some());
    let mut report = whole.map_or_else(|| Report::of_fleet(nodes, absent), |(_, own)| *own);
    report.add_skipped(several.into_iter().map(|(name, _)| {
        Skipped::new(name, "it is about several machines; `gpuwhy explain` shows it")
    }));
    report.skipped.extend(strays.into_iter().map(|(name, reason)| Skipped::new(name, reason)));
    let has_failed =
        !unreadable.is_empty() || report.fleet.as_ref().is_some_and(|own| own.answered() == 0);
    report.add_skipped(
        unreadable
            .into_iter()
            .map(|(name, reason)| Skipped::new(name, format!("cannot be read: {reason}"))),
    );
    let coverage = match report.shortfall() {
        _ if has_failed => Coverage::Failed,
        Some(reason) => Coverage::NothingToJudge(reason),
        None => Coverage::Looked,
    };
    output.deliver(report, coverage)
}
