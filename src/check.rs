use gpuwhy_diagnose::{code, stack};
use gpuwhy_gather::host::{self, Machine};
use gpuwhy_report::Report;

use crate::output::{Coverage, Output, Status};

pub fn run(no_kernel_log: bool, output: &Output) -> anyhow::Result<Status> {
    output.validate(&[])?;
    let machine = Machine::current().with_kernel_log(!no_kernel_log);
    let evidence = host::gather(&machine, code::worth_searching);
    let coverage =
        match stack::cuda_works(&evidence) || evidence.gpus.iter().any(|gpu| gpu.usage.is_some()) {
            true => Coverage::Looked,
            false => Coverage::NothingToJudge("no GPU answered"),
        };
    output
        .deliver(Report { node: machine.name(), ..Report::new("check", vec![evidence]) }, coverage)
}
