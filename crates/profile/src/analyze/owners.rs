//! Which of NVML's processes are the job's.
//!
//! Inside a container NVML may give the host's ids, which mean nothing there. Then a new
//! process is taken for the job's if the job has more CUDA processes than have been matched so far.

use std::collections::{BTreeMap, BTreeSet};

use super::processes::Processes;

/// How long the samples of /proc may take to catch up with a new process.
const UNDECIDED_SECONDS: f64 = 1.5;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Owner {
    Job,
    Other,
    UndecidedSince(f64),
}

#[derive(Clone, Default)]
pub(super) struct Owners {
    known: BTreeMap<u32, Owner>,
    /// NVML's ids are known to be those of our /proc.
    pub ids_match: bool,
    /// A running job's processes could not be told from others.
    pub is_ambiguous: bool,
}

impl Owners {
    pub(super) fn of(&self, pid: u32) -> Option<Owner> {
        self.known.get(&pid).copied()
    }

    /// `present` are the processes on all GPUs. Times before the job's start are negative.
    pub(super) fn update(
        &mut self,
        present: &BTreeSet<u32>,
        now: f64,
        job: &Processes,
        is_attached: bool,
    ) {
        self.known.retain(|pid, _| present.contains(pid));
        let with_cuda: BTreeSet<u32> = job.using_cuda().map(|(pid, _)| *pid).collect();
        // An attached job may be another user's, and then /proc does not show that it uses CUDA.
        self.ids_match |= !present.is_disjoint(&with_cuda)
            || is_attached && present.iter().any(|pid| job.live.contains_key(pid));
        let claimed = self.known.values().filter(|owner| **owner == Owner::Job).count();
        let mut unclaimed = with_cuda.len().saturating_sub(claimed);
        for pid in present {
            let owner = self.known.entry(*pid).or_insert(Owner::UndecidedSince(now.max(0.0)));
            if self.ids_match && job.live.contains_key(pid) {
                *owner = Owner::Job;
            } else if let Owner::UndecidedSince(since) = *owner {
                if now < 0.0 && !is_attached || now - since > UNDECIDED_SECONDS {
                    *owner = Owner::Other;
                } else if !self.ids_match && is_attached && since < 1.0 && !with_cuda.is_empty() {
                    self.is_ambiguous |= present.len() > with_cuda.len();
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

    fn job(with_cuda: &[u32]) -> Processes {
        let mut job = Processes::default();
        with_cuda.iter().for_each(|pid| job.entry(*pid).uses_cuda_now = true);
        job
    }

    #[test]
    fn in_a_container_the_newcomer_is_the_job() {
        let mut owners = Owners::default();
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
    fn where_ids_match_no_other_process_is_claimed() {
        let mut owners = Owners::default();
        for now in [1.0, 3.0] {
            owners.update(&[7, 950].into(), now, &job(&[7, 8]), false);
        }
        assert_eq!([7, 950].map(|pid| owners.of(pid).unwrap()), [Owner::Job, Owner::Other]);
    }

    #[test]
    fn a_running_job_among_others_cannot_be_told_apart() {
        let mut owners = Owners::default();
        owners.update(&[900, 950].into(), 0.2, &job(&[7]), true);
        assert!(owners.is_ambiguous);
    }
}
