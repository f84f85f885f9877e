//! Reads from an image's configuration which driver it requires, and where its JIT cache is.

use std::collections::BTreeMap;

use gpuwhy_evidence::{Evidence, Fact, FindingId, Image, Quote, Skipped, redact};
use itertools::Itertools;
use serde::Deserialize;

use crate::layer::{cache_folder_of, is_compat_driver, normalise};

const JIT_VARIABLES: [&str; 7] = [
    "CUDA_CACHE_DISABLE",
    "CUDA_CACHE_MAXSIZE",
    "CUDA_CACHE_MAX_SIZE",
    "CUDA_CACHE_PATH",
    "CUDA_FORCE_JIT",
    "CUDA_FORCE_PTX_JIT",
    "CUDA_DISABLE_PTX_JIT",
];

#[derive(Deserialize)]
pub(crate) struct ConfigFile {
    config: Option<Config>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Config {
    env: Option<Vec<String>>,
    volumes: Option<BTreeMap<String, serde::de::IgnoredAny>>,
    user: Option<String>,
}

/// Looks a user up by name or number, as the container runtime does.
fn home_of(user: &str, passwd: &[u8]) -> String {
    let listed = String::from_utf8_lossy(passwd).lines().find_map(|line| {
        let [name, _, uid, _, _, home] = line.split(':').next_array()?;
        ([name, uid].contains(&user) && !home.is_empty()).then(|| home.to_owned())
    });
    listed.unwrap_or_else(|| match user {
        "root" | "0" => "/root".to_owned(),
        _ if user.parse::<u32>().is_ok() => "/".to_owned(),
        _ => format!("/home/{user}"),
    })
}

impl ConfigFile {
    /// `files` are the image's JIT cache entries and forward-compatibility drivers.
    pub(crate) fn into_image(self, path: &str, passwd: Option<&[u8]>, files: &[&String]) -> Image {
        let Config { env, volumes, user } = self.config.unwrap_or_default();
        let env: BTreeMap<_, _> =
            env.iter().flatten().filter_map(|pair| pair.split_once('=')).collect();
        let get = |name: &str| {
            let value = env.get(name).filter(|value| !value.is_empty())?;
            Some(redact::secrets(value).into_owned())
        };
        let user = user.as_deref().and_then(|user_and_group| user_and_group.split(':').next());
        let user = user.filter(|user| !user.is_empty()).unwrap_or("0");
        let home = get("HOME").unwrap_or_else(|| home_of(user, passwd.unwrap_or_default()));
        let default_cache = format!("{}/.nv/ComputeCache", home.trim_end_matches('/'));
        let cache_path = get("CUDA_CACHE_PATH").unwrap_or(default_cache);
        let cache_folder = normalise(&cache_path);
        // NVIDIA's container toolkit parses this variable with Go's ParseBool.
        let is_true = |value: String| ["1", "t", "T", "true", "True", "TRUE"].contains(&&*value);
        let is_enforced = !get("NVIDIA_DISABLE_REQUIRE").is_some_and(is_true);
        let variables =
            JIT_VARIABLES.iter().filter_map(|name| Some((name.to_string(), get(name)?)));
        Image {
            path: path.to_owned(),
            cuda_version: get("CUDA_VERSION").and_then(|version| version.parse().ok()),
            requirement: get("NVIDIA_REQUIRE_CUDA").filter(|_| is_enforced),
            has_compat_driver: files.iter().any(|file| is_compat_driver(file)),
            cache_is_filled: files.iter().any(|file| cache_folder_of(file) == Some(&cache_folder)),
            cache_path,
            variables: variables.collect(),
            volumes: volumes.unwrap_or_default().into_keys().collect(),
        }
    }
}

/// The rules read one environment. The images' JIT variables become that environment only if they
/// apply to every binary that was found.
pub(crate) fn copy_variables_to_environment(evidence: &mut Evidence) {
    let Evidence { images, binaries, .. } = &*evidence;
    let first = images.iter().find(|image| !image.variables.is_empty());
    let Some(Image { path, variables, .. }) = first else { return };
    let matching = images.iter().filter(|image| image.variables == *variables);
    if binaries.iter().all(|binary| matching.clone().any(|image| image.holds(binary))) {
        let fact = |(name, value): (&String, &String)| {
            (name.clone(), Fact::new(value.clone(), Quote::new(path, format!("{name}={value}"))))
        };
        evidence.environment = variables.iter().map(fact).collect();
    } else {
        let reason = format!("{path} sets cache variables that other inputs do not; scan it alone");
        evidence.skipped.push(Skipped::new(FindingId::JitCacheDisabled, reason));
    }
}
