//! Turns the rows of `data/messages.tsv` into evidence.

use std::sync::LazyLock;

use gpuwhy_evidence::{
    Api, Evidence, Fact, Gpu, Library, MAX_PER_KIND, Message, MessageKind, Quote, Toolkit,
    ToolkitRole, Version, redact, table,
};

use super::errors;
use super::pattern::{Found, Pattern};
use super::sink::Sink;
use super::source_code::is_source_code;

/// How the names of the libraries worth recording start, after any `lib`.
const LIBRARY_STEMS: [&str; 21] = [
    "cuda",
    "cublas",
    "cudnn",
    "cufft",
    "curand",
    "cusolver",
    "cusparse",
    "cupti",
    "cutensor",
    "cufile",
    "nccl",
    "npp",
    "nv",
    "blas",
    "rblas",
    "openblas",
    "c10_cuda",
    "torch_cuda",
    "zlibwapi",
    "cuvid",
    "onnxruntime_providers_cuda",
];

const MAX_MATCHES: u64 = 1000;

pub(crate) struct Row {
    pub position: usize,
    sign: Option<MessageKind>,
    format: Option<&'static str>,
    text: &'static str,
    pub pattern: Pattern,
}

pub(crate) fn rows() -> &'static [Row] {
    static ROWS: LazyLock<Vec<Row>> = LazyLock::new(|| {
        table::rows(include_str!("../data/messages.tsv"))
            .enumerate()
            .map(|(position, [sign, format, text])| Row {
                position,
                sign: table::optional(sign),
                format: (format != "-").then_some(format),
                text,
                pattern: Pattern::new(text),
            })
            .collect()
    });
    &ROWS
}

fn is_gpu_library(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let stem = name.strip_prefix("lib").unwrap_or(&name);
    LIBRARY_STEMS.iter().any(|known| stem.starts_with(known)) && !stem.starts_with("nvme")
}

impl Row {
    /// Whether the row has matched so often that a further match would add nothing.
    pub(crate) fn is_exhausted(&self, sink: &mut Sink) -> bool {
        let is_start =
            matches!(self.sign, Some(MessageKind::ModuleLoaded | MessageKind::CudaStarted));
        self.sign.is_some() && !is_start && *sink.matches(self) >= MAX_MATCHES
    }

    pub(crate) fn record(&self, found: &Found, sink: &mut Sink) {
        let library = found.field("library").or(found.field("missing"));
        if library.is_some_and(|name| !is_gpu_library(name)) {
            return;
        }
        let mut fields = found.fields.iter();
        match fields.find_map(|(field, value)| api_of(field).zip(value.parse().ok())) {
            // What a number means depends on the words around it, so each copy of it is looked at.
            Some((api, number)) => errors::record_number(api, number, found.spot, sink),
            None if is_source_code(found.spot) => return,
            None => {}
        }
        *sink.matches(self) += 1;
        if let Some(version) = found.field("driver").and_then(|text| text.parse().ok()) {
            sink.banner(Fact::new(version, found.spot.quote()));
        }
        self.sign.inspect(|sign| sink.started(*sign));
        if !sink.is_new((self.text, &found.fields))
            || self.sign.is_some_and(|sign| sink.evidence.messages_of(sign).count() >= MAX_PER_KIND)
        {
            return;
        }
        if let Some(format) =
            self.format.or((!found.fields.is_empty()).then_some(Evidence::ANY_PROGRAM))
        {
            sink.recognised(format);
        }
        let quote = found.spot.quote();
        for (field, value) in &found.fields {
            record_version(field, value, &quote, &mut sink.evidence);
        }
        record_gpu(found, &quote, &mut sink.evidence);
        if let Some(name) = library {
            let path = found.field("path").map(|path| redact::secrets(path).into_owned());
            let stub = path.as_deref().is_some_and(|path| path.contains("/stubs/"));
            let library = Library {
                name: name.to_owned(),
                path,
                stub,
                quote: quote.clone(),
                ..Library::default()
            };
            sink.evidence.add_library(library);
        }
        if let Some(kind) = self.sign {
            let owned = |(field, value): &(&str, &str)| {
                (field.to_string(), redact::secrets(&value.replace('\n', " ")).into_owned())
            };
            sink.evidence.add_message(Message {
                kind,
                fields: found.fields.iter().map(owned).collect(),
                outdated: false,
                quote,
            });
        }
    }
}

fn api_of(field: &str) -> Option<Api> {
    Some(match field {
        "cuda_code" => Api::Cuda,
        "cublas_code" => Api::Cublas,
        "curand_code" => Api::Curand,
        "cudnn_code" => Api::Cudnn,
        "nvml_code" => Api::Nvml,
        _ => return None,
    })
}

/// Some fields are facts about the machine, whichever message carries them.
fn record_version(field: &str, value: &str, quote: &Quote, evidence: &mut Evidence) -> Option<()> {
    let version: Version = match field {
        "driver_integer" | "runtime_integer" | "built_integer" => {
            Version::from_cuda_integer(value.parse().ok()?)
        }
        "built_tag" | "soname_tag" => {
            value.parse().ok().map(|tag: u32| Version::new(&[tag / 10, tag % 10]))?
        }
        _ => value.parse().ok()?,
    };
    // Every 11.x runtime is called libcudart.so.11.0, and later ones have no minor version at all.
    let is_series = field.starts_with("soname") && version.major() >= 11;
    let version = if is_series { Version::new(&[version.major()]) } else { version };
    let fact = Fact::new(version, quote.clone());
    let role = match field {
        "nvcc" => ToolkitRole::Compiler,
        "built_cuda" | "built_integer" | "built_tag" => ToolkitRole::Built,
        "runtime_cuda" | "runtime_integer" | "soname_cuda" | "soname_tag" => ToolkitRole::Runtime,
        "torch" | "cudnn" | "nccl" | "cublas" => {
            return (fact.value.precision() > 1)
                .then(|| drop(evidence.versions.insert(field.to_owned(), fact)));
        }
        _ => {
            let slot = match field {
                "logged_driver" => &mut evidence.driver.logged_version,
                "driver_cuda" | "driver_integer" => &mut evidence.driver.cuda_version,
                "libcuda" => &mut evidence.driver.libcuda_version,
                "nvml" => &mut evidence.driver.nvml_version,
                _ => return None,
            };
            *slot = Some(fact);
            return Some(());
        }
    };
    let plausible = (3..100).contains(&fact.value.major());
    plausible
        .then(|| evidence.add_toolkit(Toolkit { version: fact.value, role, quote: fact.quote }))
}

fn record_gpu(found: &Found, quote: &Quote, evidence: &mut Evidence) {
    let name = found.field("gpu").map(|name| name.replace('\n', " "));
    let compute_capability = found.field("capability").and_then(|text| text.parse().ok());
    if name.is_some() || compute_capability.is_some() {
        evidence.add_gpu(Gpu {
            name,
            compute_capability,
            index: found.field("index").and_then(|text| text.parse().ok()),
            address: found.field("address").and_then(|text| text.parse().ok()),
            uuid: found.field("uuid").map(str::to_owned),
            quote: quote.clone(),
            ..Gpu::default()
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_compiles_and_has_a_telling_anchor() {
        for row in rows() {
            row.pattern.halves();
            assert!(row.pattern.anchor().len() >= 2, "{}", row.text);
        }
    }
}
