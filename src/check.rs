use gpuwhy_diagnose::analysis::{code, environment};
use gpuwhy_sys::Machine;

use crate::output::{self, Coverage, Output, Status};

const EXAMPLES: &str = "\
Examples:
  gpuwhy check                       Check this machine or container
  sudo $(command -v gpuwhy) check    Root also sees ACS and the kernel log
  gpuwhy check --report report.md    Also write a report to send to someone
  gpuwhy check --fail-on warning     A gate, which fails without a GPU too";

#[derive(clap::Args, Default)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Judge only the present state, and not what was logged earlier, such as Xids
    #[arg(long)]
    no_kernel_log: bool,
}

pub fn run(arguments: &Arguments, output: &Output) -> anyhow::Result<Status> {
    output.validate("check", &[])?;
    let mut machine = Machine::current();
    machine.has_kernel_log = !arguments.no_kernel_log;
    let evidence = gpuwhy_host::gather(&machine, code::worth_searching);
    let has_gpu =
        environment::cuda_works(&evidence) || evidence.gpus.iter().any(|gpu| gpu.usage.is_some());
    let coverage =
        if has_gpu { Coverage::Complete } else { Coverage::NothingToJudge("no GPU answered") };
    output.deliver(output::report("check", evidence), coverage)
}
