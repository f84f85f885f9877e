//! `gpuwhy bake`: adds machine code to files, and then scans the result.

use std::cell::LazyCell;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, ensure};
use clap::{ArgGroup, Args};
use gpuwhy_diagnose::analysis::{assembler, code};
use gpuwhy_diagnose::in_use;
use gpuwhy_evidence::{
    Bake, BakeOutcome, BakedFile, Binary, Evidence, Gpu, Verdict, Version, path_text,
};
use gpuwhy_host as host;
use gpuwhy_jit::Progress;
use gpuwhy_jit::bake::{self, Destination, PtxasQuery, Request, identify_ptxas};
use gpuwhy_report::Report;
use gpuwhy_scan::{Input, Scan};
use gpuwhy_sys::Machine;

use crate::output::{self, Coverage, Output, Status};
use crate::target::{self, parse_driver, parse_gpu};
use crate::{progress, scan};

const EXAMPLES: &str = "\
Examples:
  gpuwhy bake libfoo.so --gpu H100 -o baked/libfoo.so
  gpuwhy bake foo-1.0-py3-none-linux_x86_64.whl --gpu 8.9,9.0 -o dist
  gpuwhy bake /opt/app --gpu V100 --in-place --no-backup    In a Dockerfile
  gpuwhy bake libfoo.so --restore

NVIDIA does not support edited binaries, and a library's licence may forbid
editing it or passing it on. `gpuwhy cache warm` edits nothing.";

#[derive(Args)]
#[command(after_help = EXAMPLES, group = ArgGroup::new("place").required(true))]
pub struct Arguments {
    /// A program, a library, a fat binary, a wheel or a folder
    #[arg(value_name = "FILE")]
    input: PathBuf,
    /// The GPUs to bake for, as sm_90, 9.0, H100 or "RTX 4090" [default: the GPUs present]
    #[arg(long, value_name = "GPU,...", value_delimiter = ',', value_parser = parse_gpu)]
    gpu: Vec<Gpu>,
    /// Write the result here
    #[arg(short, long, value_name = "OUT", group = "place")]
    output: Option<PathBuf>,
    /// Replace the file, and keep the original beside it
    #[arg(long, group = "place")]
    in_place: bool,
    /// Put back what --in-place replaced
    #[arg(long, group = "place")]
    restore: bool,
    /// With --in-place, do not keep the original
    #[arg(long, conflicts_with_all = ["output", "restore"])]
    no_backup: bool,
    /// The result may need a driver as new as this, such as 550, which allows a newer ptxas
    #[arg(long, value_name = "VERSION", value_parser = parse_driver)]
    driver: Option<Version>,
    /// Choose only among these [default: those on the PATH, in CUDA_HOME and in NVIDIA's wheels]
    #[arg(long, value_name = "FILE")]
    ptxas: Vec<PathBuf>,
    /// Compile this many modules at once [default: the number of cores]
    #[arg(short, long, value_name = "N")]
    jobs: Option<NonZeroUsize>,
}

pub fn run(arguments: &Arguments, output: &Output) -> anyhow::Result<Status> {
    let files: Vec<PathBuf> = arguments.output.iter().chain([&arguments.input]).cloned().collect();
    output.validate("bake", &files)?;
    let started = Instant::now();
    let (baked, evidence, is_partial) = match arguments.restore {
        true => (bake::restore(&arguments.input)?, Evidence::default(), false),
        false => bake_and_scan(arguments)?,
    };
    let has = |outcome| baked.files.iter().any(|file| file.outcome == outcome);
    // A file that cannot be baked fails the command only if it was named.
    let baked_nothing =
        has(BakeOutcome::Unchanged) && !has(BakeOutcome::Baked) && !arguments.input.is_dir();
    let coverage = match () {
        () if has(BakeOutcome::Failed) || baked_nothing => Coverage::Failed,
        () if is_partial => Coverage::Partial,
        () => Coverage::Complete,
    };
    let bake = Some(Bake { seconds: started.elapsed().as_secs_f64(), ..baked });
    output.deliver(Report::new("bake", vec![Evidence { bake, ..evidence }]), coverage)
}

