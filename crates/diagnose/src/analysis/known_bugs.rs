//! Matches versions against the table of known bugs, for the driver and for libraries alike.

use gpuwhy_evidence::{Api, Evidence, Fact, FindingId, Quote, ToolkitRole, Version};

use crate::analysis::environment;
use crate::finding::Confidence::{Likely, Possible};
use crate::finding::Severity::{Note, Warning};
use crate::finding::{Draft, Finding};
use crate::knowledge::bugs::{self, Bug, Gpus, Symptom};
use crate::knowledge::gpus;
use crate::words;

/// A known bug that applies to the evidence.
pub(crate) struct Exposure {
    pub bug: &'static Bug,
    version: Option<Fact<Version>>,
    /// Present if the bug's symptom was seen. It is empty if the version alone proves the bug.
    symptom: Option<Quote>,
}

impl Exposure {
    /// `driver 331.89`.
    pub(crate) fn subject(&self) -> String {
        match &self.version {
            Some(version) => format!("{} {}", self.bug.component, version.value),
            None => format!("the {}", self.bug.component),
        }
    }
}

pub(crate) fn of_driver(evidence: &Evidence) -> Vec<Exposure> {
    exposures(evidence, "driver", environment::driver(evidence))
}

pub(crate) fn of_libraries(evidence: &Evidence) -> Vec<Exposure> {
    if environment::has_no_gpu(evidence) {
        return Vec::new();
    }
    let all = libraries(evidence);
    all.iter().flat_map(|(name, version)| exposures(evidence, name, version.as_ref())).collect()
}

/// Each component of the table, with its version where that is known.
fn libraries(evidence: &Evidence) -> Vec<(&'static str, Option<Fact<Version>>)> {
    let compiler = evidence.toolkits.iter().find(|toolkit| toolkit.role == ToolkitRole::Compiler);
    let compiler =
        compiler.map(|toolkit| Fact::new(toolkit.version.clone(), toolkit.quote.clone()));
    let version = |name: &str| evidence.versions.get(name);
    // PyTorch 2.9's slow path is a workaround that it only uses with cuDNN before 9.15.
    let torch = version("torch")
        .filter(|_| version("cudnn").is_some_and(|cudnn| cudnn.value < Version::new(&[9, 15])));
    let components = [
        ("NCCL", version("nccl")),
        ("cuDNN", version("cudnn")),
        ("PyTorch", torch),
        ("cuBLAS", version("cublas")),
        ("nvcc", compiler.as_ref()),
    ];
    let assemblers = evidence.bake.iter().flat_map(|bake| &bake.assemblers).map(|ptxas| {
        let quote = Quote::new(&ptxas.path, format!("ptxas {}", ptxas.version));
        ("nvcc", Some(Fact::new(ptxas.version.clone(), quote)))
    });
    let components = components.map(|(name, version)| (name, version.cloned()));
    components.into_iter().chain(assemblers).collect()
}

fn shows_version(evidence: &Evidence, component: &str) -> bool {
    match component {
        "driver" => environment::driver(evidence).is_some(),
        "PyTorch" => evidence.versions.contains_key("torch"),
        _ => libraries(evidence).iter().any(|(name, found)| *name == component && found.is_some()),
    }
}

/// The bugs that are new in `after`, or whose symptom is.
pub(crate) fn gained(before: &Evidence, after: &Evidence) -> Vec<Exposure> {
    let all = |evidence| of_driver(evidence).into_iter().chain(of_libraries(evidence));
    let old: Vec<Exposure> = all(before).collect();
    let is_old = |new: &Exposure| {
        let mut same = old.iter().filter(|old| std::ptr::eq(old.bug, new.bug));
        same.any(|old| old.symptom.is_some() || new.symptom.is_none())
    };
    // If `before` does not show the component's version, it may have had the bug too.
    let is_comparable =
        |new: &Exposure| new.symptom.is_some() || shows_version(before, new.bug.component);
    all(after).filter(|new| is_comparable(new) && !is_old(new)).collect()
}

/// One finding for the driver's bugs, and one for the libraries'.
pub(crate) fn findings(exposures: Vec<Exposure>) -> Vec<Finding> {
    let (driver, libraries): (Vec<_>, Vec<_>) =
        exposures.into_iter().partition(|exposure| exposure.bug.component == "driver");
    let finding = |id: FindingId, exposures: &[Exposure]| {
        Some(Finding { id: id.into(), ..draft(exposures)?.finding })
    };
    let of_driver = finding(FindingId::DriverKnownBug, &driver);
    of_driver.into_iter().chain(finding(FindingId::LibraryKnownBug, &libraries)).collect()
}

