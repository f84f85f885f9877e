//! `gpuwhy rules`: the manual of the findings.

use anyhow::anyhow;
use gpuwhy_report::{manual, signature};

use crate::output::{Output, Status};

const EXAMPLES: &str = "\
Examples:
  gpuwhy rules                 List every finding
  gpuwhy rules jit-required    Read about one, with an example and sources";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// A finding's id, as a report shows it [default: list them all]
    id: Option<String>,
}

pub fn run(Arguments { id }: &Arguments, output: &Output) -> anyhow::Result<Status> {
    let find = |id| {
        gpuwhy_diagnose::rule(id)
            .ok_or_else(|| anyhow!("this release has no finding {id:?}; `gpuwhy rules` lists them"))
    };
    let rule = id.as_deref().map(find).transpose()?;
    let heading = |format| signature::file_heading(format, "rules");
    output.deliver_page(heading, |format| manual::render(rule, format))
}