/// Also returns whether some of the result could not be read.
fn bake_and_scan(arguments: &Arguments) -> anyhow::Result<(Bake, Evidence, bool)> {
    let machine = Machine::current();
    let target = target::evidence(&arguments.gpu, arguments.driver.as_ref());
    let gpus = code::targets(&target);
    ensure!(!gpus.is_empty(), "there is no GPU here; name the one to bake for, as in --gpu H100");
    let identify =
        |path: &PathBuf| identify_ptxas(path).context(format!("--ptxas {}", path.display()));
    let named: Vec<_> = arguments.ptxas.iter().map(identify).collect::<Result<_, _>>()?;
    let installed =
        || host::find_ptxas(&machine).into_iter().flat_map(|path| identify_ptxas(&path));
    let candidates = LazyCell::new(|| if named.is_empty() { installed().collect() } else { named });
    let choose_ptxas = |PtxasQuery { file, gpu, ptx, newest_ptx, toolkit }: &PtxasQuery| {
        let toolkit = assembler::toolkit_of(toolkit.clone(), newest_ptx.as_ref());
        let task =
            assembler::Task { file, gpu: *gpu, ptx, toolkit, driver: arguments.driver.as_ref() };
        Ok(task.choose(&candidates)?)
    };
    let progress = Progress::default();
    let request = Request {
        input: &arguments.input,
        destination: match &arguments.output {
            Some(output) => Destination::Output(output.clone()),
            None => Destination::InPlace { keep_backup: !arguments.no_backup },
        },
        targets: target::compile_targets(gpus, &target),
        limits: host::limits(&machine, arguments.jobs),
        choose_ptxas: &choose_ptxas,
        progress: &progress,
    };
    let (mut baked, result) = progress::of_compiling(&progress, || bake::bake(&request))?;
    if let Some(named) = &baked.taken_output {
        let result = result.display();
        output::complain(&format!("{named} has appeared meanwhile, so the result is in {result}"));
    }

    let Scan { evidence: Evidence { binaries, skipped, .. }, is_partial, .. } =
        scan::read(&[Input::Path(result)], &target, None);
    let mut scanned = Evidence { binaries, skipped, ..target };
    code::fill_verdicts(&mut scanned);
    // Of the program's dependencies, show only those that still need baking.
    scanned.binaries.retain(|binary| binary.path.starts_with(&baked.result) || needs_jit(binary));
    baked.files.extend(unreached_files(&baked, &path_text::of(&arguments.input), &scanned));
    Ok((baked, scanned, is_partial))
}

fn needs_jit(binary: &Binary) -> bool {
    binary.verdicts.values().any(|verdict| *verdict == Verdict::Jit)
}

/// The files that a scan of the result finds in need of JIT, and that baking never looked at.
fn unreached_files(baked: &Bake, input: &str, scanned: &Evidence) -> Vec<BakedFile> {
    let relative =
        |path: &str, root: &str| Some(path.strip_prefix(root)?.trim_start_matches('/').to_owned());
    let known: Vec<_> = baked.files.iter().map(|file| relative(&file.path, input)).collect();
    let record = |binary: &Binary| {
        let file = relative(&binary.path, &baked.result).filter(|file| !file.is_empty())?;
        let reason = match () {
            () if binary.archive().is_some() => "it is in an archive",
            () if !binary.loadable => "it is not a program or library",
            () => "it is behind a link to a folder; name that folder to bake it",
        };
        let (path, reasons) = (binary.path.clone(), vec![reason.to_owned()]);
        let record = BakedFile { path, reasons, needs_jit: true, ..BakedFile::default() };
        (!known.contains(&Some(file))).then_some(record)
    };
    in_use(scanned).into_iter().filter(|binary| needs_jit(binary)).filter_map(record).collect()
}
