use crate::finding::Location;
use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::MemoryGrowing,
    title: "The job's memory keeps growing",
    detects: "A profiled job whose GPU memory, or host memory that no file backs, grows through all of the steady state, by 100 MiB at least. It is a warning if the memory would be full within six hours. A pool that is reserved up front, as JAX's is, does not grow, and what is inside it cannot be seen.",
    matters: "The job will fail when the memory is full, often hours in.",
    example: Live("A loop that appends each step's loss to a list, and with it the whole graph."),
    fix: "Find what is kept from every step, such as an ever longer list, and keep only what is needed of it.",
    sources: &[sources::KEPT_HISTORY],
    check: Check::Multiple(check),
};

const WARNING_SECONDS: f64 = 6.0 * 3600.0;
const MIN_ALLOCATIONS: f64 = 3.0;
const COLLECTING: [&str; 4] = [".append(", ".extend(", ".push_back(", ".push("];
/// These leave only a number.
const TO_NUMBER: [&str; 6] = [".item()", "(float(", " float(", "(int(", "(len(", "time."];
const TO_HOST: [&str; 4] = [".cpu()", ".tolist()", ".get()", "asnumpy("];

/// The one line near the costly ones that adds to a collection, or else to a sum, if there is just one.
fn keeping_line(job: &Job, is_on_gpu: bool) -> Option<SourceLine> {
    let all = job.excerpts.iter().flat_map(|excerpt| {
        let numbered = excerpt.code.iter().zip(excerpt.first_line..=u32::MAX);
        numbered.map(|(code, number)| SourceLine {
            file: excerpt.file.clone(),
            line: Some(number),
            code: Some(code.trim().to_owned()),
            ..SourceLine::default()
        })
    });
    let is_large =
        |line: &SourceLine| !(line.mentions(&TO_NUMBER) || is_on_gpu && line.mentions(&TO_HOST));
    let adds_loss =
        |line: &SourceLine| line.mentions(&["+= loss"]) && !line.mentions(&[".detach()"]);
    let keeping = all.filter(is_large).filter(|line| line.mentions(&COLLECTING) || adds_loss(line));
    let line = keeping.exactly_one().ok()?;
    let in_file = job.lines.iter().map(|near| &near.source).filter(|near| near.file == line.file);
    let nearest =
        in_file.min_by_key(|near| near.line.unwrap_or(0).abs_diff(line.line.unwrap_or(0)))?;
    Some(SourceLine { function: nearest.function.clone(), ..line })
}

fn draft(job: &Job, growth: Growth, is_on_gpu: bool) -> Draft {
    let left = growth.free_mib.map(|mib| mib as f64 / growth.mib_per_second);
    let keeping = keeping_line(job, is_on_gpu);
    let summary = format!(
        "its {} memory grew by {} a second, to {}{}{}",
        if is_on_gpu { "GPU" } else { "host" },
        words::bytes((growth.mib_per_second * (1 << 20) as f64) as u64),
        words::mib(growth.used_mib),
        words::optional(", and at that rate is full after another ", left.map(words::seconds), ""),
        words::optional("; ", keeping.as_ref(), " may be what keeps it"),
    );
    let is_detached = keeping.iter().any(|line| line.mentions(&[".detach()"]));
    let allocating =
        job.lines.iter().filter(|line| is_on_gpu && line.allocations >= MIN_ALLOCATIONS);
    let allocating = allocating.sorted_by(|a, b| b.allocations.total_cmp(&a.allocations)).take(2);
    let sources = keeping.into_iter().chain(allocating.map(|line| line.source.clone()));
    let sources = sources.unique_by(|source| (source.file.clone(), source.line));
    let locations = sources.map(|source| Location { source, ..Location::default() });
    let is_soon = left.is_some_and(|seconds| seconds < WARNING_SECONDS);
    let draft =
        Draft::new(if is_soon { Warning } else { Note }, Likely, summary).locations(locations);
    match job.uses("torch") && is_on_gpu && !is_detached {
        true => draft.fix(format!("{} A tensor that needs gradients also keeps its whole graph, so store loss.detach() or a running sum.", RULE.fix)),
        false => draft.cite_only(None),
    }
}

fn check(evidence: &Evidence) -> Vec<Draft> {
    let Some(job) = job::on_gpu(evidence) else { return Vec::new() };
    let both = [(job.memory.gpu_growth, true), (job.memory.host_growth, false)];
    both.into_iter()
        .filter_map(|(growth, is_on_gpu)| Some(draft(job, growth?, is_on_gpu)))
        .collect()
}