fn exposures(
    evidence: &Evidence,
    component: &str,
    version: Option<&Fact<Version>>,
) -> Vec<Exposure> {
    let exposure = |bug: &'static Bug| {
        let symptom = bug.symptoms.iter().find_map(|symptom| seen(evidence, symptom));
        let in_range = match version {
            Some(version) => bug.covers(&version.value),
            // Without a version, only a bug that is recognised by its symptom can match.
            None => bug.needs_symptom && matches!(bug.gpus, Gpus::Any),
        };
        let is_seen = symptom.is_some();
        let exposed =
            in_range && has_gpus(evidence, bug, is_seen) && (is_seen || !bug.needs_symptom);
        exposed.then(|| Exposure { bug, version: version.cloned(), symptom })
    };
    bugs::ALL.iter().filter(|bug| bug.component == component).filter_map(exposure).collect()
}

fn seen(evidence: &Evidence, symptom: &Symptom) -> Option<Quote> {
    Some(match *symptom {
        Symptom::Always => Quote::default(),
        Symptom::Hang => {
            let call = evidence.host.as_ref()?.hung_call.as_ref()?;
            Quote::new("gpuwhy", format!("{call} did not return"))
        }
        Symptom::Xid(code) => {
            evidence.xids.iter().find(|xid| xid.code == code && !xid.switch)?.quote.clone()
        }
        Symptom::Error { code, at_start } => {
            let mut errors = evidence.current_errors().filter(|error| error.api == Api::Cuda);
            errors.find(|error| error.code == code && (error.at_start || !at_start))?.quote.clone()
        }
        Symptom::Message(kind) => evidence.message(kind)?.quote.clone(),
    })
}

fn has_gpus(evidence: &Evidence, bug: &Bug, has_symptom: bool) -> bool {
    let mut names =
        evidence.gpus.iter().filter_map(|gpu| environment::gpu_name(evidence, gpu)).peekable();
    match &bug.gpus {
        Gpus::Any => true,
        // Only real GPUs count: those named with `--gpu` are alternatives, not one machine.
        Gpus::Several => {
            evidence.gpus.iter().filter(|gpu| gpu.is_located()).count() > 1
                || evidence.formats.contains("NCCL")
        }
        Gpus::Only(_) if has_symptom && names.peek().is_none() => true,
        Gpus::Only(wanted) => {
            names.any(|name| wanted.iter().any(|words| gpus::has_words(name, words)))
                || environment::archs(evidence)
                    .any(|(_, arch)| wanted.contains(&arch.to_string().as_str()))
        }
    }
}

fn with_symptom(exposure: &Exposure) -> Draft {
    const VERIFY: &str = "Whoever administers the machine can check that against the source below.";
    let (bug, subject) = (exposure.bug, exposure.subject());
    let fix = match bug.fixed_in {
        Some(fixed) if fixed.parse::<Version>().is_ok() => {
            format!("Upgrade {subject} to {fixed} or later. {VERIFY}")
        }
        Some(fixed) => format!("The fix is {fixed}. {VERIFY}"),
        None => "No fixed version is confirmed. Try the newest release, and see the source below."
            .into(),
    };
    let confidence = if exposure.version.is_some() { Likely } else { Possible };
    let summary = format!("{subject} has a known bug: {}", bug.effect);
    let draft = Draft::new(Warning, confidence, summary).subjects([subject]).fix(fix);
    let draft = draft.quotes(&exposure.version).quotes(&exposure.symptom);
    draft.cite(bug.source.clone())
}

/// A matching version does not show that the bug struck, so without its symptom it is a note.
pub(crate) fn draft(exposures: &[Exposure]) -> Option<Draft> {
    if let Some(exposure) = exposures.iter().find(|exposure| exposure.symptom.is_some()) {
        return Some(with_symptom(exposure));
    }
    let subjects = words::list(exposures.iter().map(Exposure::subject));
    let summary = match exposures.len() {
        0 => return None,
        1 => format!("{subjects} has a known bug, of which there is no sign here"),
        count => format!("{count} known bugs apply to {subjects}; there is no sign of them here"),
    };
    let fix = "Nothing, unless you see one of these symptoms. Then upgrade to the version named.";
    let mut draft = Draft::new(Note, Possible, summary).fix(fix);
    for exposure @ Exposure { bug, version, .. } in exposures {
        let fixed = words::optional("; fixed in ", bug.fixed_in, "");
        let text = format!("{}: {}{fixed}", exposure.subject(), bug.effect);
        let quote = version.as_ref().map(|version| version.quote.with_text(text));
        draft = draft.quotes(quote).cite(bug.source.clone());
    }
    Some(draft.subjects(exposures.iter().map(Exposure::subject)))
}
