use std::cell::LazyCell;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, ensure};
use clap::{ArgGroup, Args};
use gpuwhy_diagnose::analysis::{assembler, code};
use gpuwhy_diagnose::in_use;
use gpuwhy_evidence::{
    Assembler, Bake, BakeOutcome, BakedFile, Binary, Evidence, Gpu, Verdict, Version, path_text,
};
use gpuwhy_host as host;
use gpuwhy_jit::Progress;
use gpuwhy_jit::bake::{self, Destination, Need, Request, identify_assembler};
use gpuwhy_report::Report;
use gpuwhy_scan::{Input, Scan};
use gpuwhy_sys::Machine;

use crate::output::{self, Advised, Coverage, Output, Status};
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
    let (done, evidence, is_partial) = match arguments.restore {
        true => (bake::restore(&arguments.input)?, Evidence::default(), false),
        false => bake_and_scan(arguments)?,
    };
    let has = |outcome| done.files.iter().any(|file| file.outcome == outcome);
    // In a folder, a file that cannot be baked is no failure of the command.
    let got_nothing =
        has(BakeOutcome::Left) && !has(BakeOutcome::Baked) && !arguments.input.is_dir();
    let coverage = match () {
        () if has(BakeOutcome::Failed) || got_nothing => Coverage::Failed,
        () if is_partial => Coverage::Partial,
        () => Coverage::Looked,
    };
    let bake = Some(Bake { seconds: started.elapsed().as_secs_f64(), ..done });
    output.deliver(Report::new("bake", vec![Evidence { bake, ..evidence }]), coverage)
}

/// Also returns whether some of the result could not be read.
fn bake_and_scan(arguments: &Arguments) -> anyhow::Result<(Bake, Evidence, bool)> {
    let machine = Machine::current();
    let target = target::evidence(&arguments.gpu, arguments.driver.as_ref());
    let gpus = code::targets(&target);
    ensure!(!gpus.is_empty(), "there is no GPU here; name the one to bake for, as in --gpu H100");
    let named = |path: &PathBuf| {
        identify_assembler(path).with_context(|| format!("--ptxas {}", path.display()))
    };
    let named: Vec<Assembler> = arguments.ptxas.iter().map(named).collect::<Result<_, _>>()?;
    let found = LazyCell::new(|| match named.is_empty() {
        true => host::assemblers(&machine)
            .iter()
            .filter_map(|own| identify_assembler(own).ok())
            .collect(),
        false => named,
    });
    let choose = |need: &Need| {
        let toolkit = assembler::toolkit_of(need.toolkit.clone(), need.newest_ptx.as_ref());
        let driver = arguments.driver.as_ref();
        let task =
            assembler::Task { file: need.file, gpu: need.gpu, ptx: &need.ptx, toolkit, driver };
        Ok(task.choose(&found).map_err(|own| Advised { reason: own.reason, fix: own.fix })?)
    };
    let progress = Progress::default();
    let request = Request {
        input: &arguments.input,
        destination: match &arguments.output {
            Some(output) => Destination::Output(output.clone()),
            None => Destination::InPlace { keeps_backup: !arguments.no_backup },
        },
        targets: target::with_rules(gpus, &target),
        limits: host::limits(&machine, arguments.jobs),
        choose: &choose,
        progress: &progress,
    };
    let (mut done, result) = progress::of_compiling(&progress, || bake::bake(&request))?;
    if let Some(named) = &done.taken_output {
        let result = result.display();
        output::complain(&format!("{named} has appeared meanwhile, so the result is in {result}"));
    }

    let Scan { evidence: Evidence { binaries, skipped, .. }, is_partial, .. } =
        scan::read(&[Input::Path(result)], &target, None);
    let mut judged = Evidence { binaries, skipped, ..target };
    code::give_verdicts(&mut judged);
    // Of the libraries that a program needs, only those are shown that could be baked next.
    judged.binaries.retain(|binary| binary.path.starts_with(&done.result) || needs_jit(binary));
    done.files.extend(out_of_reach(&done, &path_text::of(&arguments.input), &judged));
    Ok((done, judged, is_partial))
}

fn needs_jit(binary: &Binary) -> bool {
    binary.verdicts.values().any(|verdict| *verdict == Verdict::Jit)
}

/// What a scan of the result finds in need of compiling, and baking never came across.
fn out_of_reach(done: &Bake, input: &str, scanned: &Evidence) -> Vec<BakedFile> {
    let inner =
        |path: &str, root: &str| Some(path.strip_prefix(root)?.trim_start_matches('/').to_owned());
    let known: Vec<_> = done.files.iter().map(|file| inner(&file.path, input)).collect();
    let record = |binary: &Binary| {
        let own = inner(&binary.path, &done.result).filter(|own| !own.is_empty())?;
        let reason = match () {
            () if binary.archive().is_some() => "it is in an archive",
            () if !binary.loadable => "it is no program or library",
            () => "it is behind a link to a folder; name that folder to bake it",
        };
        let (path, reasons) = (binary.path.clone(), vec![reason.to_owned()]);
        let record = BakedFile { path, reasons, needs_jit: true, ..BakedFile::default() };
        (!known.contains(&Some(own))).then_some(record)
    };
    in_use(scanned).into_iter().filter(|binary| needs_jit(binary)).filter_map(record).collect()
}
