//! Matches versions against the table of known bugs, for the driver and for libraries alike.

use gpuwhy_evidence::{Api, Evidence, Fact, Quote, ToolkitRole, Version};

use crate::analysis::environment;
use crate::finding::{Confidence, Draft, Finding, Reference, Severity};
use crate::knowledge::bugs::{self, Bug, Gpus, Harm, Symptom};
use crate::knowledge::gpus;
use crate::rules::{driver::driver_known_bug, libraries::library_known_bug};
use crate::{engine::ranking, words};

pub(crate) struct Exposure {
    bug: &'static Bug,
    version: Option<Fact<Version>>,
    /// Where the bug's own symptom shows. `Some(None)` for a bug that the version alone proves.
    symptom: Option<Option<Quote>>,
}

impl Exposure {
    /// `driver 331.89`.
    pub(crate) fn subject(&self) -> String {
        match &self.version {
            Some(version) => format!("{} {}", self.bug.component, version.value),
            None => format!("the {}", self.bug.component),
        }
    }

    pub(crate) fn effect(&self) -> &'static str {
        self.bug.effect
    }

    pub(crate) fn harm(&self) -> Option<Harm> {
        self.bug.harm
    }

    pub(crate) fn source(&self) -> Reference {
        self.bug.source.clone()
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
    // PyTorch 2.9's slow path is its detour around the older cuDNN.
    let torch = version("torch")
        .filter(|_| version("cudnn").is_some_and(|cudnn| cudnn.value < Version::new(&[9, 15])));
    let components = [
        ("NCCL", version("nccl")),
        ("cuDNN", version("cudnn")),
        ("PyTorch", torch),
        ("cuBLAS", version("cublas")),
        ("nvcc", compiler.as_ref()),
    ];
    let assemblers = evidence.bake.iter().flat_map(|bake| &bake.assemblers).map(|own| {
        let quote = Quote::new(&own.path, format!("ptxas {}", own.version));
        ("nvcc", Some(Fact::new(own.version.clone(), quote)))
    });
    components
        .into_iter()
        .map(|(name, version)| (name, version.cloned()))
        .chain(assemblers)
        .collect()
}

fn shows_version(evidence: &Evidence, component: &str) -> bool {
    match component {
        "driver" => environment::driver(evidence).is_some(),
        "PyTorch" => evidence.versions.contains_key("torch"),
        _ => libraries(evidence)
            .iter()
            .any(|(name, version)| *name == component && version.is_some()),
    }
}

/// The bugs that `after` is exposed to, or shows the symptom of, and `before` is or does not.
pub(crate) fn gained(before: &Evidence, after: &Evidence) -> Vec<Exposure> {
    let all = |evidence| of_driver(evidence).into_iter().chain(of_libraries(evidence));
    let old: Vec<Exposure> = all(before).collect();
    let is_old = |new: &Exposure| {
        old.iter().any(|own| {
            std::ptr::eq(own.bug, new.bug) && own.symptom.is_some() >= new.symptom.is_some()
        })
    };
    // A version that `before` does not show may be the same.
    let is_news =
        |own: &Exposure| own.symptom.is_some() || shows_version(before, own.bug.component);
    all(after).filter(|own| is_news(own) && !is_old(own)).collect()
}

/// One for the driver's bugs, and one for the libraries'.
pub(crate) fn findings(exposures: Vec<Exposure>) -> Vec<Finding> {
    let (driver, libraries): (Vec<_>, Vec<_>) =
        exposures.into_iter().partition(|own| own.bug.component == "driver");
    let both = [(&driver_known_bug::RULE, driver), (&library_known_bug::RULE, libraries)];
    both.iter()
        .filter_map(|(rule, own)| Some(ranking::complete(rule, draft(own)?.finding)))
        .collect()
}

