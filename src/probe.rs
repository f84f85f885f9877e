use std::path::PathBuf;

use anyhow::Context;
use gpuwhy_diagnose::analysis::probe::route;
use gpuwhy_probe::{Options, ProbeError};
use gpuwhy_sys::Machine;
use gpuwhy_sys::signals::Signals;

use crate::output::{self, Coverage, Output};
use crate::run::duration;
use crate::{job, progress};

const EXAMPLES: &str = "\
Examples:
  gpuwhy probe                       Test every idle GPU, and the safe pairs
  sudo $(command -v gpuwhy) probe    Root can see ACS, and so which are safe
  gpuwhy probe --data /data/train    Also time the reading of training data
  gpuwhy probe --load 2m             Look for throttling once the GPUs are hot

It exits with 2 when no GPU could be tested.";
pub const DEFAULT_LOAD_SECONDS: f64 = 0.2;
const MAX_LOAD_SECONDS: f64 = 3600.0;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Also copy directly between GPUs whose PCIe path redirects or cannot be seen. On a faulty
    /// machine this can cause a lockup that needs a reboot
    #[arg(long)]
    risky_pairs: bool,
    /// Also test GPUs that are in use, and pairs while any GPU is. It slows those jobs, and takes up
    /// to a quarter of the free memory
    #[arg(long)]
    include_busy: bool,
    /// Also measure how fast the files in this folder can be read, bypassing the page cache
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    /// How long each GPU computes before its clocks and link are read, such as 30s or 5m
    #[arg(long, value_name = "TIME", default_value_t = DEFAULT_LOAD_SECONDS, value_parser = seconds)]
    load: f64,
    /// Where to record each test before it starts. It must survive a reboot [default: /var/tmp]
    #[arg(long, value_name = "DIR")]
    journal: Option<PathBuf>,
}

fn seconds(text: &str) -> Result<f64, String> {
    let number = text.parse().ok().or_else(|| Some(duration(text).ok()?.as_secs_f64()));
    (number.filter(|number| (0.0..=MAX_LOAD_SECONDS).contains(number)))
        .ok_or_else(|| format!("give a time from 0 to {MAX_LOAD_SECONDS} s, such as 90, 30s or 5m"))
}

pub fn run(arguments: Arguments, output: &Output) -> anyhow::Result<u8> {
    let Arguments { risky_pairs, include_busy, data, load, journal } = arguments;
    output.validate("probe", &[])?;
    if let Some(data) = &data {
        data.metadata().with_context(|| format!("cannot read {}", data.display()))?;
    }
    let options = Options { include_busy, risky_pairs, load_seconds: load, data, journal, route };
    let (machine, signals) = (Machine::current(), Signals::hold());
    let gather = |show: &dyn Fn(String)| gpuwhy_probe::gather(&machine, &options, signals, show);
    let evidence = match progress::of_steps(gather) {
        Err(ProbeError::Interrupted { signal }) => return Ok(job::end_as_by(signal as u8)),
        other => other?,
    };
    let failure = match &evidence.probe {
        Some(probe) if probe.tested_nothing() => Some("no GPU was tested"),
        Some(probe) if options.data.is_some() && probe.data.is_none() => {
            Some("the data could not be read")
        }
        _ => None,
    };
    let coverage = if failure.is_some() { Coverage::Failed } else { Coverage::Complete };
    let status = output.deliver(output::report("probe", evidence), coverage)?;
    failure.inspect(|reason| output::complain(reason));
    Ok(status as u8)
}
