use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::BlasNotIntercepted,
    title: "The job's linear algebra never reached the GPU BLAS",
    detects: "A job under `gpuwhy blas run` that called no level-3 BLAS routine, and none of the solvers and decompositions that gpuwhy offloads, by a name that can be preloaded.",
    matters: "Nothing can be offloaded, however large the matrices. The program has a BLAS built in, opens one by itself, or does its work without one.",
    example: Live(
        "R multiplies matrices that hold an NA, which it does in a slow loop of its own.",
    ),
    fix: "Only calls into a shared BLAS or LAPACK can be offloaded. A program that has one built in must be linked to a shared one, or use its own GPU support. A job that changes its user, as with gosu, cannot reach the library: use the launchers of `gpuwhy blas install`.",
    sources: &[sources::NVBLAS, sources::NVBLAS_UNUSED_CASE],
    check: Check::Single(check),
};

/// A job that computed less than this had nothing to gain.
const BUSY_CPU_SECONDS: f64 = 5.0;
const R_FIX: &str = "R multiplies in a slow loop of its own if a matrix has an NA, NaN or Inf; options(matprod = \"blas\") turns that check off. cor makes no call that can be offloaded, but crossprod(scale(x)) does. lm and qr cannot be reached in an R without a shared libR.so; solve(crossprod(x), crossprod(x, y)) and svd can.";
const PYTHON_FIX: &str = "NumPy calls the BLAS only for float and complex arrays, and einsum only with optimize=True. NumPy 1 also skips it for strided views.";

fn check(evidence: &Evidence) -> Option<Draft> {
    let blas = evidence.blas.as_ref().filter(|blas| blas.calls() == 0)?;
    // A job that failed may never have come to its linear algebra.
    let job = blas.job.as_ref().filter(|job| job.exit_status == Some(ExitStatus::Code(0)))?;
    let program = Binary::file_name_of(job.command.first()?);
    if let Some(launcher) = &job.launcher {
        let summary =
            format!("no BLAS call was seen, since {launcher} starts the real job elsewhere");
        let fix = "Run `gpuwhy blas run` there, or install its launchers there with `gpuwhy blas install`.";
        return Some(Draft::new(Warning, Likely, summary).subjects([launcher]).fix(fix));
    }
    if job.processes == 0 {
        let summary = format!(
            "{program} did not load gpuwhy's BLAS, so nothing could go to the GPU: it is static, set-user-id, or not built for this system's C library"
        );
        return Some(Draft::new(Warning, Certain, summary).subjects([program]));
    }
    let severity = if job.cpu_seconds >= BUSY_CPU_SECONDS { Warning } else { Note };
    let used = words::seconds(job.cpu_seconds);
    let summary = format!(
        "{program} used {used} of CPU time and made no call that can be offloaded to the GPU"
    );
    if !job.bypassing.is_empty() {
        let names = || job.bypassing.iter().map(|path| Binary::file_name_of(path));
        let bypass =
            format!("; linear algebra in {} bypasses the shared BLAS", words::list(names()));
        let fix = "Use that framework's own GPU support, such as .to(\"cuda\") in PyTorch or CUDA.jl in Julia.";
        let draft = Draft::new(severity, Certain, summary + &bypass).subjects(names()).fix(fix);
        return Some(draft.quotes(job.bypassing.iter().map(|path| Quote::new("loaded", path))));
    }
    let draft = Draft::new(severity, Certain, summary).subjects([program]);
    Some(match program {
        "R" | "Rscript" => draft.fix(R_FIX),
        _ if program.starts_with("python") => draft.fix(PYTHON_FIX),
        _ => draft,
    })
}
