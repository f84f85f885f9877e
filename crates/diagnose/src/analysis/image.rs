//! Whether the NVIDIA Container Toolkit will accept an image on this driver.

use std::cmp::Ordering;

use gpuwhy_evidence::{Evidence, Image, Version};

use crate::analysis::environment;

/// The brands under which the toolkit knows consumer cards.
const CONSUMER_BRANDS: [&str; 4] = ["geforce", "geforcertx", "titan", "titanrtx"];

/// One condition, such as `driver>=535` or `brand=tesla`. What cannot be judged is taken to hold.
fn holds(evidence: &Evidence, condition: &str) -> bool {
    let (name, rest) = condition.split_at(condition.find(['<', '>', '=', '!']).unwrap_or(0));
    let value = rest.trim_start_matches(['<', '>', '=', '!']);
    let actual = match name {
        "cuda" => environment::driver_cuda(evidence).map(|limit| limit.value),
        "driver" => environment::driver(evidence).map(|driver| driver.value.clone()),
        "brand" => return !environment::has_geforce(evidence) || CONSUMER_BRANDS.contains(&value),
        _ => None,
    };
    let Some((actual, wanted)) = actual.zip(value.parse::<Version>().ok()) else { return true };
    let operator = &rest[..rest.len() - value.len()];
    match actual.cmp(&wanted) {
        Ordering::Less => operator.starts_with(['<', '!']),
        Ordering::Equal => operator.ends_with('=') && operator != "!=",
        Ordering::Greater => operator.starts_with(['>', '!']),
    }
}

/// The condition on CUDA or the driver for which the toolkit will refuse the image. Spaces separate
/// the alternatives of NVIDIA_REQUIRE_CUDA, and commas the conditions of one.
pub(crate) fn unmet_requirement<'a>(evidence: &Evidence, image: &'a Image) -> Option<&'a str> {
    let alternatives =
        || image.requirement.iter().flat_map(|requirement| requirement.split_whitespace());
    let is_met = alternatives()
        .any(|alternative| alternative.split(',').all(|condition| holds(evidence, condition)));
    let mut conditions = alternatives().flat_map(|alternative| alternative.split(','));
    conditions.find(|condition| !is_met && condition.contains('>') && !holds(evidence, condition))
}

/// Whether the image's newer libcuda (forward compatibility) will be used instead of the host's.
pub(crate) fn uses_compat(evidence: &Evidence, image: &Image) -> bool {
    image.has_compat_driver
        && image.requirement.is_some()
        && !environment::has_geforce(evidence)
        && unmet_requirement(evidence, image).is_none()
}
