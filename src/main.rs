//! The command line: a file for each command, and glue only.

mod bake;
mod blas;
mod cache;
mod check;
mod compare;
mod explain;
mod fleet;
mod inputs;
mod job;
mod output;
mod probe;
mod progress;
mod rules;
mod run;
mod scan;
mod target;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use gpuwhy_gather::job as helpers;
use output::{Output, Status};

const EXAMPLES: &str = "\
Examples:
  gpuwhy                           Check this machine or container
  gpuwhy explain train.log         Explain a log or a pasted report
  sudo dmesg | gpuwhy explain -    Explain another command's output
  gpuwhy scan .venv --gpu H100     Has everything here code for an H100?
  gpuwhy run -- python train.py    See where a job's time and memory go
  gpuwhy compare a.json b.json     What got worse, and what changed with it?
  gpuwhy probe                     Test each GPU and each pair of them
  gpuwhy fleet --slurm             Find the odd node in a cluster
  gpuwhy cache warm ./train        Pay for JIT compilation once, on all cores
  gpuwhy bake lib.so --in-place    Never pay for it
  gpuwhy blas run -- Rscript a.R   Run large matrix work on the GPU
  gpuwhy --report report.md        Also write a report to send to someone
  gpuwhy rules xid-error           Read about a finding

Exit status: 0 fine; 1 a finding at or above --fail-on; 2 could not do the work.";

/// Says why a CUDA job is slow or failing, with evidence and a cited cause.
#[derive(Parser)]
#[command(version, after_help = EXAMPLES, max_term_width = 80)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    output: Output,
}

#[derive(Subcommand)]
enum Command {
    /// What is wrong with this machine or container? (the default)
    Check {
        /// Judge only the present state, and not what was logged earlier, such as Xids
        #[arg(long)]
        no_kernel_log: bool,
    },
    /// What do these logs and pasted outputs mean?
    Explain {
        /// Text, gzip or saved JSON reports about one machine; `-` is standard input, and a folder
        /// stands for the files in it
        #[arg(value_name = "FILE")]
        inputs: Vec<PathBuf>,
    },
    /// Will this program, wheel, environment or image run natively on that GPU?
    Scan(scan::Arguments),
    /// Where does this job's time and memory go?
    Run(run::Arguments),
    /// What got worse, and what changed with it?
    Compare(compare::Arguments),
    /// Does each GPU, and each pair, work as fast as it should?
    Probe(probe::Arguments),
    /// Which node is the odd one?
    Fleet(fleet::Arguments),
    /// Pay for JIT compilation once: see, fill and move the driver's cache
    Cache(cache::Arguments),
    /// Never pay for it: compile a file's PTX now, and add the machine code to it
    Bake(bake::Arguments),
    /// Use the GPU for R's and NumPy's linear algebra, only when it wins
    Blas(blas::Arguments),
    /// What does this finding mean? Without an id, lists them all
    Rules { id: Option<String> },
    /// Print the JSON schema of the report
    Schema,
    #[command(name = gpuwhy_gather::host::CHILD_COMMAND, hide = true)]
    DriverQuery {
        #[arg(long)]
        with_cuda: bool,
    },
    #[command(name = gpuwhy_jit::cache::WORKER_COMMAND, hide = true)]
    JitWorker { device: u32 },
    #[command(name = gpuwhy_jit::SCRATCH_COMMAND, hide = true)]
    Scratch { parent: PathBuf },
    #[command(name = gpuwhy_offload::protocol::SERVER_COMMAND, hide = true)]
    BlasServer {
        version: u32,
        #[arg(long)]
        detached: bool,
    },
    #[command(name = gpuwhy_gather::blas::STOPWATCH_COMMAND, hide = true)]
    Stopwatch { cpu_library: PathBuf, contender: PathBuf },
    #[command(name = gpuwhy_gather::probe::WORKER_COMMAND, hide = true)]
    ProbeWorker,
    #[command(name = gpuwhy_gather::experiment::ATTEMPT_COMMAND, hide = true)]
    Attempt(run::Attempt),
    #[command(name = helpers::MONITOR_COMMAND, hide = true)]
    Monitor,
    #[command(name = helpers::RELAY_COMMAND, hide = true)]
    Relay,
    #[command(name = helpers::WITNESS_COMMAND, hide = true)]
    Witness { job: Vec<std::ffi::OsString> },
}

fn run(Arguments { command, output }: Arguments) -> anyhow::Result<u8> {
    // A helper ends when its pipe does, which is no news to anyone.
    let helper = |_: std::io::Result<()>| Ok(Status::Fine);
    let status = match command.unwrap_or(Command::Check { no_kernel_log: false }) {
        Command::Run(arguments) => return run::run(arguments, &output),
        Command::Compare(arguments) => return compare::run(arguments, &output),
        Command::Fleet(arguments) => return fleet::run(arguments, &output),
        Command::Blas(arguments) => return blas::run(arguments, &output),
        Command::Probe(arguments) => return probe::run(arguments, &output),
        Command::Check { no_kernel_log } => check::run(no_kernel_log, &output),
        Command::Explain { inputs } => explain::run(inputs, &output),
        Command::Scan(arguments) => scan::run(&arguments, &output),
        Command::Cache(arguments) => cache::run(arguments, &output),
        Command::Bake(arguments) => bake::run(&arguments, &output),
        Command::Rules { id } => rules::run(id.as_deref(), &output),
        Command::Schema => output::print(&gpuwhy_report::json_schema()?).map(|()| Status::Fine),
        Command::DriverQuery { with_cuda } => {
            gpuwhy_gather::host::serve_driver_query(with_cuda);
            Ok(Status::Fine)
        }
        Command::JitWorker { device } => {
            gpuwhy_gather::host::close_inherited_descriptors();
            helper(gpuwhy_jit::cache::serve_worker(device))
        }
        Command::Scratch { parent } => helper(gpuwhy_jit::serve_scratch(&parent)),
        Command::BlasServer { version, detached } => helper(blas::server::serve(version, detached)),
        Command::Stopwatch { cpu_library, contender } => {
            helper(gpuwhy_gather::blas::serve_stopwatch(&cpu_library, &contender))
        }
        Command::ProbeWorker => helper(gpuwhy_gather::probe::serve()),
        Command::Attempt(arguments) => run::attempt(&arguments),
        Command::Monitor => helper(helpers::serve_monitor()),
        Command::Relay => helper(helpers::serve_relay()),
        Command::Witness { .. } => helper(helpers::serve_witness()),
    };
    Ok(status? as u8)
}

fn main() -> ExitCode {
    let status = run(Arguments::parse()).unwrap_or_else(|error| {
        output::complain(&format!("{error:#}"));
        error.downcast_ref::<output::Advised>().inspect(|advised| advised.print_fix());
        Status::CouldNotWork as u8
    });
    ExitCode::from(status)
}
