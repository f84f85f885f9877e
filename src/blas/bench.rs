use std::path::PathBuf;

use anyhow::{anyhow, ensure};
use clap::Args;
use gpuwhy_blas_core::{Routine, Shape};
use gpuwhy_blas_tools::Bench;
use gpuwhy_diagnose::words;
use gpuwhy_sys::Machine;
use itertools::Itertools;

use super::LIBRARY;
use crate::output::{self, Coverage, Output, Status};
use crate::progress;

const SIZES: &str = "16,64,128,256,512,1024,2048,4096,8192";

const EXAMPLES: &str = "\
Examples:
  gpuwhy blas bench --report curves.html
  gpuwhy blas bench --routine dgemm,dpotrf --sizes 512,4096 --no-nvblas";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// The CPU's BLAS or LAPACK [default: the system's, or else NumPy's]
    #[arg(long, value_name = "FILE")]
    library: Option<PathBuf>,
    /// The routines to time, such as dgemm, ssyrk or dpotrf
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', default_value = "dgemm", value_parser = routine)]
    routine: Vec<Routine>,
    /// square, flat, thin, deep or tall; each has about the work of a square of the size
    #[arg(long, value_name = "SHAPE,...", value_delimiter = ',', default_value = "square", value_parser = shape)]
    shape: Vec<Shape>,
    /// The orders of the square matrices
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = SIZES, value_parser = clap::value_parser!(u32).range(1..=100_000))]
    sizes: Vec<u32>,
    /// Leave NVBLAS out, which takes most of the time
    #[arg(long)]
    no_nvblas: bool,
}

fn routine(name: &str) -> Result<Routine, String> {
    Routine::named(name.trim()).ok_or_else(|| format!("choose from {}", Routine::all().join(", ")))
}

fn shape(name: &str) -> Result<Shape, String> {
    name.trim().parse().map_err(|_| "choose from square, flat, thin, deep and tall".to_owned())
}

pub fn run(machine: &Machine, arguments: Arguments, output: &Output) -> anyhow::Result<Status> {
    output.validate("blas bench", arguments.library.as_slice())?;
    for routine in &arguments.routine {
        let shapes = routine.description().shapes;
        let has_one = shapes.iter().any(|shape| arguments.shape.contains(shape));
        ensure!(has_one, "{routine} has only {}", words::list(shapes.iter().map(Shape::to_string)));
    }
    let sizes = arguments.sizes.iter().map(|size| *size as usize).sorted().dedup().collect_vec();
    let cpu_libraries = &super::cpu_libraries(machine, arguments.library.as_slice())?;
    let measured = progress::of_steps(|on_step| {
        let bench = Bench {
            machine,
            library: LIBRARY,
            cpu_libraries,
            routines: &arguments.routine,
            shapes: &arguments.shape,
            sizes: &sizes,
            with_nvblas: !arguments.no_nvblas,
            on_step,
        };
        bench.run()
    });
    let evidence = measured.map_err(|reason| anyhow!(reason))?;
    let coverage = match &evidence.blas {
        Some(blas) if blas.gpu.is_some() => Coverage::Complete,
        _ => Coverage::NothingToJudge("no GPU was used"),
    };
    output.deliver(output::report("blas bench", evidence), coverage)
}
