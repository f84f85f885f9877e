//! The documents that say which layers make an image, in Docker's form and in OCI's.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::Members;

const MAX_IMAGES: usize = 256;
/// An index may point at another index, but not without end.
const MAX_DOCUMENTS: usize = 4 * MAX_IMAGES;
const MAX_LABEL_CHARS: usize = 256;
const TOO_MANY: &str = "it lists more than the limit of 256 images";

/// One image: the names of its members in the archive.
pub(crate) struct Recipe {
    pub label: Option<String>,
    pub configuration: String,
    pub layers: Vec<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DockerImage {
    config: String,
    layers: Option<Vec<String>>,
    repo_tags: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Descriptor {
    digest: String,
    platform: Option<Platform>,
    annotations: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
struct Platform {
    architecture: String,
}

/// An index has the first field, and a manifest the others.
#[derive(Deserialize)]
struct OciDocument {
    manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Settings {
    pub env: Option<Vec<String>>,
    pub volumes: Option<BTreeMap<String, serde::de::IgnoredAny>>,
    pub user: Option<String>,
}

#[derive(Deserialize)]
pub(crate) struct Configuration {
    pub config: Option<Settings>,
}

pub(crate) fn document<T: DeserializeOwned>(members: &Members, name: &str) -> Result<T, String> {
    let member = members.get(name);
    if let Some(problem) = member.and_then(|member| member.problems.first()) {
        return Err(format!("its {name} cannot be read: {}", problem.reason));
    }
    let text = member
        .and_then(|member| member.document.as_ref())
        .ok_or_else(|| format!("its {name} is missing"))?;
    serde_json::from_slice(text).map_err(|error| format!("its {name} is damaged: {error}"))
}

fn blob(descriptor: &Descriptor) -> String {
    format!("blobs/{}", descriptor.digest.replace(':', "/"))
}

pub(crate) fn recipes(members: &Members) -> Result<Vec<Recipe>, String> {
    let is_dockers = members.contains_key("manifest.json");
    let recipes = if is_dockers { of_docker(members) } else { of_oci(members) }?;
    if recipes.len() > MAX_IMAGES { Err(TOO_MANY.to_owned()) } else { Ok(recipes) }
}

fn of_docker(members: &Members) -> Result<Vec<Recipe>, String> {
    let recipe = |image: DockerImage| Recipe {
        label: image.repo_tags.and_then(|tags| tags.into_iter().next()),
        configuration: super::normalise(&image.config),
        layers: image.layers.iter().flatten().map(|layer| super::normalise(layer)).collect(),
    };
    Ok(document::<Vec<DockerImage>>(members, "manifest.json")?.into_iter().map(recipe).collect())
}

impl Descriptor {
    fn architecture(&self) -> Option<&str> {
        self.platform.as_ref().map(|platform| platform.architecture.as_str())
    }

    /// The tag, which an index above may have given already, and the platform.
    fn label(&self, above: Option<&str>) -> Option<String> {
        let tag = || self.annotations.as_ref()?.get("org.opencontainers.image.ref.name");
        let tag = above.or_else(|| tag().map(String::as_str));
        let label = tag.into_iter().chain(self.architecture()).collect::<Vec<_>>().join(" ");
        (!label.is_empty()).then(|| label.chars().take(MAX_LABEL_CHARS).collect())
    }
}

fn of_oci(members: &Members) -> Result<Vec<Recipe>, String> {
    let (mut recipes, mut pending) = (Vec::new(), vec![("index.json".to_owned(), None)]);
    let mut opened = 0;
    while let Some((name, label)) = pending.pop() {
        opened += 1;
        if opened + pending.len() > MAX_DOCUMENTS {
            return Err(TOO_MANY.to_owned());
        }
        let found: OciDocument = document(members, &name)?;
        // An export of one platform lists the others too. Attestations are for no platform.
        let is_wanted = |child: &&Descriptor| {
            child.architecture() != Some("unknown") && members.contains_key(&blob(child))
        };
        let children = found.manifests.iter().flatten().rev().filter(is_wanted);
        pending.extend(children.map(|child| (blob(child), child.label(label.as_deref()))));
        if let Some(configuration) = &found.config {
            recipes.push(Recipe {
                label,
                configuration: blob(configuration),
                layers: found.layers.iter().flatten().map(blob).collect(),
            });
        }
    }
    if recipes.is_empty() {
        Err("its index.json leads to no image that is in it".to_owned())
    } else {
        Ok(recipes)
    }
}