fn exposures(
    evidence: &Evidence,
    component: &str,
    version: Option<&Fact<Version>>,
) -> Vec<Exposure> {
    let rows = bugs::all().iter().filter(|bug| bug.component == component);
    rows.filter_map(|bug| {
        let symptom = bug.symptoms.iter().find_map(|symptom| seen(evidence, symptom));
        let in_range = match version {
            Some(version) => bug.covers(&version.value),
            // An open-ended row is known by its symptom.
            None => bug.needs_symptom && matches!(bug.gpus, Gpus::Any),
        };
        let exposed = in_range
            && has_gpus(evidence, bug, symptom.is_some())
            && (symptom.is_some() || !bug.needs_symptom);
        exposed.then(|| Exposure { bug, version: version.cloned(), symptom })
    })
    .collect()
}

fn seen(evidence: &Evidence, symptom: &Symptom) -> Option<Option<Quote>> {
    let quote = match *symptom {
        Symptom::Always => return Some(None),
        Symptom::Hang => Quote::new(
            "gpuwhy",
            format!("{} did not return", evidence.host.as_ref()?.hung_call.as_ref()?),
        ),
        Symptom::Xid(code) => {
            evidence.xids.iter().find(|xid| xid.code == code && !xid.switch)?.quote.clone()
        }
        Symptom::Error { code, at_start } => evidence
            .error(Api::Cuda, &[code])
            .filter(|error| error.at_start || !at_start)?
            .quote
            .clone(),
        Symptom::Message(sign) => evidence.message(sign)?.quote.clone(),
    };
    Some(Some(quote))
}

fn has_gpus(evidence: &Evidence, bug: &Bug, has_symptom: bool) -> bool {
    let mut names =
        evidence.gpus.iter().filter_map(|gpu| environment::gpu_name(evidence, gpu)).peekable();
    match &bug.gpus {
        Gpus::Any => true,
        // The targets of a scan are alternatives, not one machine.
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

/// A version match shows exposure, not cause, so it is a note until the symptom is there too.
pub(crate) fn draft(exposures: &[Exposure]) -> Option<Draft> {
    if let Some(hit) = exposures.iter().find(|exposure| exposure.symptom.is_some()) {
        let confidence =
            if hit.version.is_some() { Confidence::Likely } else { Confidence::Possible };
        let fix = match hit.bug.fixed_in {
            Some(fixed) if fixed.parse::<Version>().is_ok() => format!(
                "Upgrade {} to {fixed} or later. Whoever administers the machine can check that against the source below.",
                hit.subject()
            ),
            Some(fixed) => format!(
                "The fix is {fixed}. Whoever administers the machine can check that against the source below."
            ),
            None => {
                "No fixed version is confirmed. Try the newest release, and see the source below."
                    .to_owned()
            }
        };
        let draft = Draft::new(
            Severity::Warning,
            confidence,
            format!("{} has a known bug: {}", hit.subject(), hit.bug.effect),
        );
        let quotes = hit
            .version
            .iter()
            .map(|version| version.quote.clone())
            .chain(hit.symptom.clone().flatten());
        return Some(
            draft.subjects([hit.subject()]).quotes(quotes).fix(fix).cite(hit.bug.source.clone()),
        );
    }
    let summary = match exposures {
        [] => return None,
        [only] => format!("{} has a known bug, of which there is no sign here", only.subject()),
        _ => format!(
            "{} known bugs apply to {}; there is no sign of them here",
            exposures.len(),
            words::list(exposures.iter().map(Exposure::subject))
        ),
    };
    let quote = |exposure: &Exposure| {
        let fixed =
            exposure.bug.fixed_in.map(|fixed| format!("; fixed in {fixed}")).unwrap_or_default();
        Some(exposure.version.as_ref()?.quote.saying(format!(
            "{}: {}{fixed}",
            exposure.subject(),
            exposure.bug.effect
        )))
    };
    let draft = Draft::new(Severity::Note, Confidence::Possible, summary)
        .subjects(exposures.iter().map(Exposure::subject))
        .quotes(exposures.iter().filter_map(quote))
        .fix("Nothing, unless you see one of these symptoms. Then upgrade to the version named.");
    Some(exposures.iter().fold(draft, |draft, exposure| draft.cite(exposure.bug.source.clone())))
}
