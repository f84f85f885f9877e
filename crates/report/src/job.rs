//! A profiled job's metrics, laid out once for every format.

use gpuwhy_diagnose::analysis::{job, start_up};
use gpuwhy_diagnose::{Finding, Severity, words};
use gpuwhy_evidence::redact::MASK;
use gpuwhy_evidence::{Evidence, Job, JobProcess, Kernel, Split, TraceMode};

const WIDTH: usize = 66;
const SHOWN_KERNELS: usize = 5;
const SHOWN_PROCESSES: usize = 8;
const COMMAND_CHARS: usize = 200;
const LEVELS: [char; 9] = ['·', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

pub(crate) const SPLIT_HEADINGS: [&str; 5] = ["", "whole job", "", "start-up", "steady"];

pub(crate) struct Part {
    pub name: &'static str,
    mark: char,
    pub seconds: fn(&Split) -> f64,
}

pub(crate) const PARTS: [Part; 6] = [
    Part { name: "before CUDA", mark: '░', seconds: |time| time.before_cuda_seconds },
    Part { name: "context creation", mark: '▒', seconds: |time| time.context_seconds },
    Part { name: "JIT compilation", mark: '▓', seconds: |time| time.jit_seconds },
    Part { name: "GPU busy", mark: '█', seconds: |time| time.gpu_busy_seconds },
    Part { name: "copies", mark: '═', seconds: |time| time.copy_seconds },
    Part { name: "GPU idle", mark: '·', seconds: |time| time.gpu_idle_seconds },
];

pub(crate) struct JobView<'a> {
    pub job: &'a Job,
    pub lines: Vec<(&'static str, String)>,
}

impl<'a> JobView<'a> {
    pub(crate) fn of(evidence: &'a Evidence) -> Option<Self> {
        let job = job::watched(evidence)?;
        let stages = start_up::of_job(job);
        let mut lines = Vec::new();
        if !stages.is_empty() {
            lines.push((
                "Start-up",
                format!("roughly: {}", start_up::list(&stages, &job.compilers)),
            ));
        }
        if job.exit_seconds >= 0.5 {
            let time = words::seconds(job.exit_seconds);
            lines.push((
                "Exit",
                format!(
                    "{time} after its last work on the GPU, counted in neither start-up nor steady"
                ),
            ));
        }
        lines.extend(job.jit.iter().filter(|jit| jit.seconds >= 0.02).map(|jit| {
            let name = jit.library_name();
            let time = format!(
                "{}{}",
                if jit.is_estimate { "~" } else { "" },
                words::seconds(jit.seconds)
            );
            ("JIT", format!("{}: {time}, {}", name.unwrap_or("other PTX"), job::modules(jit)))
        }));
        let with_cuda: Vec<_> = job.processes.iter().filter(|process| process.uses_cuda).collect();
        if with_cuda.len() > 1 {
            let shown = with_cuda.iter().take(SHOWN_PROCESSES);
            lines.extend(shown.map(|process| ("Processes", process_line(process))));
            let has_more = with_cuda.len() > SHOWN_PROCESSES;
            lines
                .extend(has_more.then(|| ("Processes", "and more, in the JSON report".to_owned())));
        }
        lines.push(("Memory", memory(job)));
        let all: f64 = job.kernels.iter().map(|kernel| kernel.seconds).sum();
        let all = if job.kernels_until_seconds.is_some() { all } else { job.time.gpu_busy_seconds };
        let until = job.kernels_until_seconds.map(words::seconds);
        lines.extend(until.map(|until| ("Kernels", format!("in the first {until} only:"))));
        let kernels =
            job.kernels.iter().filter(|kernel| kernel.seconds >= all / 100.0).take(SHOWN_KERNELS);
        lines.extend(kernels.map(|kernel| ("Kernels", kernel_line(job, kernel, all))));
        let loaded =
            evidence.libraries.iter().filter(|library| library.path.is_some()).map(|library| {
                let version = library.version.as_ref().map(|version| format!(" {version}"));
                let name = library.stem().split('-').next().unwrap_or_default();
                format!("{name}{}", version.unwrap_or_default())
            });
        lines.push(("Loaded", words::distinct(loaded).join(", ")));
        lines.extend(job.outputs.iter().filter_map(|file| {
            let hash: String = file.sha256.as_ref()?.chars().take(16).collect();
            Some((
                "Output",
                format!("{}, {}, SHA-256 {hash}…", file.path, words::bytes(file.bytes?)),
            ))
        }));
        lines.push(("Method", method(job)));
        if let lost @ 1.. = job.tracing.lost_records {
            let records = words::count(lost as usize, "trace record");
            lines.push(("Method", format!("{records} lost; samples stand in for that time")));
        }
        lines.retain(|(_, text)| !text.is_empty());
        Some(Self { job, lines })
    }

    /// The bar, its table and the timelines, which need a monospace font.
    pub(crate) fn pictures(&self) -> Vec<(String, String)> {
        let job = self.job;
        if job.gpus.is_empty() {
            return Vec::new();
        }
        let row = |mark: char, [name, whole, share, start, steady]: [String; 5]| {
            (String::new(), format!("{mark} {name:17}{whole:>13}{share:>6}{start:>14}{steady:>14}"))
        };
        let mut lines =
            vec![("Time".to_owned(), bar(job)), row(' ', SPLIT_HEADINGS.map(str::to_owned))];
        let marks = PARTS.iter().map(|part| part.mark).chain([' ']);
        lines.extend(marks.zip(split(job)).map(|(mark, cells)| row(mark, cells)));
        lines.push(Default::default());
        lines
            .extend(job.gpus.iter().map(|gpu| (job::label(gpu), sparkline(&gpu.timeline_percent))));
        let end = words::seconds(job.wall_seconds);
        lines.push((String::new(), format!("0 s{end:>0$}", WIDTH - 3)));
        lines.push(Default::default());
        lines
    }
}

/// A row for each part, and one for them all.
pub(crate) fn split(job: &Job) -> Vec<[String; 5]> {
    let row = |(number, Part { name, seconds, .. }): (usize, &Part)| {
        if job.tracing.mode == TraceMode::Off && [1, 4].contains(&number) {
            return [name, "not measured", "", "", ""].map(str::to_owned);
        }
        let is_estimate = match number {
            2 => job.jit.iter().any(|jit| jit.is_estimate),
            0 | 1 => job.tracing.mode == TraceMode::Off,
            _ => job.tracing.is_estimate,
        };
        let cell = |time: &Split| match seconds(time) {
            ..0.005 => "-".to_owned(),
            some => format!("{}{}", if is_estimate { "~" } else { "" }, words::seconds(some)),
        };
        let [whole, start, steady] = [&job.time, &job.start_up.time, &job.steady.time].map(cell);
        [
            name.to_string(),
            whole,
            words::percent(seconds(&job.time), job.wall_seconds),
            start,
            steady,
        ]
    };
    let [whole, start, steady] =
        [job.wall_seconds, job.start_up.seconds, job.steady.seconds].map(words::seconds);
    let all = ["in all".to_owned(), whole, String::new(), start, steady];
    PARTS.iter().enumerate().map(row).chain([all]).collect()
}

/// The end of each part is rounded, and not its length, so that the total width is exact.
fn bar(job: &Job) -> String {
    let (mut bar, mut sum) = (Vec::new(), 0.0);
    for part in &PARTS {
        sum += (part.seconds)(&job.time);
        let end = (sum / job.wall_seconds * WIDTH as f64).round() as usize;
        bar.resize(end.clamp(bar.len(), WIDTH), part.mark);
    }
    bar.into_iter().collect()
}

fn sparkline(percents: &[u8]) -> String {
    let column = |number: usize| {
        let start = number * percents.len() / WIDTH;
        let within = percents.get(start..((number + 1) * percents.len() / WIDTH).max(start + 1))?;
        let sum: usize = within.iter().map(|percent| usize::from(*percent).min(100)).sum();
        Some(LEVELS[(8 * sum).div_ceil(100 * within.len())])
    };
    (0..WIDTH).filter_map(column).collect()
}

fn memory(job: &Job) -> String {
    let memory = &job.memory;
    let host = format!("{} on the host, in its largest process", words::mib(memory.host_peak_mib));
    let on =
        if job.gpus.len() > 1 { words::count(job.gpus.len(), "GPU") } else { "the GPU".to_owned() };
    match (memory.peak_mib, memory.fixed_mib.zip(memory.allocated_mib)) {
        (Some(peak), Some((fixed, allocated))) => format!(
            "peak {peak} MiB on {on}: {fixed} MiB fixed (context and libraries) and {allocated} MiB allocated by the job; {host}"
        ),
        (Some(peak), None) if memory.has_managed == Some(true) => format!(
            "peak {peak} MiB on {on}, not counting managed memory, whose migrations are part of the kernels' time; {host}"
        ),
        (Some(peak), None) => format!("peak {peak} MiB on {on}; {host}"),
        (None, _) if let Some(allocated) = memory.allocated_mib => {
            format!(
                "{allocated} MiB allocated on {on}, beside a fixed cost that was not seen; {host}"
            )
        }
        (None, _) if memory.host_peak_mib > 0 => format!("peak {host}"),
        (None, _) => String::new(),
    }
}

fn process_line(process: &JobProcess) -> String {
    let rank = process.rank.map(|rank| format!("rank {rank}, ")).unwrap_or_default();
    let gpus = words::list(process.gpus.iter().map(|index| format!("GPU {index}")));
    let on = if gpus.is_empty() { gpus } else { format!(" on {gpus}") };
    let (name, pid, cpu) = (&process.name, process.pid, words::seconds(process.cpu_seconds));
    format!("{rank}{name} (pid {pid}){on}: {cpu} of CPU time")
}

fn kernel_line(job: &Job, kernel: &Kernel, all_seconds: f64) -> String {
    let share = words::percent(kernel.seconds, all_seconds);
    let about = if job.tracing.is_estimate { "~" } else { "" };
    format!(
        "{about}{share} {}, {} each",
        words::kernel(&kernel.name),
        words::microseconds(kernel.mean_microseconds)
    )
}

fn method(job: &Job) -> String {
    let tracing = &job.tracing;
    let traced = words::percent(job.steady.traced.seconds, job.steady.seconds);
    match (tracing.mode, &tracing.fallback) {
        _ if job.gpus.is_empty() => String::new(),
        (TraceMode::Off, reason) => {
            format!(
                "sampling only, since {}; ~ marks estimates",
                reason.as_deref().unwrap_or("nothing was traced")
            )
        }
        (_, Some(reason)) => {
            format!("traced in part, and sampled where {reason}; ~ marks estimates")
        }
        _ if tracing.is_estimate => format!(
            "{traced} of the steady state was traced, and the rest sampled; ~ marks estimates"
        ),
        _ => "traced with CUPTI".to_owned(),
    }
}

fn command_line(words: &[String]) -> String {
    // A mask is no reason for quotation marks.
    let is_plain =
        |word: &str| word.split(MASK).all(|part| part.is_empty() || words::shell(part) == part);
    let quoted = |word: &String| {
        if !word.is_empty() && is_plain(word) { word.clone() } else { words::shell(word) }
    };
    words.iter().map(quoted).collect::<Vec<_>>().join(" ")
}

fn exit_status(job: &Job) -> String {
    match job.exit_status {
        None if job.still_running => "was still running".to_owned(),
        end => words::exit_status(end),
    }
}

pub(crate) fn heading(job: &Job) -> String {
    let watching = if job.attached { " of profiling" } else { "" };
    heading_of(&job.command, &exit_status(job), job.wall_seconds) + watching
}

pub(crate) fn heading_of(command: &[String], exit_status: &str, seconds: f64) -> String {
    let command = words::shortened(&command_line(command), COMMAND_CHARS);
    format!("{command}: {exit_status} after {}", words::seconds(seconds))
}

pub(crate) fn inside_command(evidence: &Evidence) -> Option<String> {
    Some(command_line(&evidence.job.as_ref()?.launcher.as_ref()?.command))
}

pub(crate) fn conclusion(job: &Job, findings: &[Finding]) -> String {
    let working = job::working_seconds(&job.steady);
    let first = findings.first();
    let has_crashed = job.has_crashed();
    if let Some(launcher) = &job.launcher {
        return format!(
            "The real job runs where {} starts it, so gpuwhy must be installed and run there:",
            launcher.name
        );
    }
    let sentence = match first.filter(|finding| finding.severity > Severity::Note) {
        Some(finding) if has_crashed && finding.severity < Severity::Error => {
            format!("the job {}; before that, {}", exit_status(job), finding.summary)
        }
        Some(finding) => finding.summary.clone(),
        None if has_crashed => {
            format!(
                "the job {}, and nothing that was seen says why; run it again with --capture-stderr, to have its error output read",
                exit_status(job)
            )
        }
        None if !job.gpus_watched => "there was no GPU to watch".to_owned(),
        None if job.gpus.is_empty() => "the job was not seen to use the GPU".to_owned(),
        None if working < job::MIN_SECONDS => format!(
            "the job was nearly all start-up: its kernels ran for {} of {}",
            words::seconds(job.time.gpu_busy_seconds),
            words::seconds(job.wall_seconds)
        ),
        None => {
            let busy = job.steady.time.gpu_busy_seconds;
            let top = job
                .kernels
                .first()
                .filter(|_| busy > working / 2.0 && job.kernels_until_seconds.is_none());
            let most = top
                .map(|kernel| format!(", longest in {}", words::kernel(&kernel.name)))
                .unwrap_or_default();
            let verdict = if busy > 0.8 * working {
                "the GPU sets the pace"
            } else {
                "no one thing is at fault"
            };
            format!(
                "{verdict}: kernels ran for {} of the steady state{most}",
                words::percent(busy, working)
            )
        }
    };
    format!("In short: {sentence}.")
}
