//! Which of NVML's processes are the job's.
//!
//! Inside a container NVML may give the host's ids, which mean nothing there. Then a process is
//! taken for the job's if it appears while the job has more processes with CUDA than were found.

use std::collections::{BTreeMap, BTreeSet};

use crate::system::Facts;
use gpuwhy_sys::procfs;

/// How long the samples of /proc may take to catch up with a new process.
const PATIENCE_SECONDS: f64 = 1.5;
/// The kernel gives the first namespace a fixed number.
const FIRST_NAMESPACE: &str = "pid:[4026531836]";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Owner {
    Job,
    Other,
    UndecidedSince(f64),
}

#[derive(Default)]
pub(crate) struct Owners {
    known: BTreeMap<u32, Owner>,
    /// NVML's ids are known to be those of our /proc.
    pub ids_match: bool,
    /// A running job's processes could not be told from others.
    pub is_ambiguous: bool,
}

impl Owners {
    pub(crate) fn new(may_be_on_host: bool) -> Self {
        let namespace = procfs::link("/proc/self/ns/pid").unwrap_or_default();
        Self {
            ids_match: may_be_on_host && namespace.as_os_str() == FIRST_NAMESPACE,
            ..Self::default()
        }
    }

    pub(crate) fn of(&self, pid: u32) -> Option<Owner> {
        self.known.get(&pid).copied()
    }

    /// Times before the job's start are negative.
    pub(crate) fn update(
        &mut self,
        present: &BTreeSet<u32>,
        now: f64,
        job: &Facts,
        is_attached: bool,
    ) {
        self.known.retain(|pid, _| present.contains(pid));
        // Of another user's process it cannot be seen whether it uses CUDA.
        self.ids_match |= !present.is_disjoint(&job.with_cuda)
            || is_attached && present.iter().any(|pid| job.members.contains_key(pid));
        let claimed = self.known.values().filter(|owner| **owner == Owner::Job).count();
        let mut unclaimed = job.with_cuda.len().saturating_sub(claimed);
        for pid in present {
            let owner = self.known.entry(*pid).or_insert(Owner::UndecidedSince(now.max(0.0)));
            if self.ids_match && job.members.contains_key(pid) {
                *owner = Owner::Job;
            } else if let Owner::UndecidedSince(since) = *owner {
                if now < 0.0 && !is_attached || now - since > PATIENCE_SECONDS {
                    *owner = Owner::Other;
                } else if !self.ids_match && is_attached && since < 1.0 && !job.with_cuda.is_empty()
                {
                    self.is_ambiguous |= present.len() > job.with_cuda.len();
                    *owner = Owner::Job;
                } else if !self.ids_match && unclaimed > 0 {
                    (*owner, unclaimed) = (Owner::Job, unclaimed - 1);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn job(with_cuda: &[u32]) -> Facts {
        let members = with_cuda.iter().map(|pid| (*pid, 0.0)).collect();
        Facts { members, with_cuda: with_cuda.iter().copied().collect(), ..Facts::default() }
    }

    #[test]
    fn in_a_container_the_newcomer_is_the_job() {
        let mut owners = Owners::new(false);
        owners.update(&[900].into(), -0.1, &job(&[]), false);
        owners.update(&[900, 950].into(), 1.0, &job(&[]), false);
        owners.update(&[900, 950].into(), 1.2, &job(&[7]), false);
        for now in [5.0, 7.0] {
            owners.update(&[900, 950, 960].into(), now, &job(&[7]), false);
        }
        let found = [900, 950, 960].map(|pid| owners.of(pid).unwrap());
        assert_eq!(found, [Owner::Other, Owner::Job, Owner::Other]);
    }

    #[test]
    fn where_ids_match_no_stranger_is_claimed() {
        let mut owners = Owners::new(false);
        for now in [1.0, 3.0] {
            owners.update(&[7, 950].into(), now, &job(&[7, 8]), false);
        }
        assert_eq!([7, 950].map(|pid| owners.of(pid).unwrap()), [Owner::Job, Owner::Other]);
    }

    #[test]
    fn a_running_job_among_others_cannot_be_told_apart() {
        let mut owners = Owners::new(false);
        owners.update(&[900, 950].into(), 0.2, &job(&[7]), true);
        assert!(owners.is_ambiguous);
    }
}
