//! CUDA releases, and the drivers that they need.

use std::sync::LazyLock;

use gpuwhy_evidence::{Version, table};

pub(crate) struct Release {
    pub version: Version,
    pub branch: u32,
    pub paired_driver: Version,
    pub ptx: Version,
}

/// From 11.0, a program runs on the first driver of its major release.
const FIRST_DRIVERS: [(u32, &str); 3] = [(11, "450.80.02"), (12, "525.60.13"), (13, "580")];
/// Driver branches are at least this far apart. One that is so far beyond the table's last supports
/// a release that the table does not know.
const BRANCH_STEP: u32 = 5;

static RELEASES: LazyLock<Vec<Release>> = LazyLock::new(|| {
    table::rows(include_str!("../../data/toolkits.tsv"))
        .map(|[version, branch, paired_driver, ptx]| Release {
            version: table::required(version),
            branch: table::required(branch),
            paired_driver: table::required(paired_driver),
            ptx: table::required(ptx),
        })
        .collect()
});

pub(crate) fn release(toolkit: &Version) -> Option<&'static Release> {
    RELEASES.iter().find(|release| release.version == toolkit.release())
}

/// The driver that shipped with a toolkit.
pub(crate) fn paired_driver(toolkit: &Version) -> Option<Version> {
    Some(release(toolkit)?.paired_driver.clone())
}

/// The first release that writes a PTX version.
pub(crate) fn release_of_ptx(ptx: &Version) -> Option<&'static Release> {
    RELEASES.iter().find(|release| release.ptx == *ptx)
}

/// The newest release that a driver supports; unknown for a driver newer than the table.
pub(crate) fn newest_for(driver: &Version) -> Option<&'static Version> {
    let known = RELEASES.last().is_some_and(|last| driver.major() < last.branch + BRANCH_STEP);
    let newest = RELEASES.iter().rfind(|release| known && release.branch <= driver.major())?;
    Some(&newest.version)
}

/// Whether a program built with `toolkit` starts on a driver that supports up to `limit`.
pub(crate) fn starts_on(toolkit: &Version, limit: &Version) -> bool {
    if toolkit.major() >= 11 {
        limit.major() >= toolkit.major()
    } else {
        limit.release() >= toolkit.release()
    }
}

/// The oldest Linux driver on which a program built with `toolkit` starts.
pub(crate) fn minimum_driver(toolkit: &Version) -> Option<Version> {
    match FIRST_DRIVERS.iter().find(|(major, _)| *major == toolkit.major()) {
        Some((_, floor)) => Some(table::required(floor)),
        None => paired_driver(toolkit),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn v(text: &str) -> Version {
        text.parse().unwrap()
    }

    #[test]
    fn an_unlisted_branch_takes_the_row_below_and_a_future_one_is_unknown() {
        assert_eq!(newest_for(&v("435.21")), Some(&v("10.1")));
        assert_eq!(newest_for(&v("536.40")), Some(&v("12.2")));
        assert_eq!(newest_for(&v("700.1")), None);
    }

    #[test]
    fn minor_version_compatibility_begins_with_11() {
        assert!(starts_on(&v("12.8"), &v("12.0")) && starts_on(&v("9.0"), &v("12.0")));
        assert!(!starts_on(&v("10.2"), &v("10.1")) && !starts_on(&v("13.0"), &v("12.9")));
    }
}
