//! What the driver compiled and what it found in its cache, by the size of each module's PTX.

use std::collections::BTreeMap;

use gpuwhy_evidence::Jit;
use gpuwhy_profile_protocol::{self as protocol, JitStep};

use super::timeline::{Span, length};

const MAX_MODULES: usize = 8192;

#[derive(Clone, Default)]
pub(super) struct JitModules {
    /// A module's size is read from its cache entry, and is unknown without one.
    pub by_ptx_bytes: BTreeMap<Option<u64>, Jit>,
    /// When the last traced step ended.
    pub last_end: f64,
    /// The seconds of each compilation that is not in the cache yet, by process and id.
    unsaved: BTreeMap<(u32, u64), f64>,
}

impl JitModules {
    pub(super) fn seconds(&self) -> f64 {
        let saved = self.by_ptx_bytes.values().map(|module| module.seconds);
        saved.chain(self.unsaved.values().copied()).sum()
    }

    /// `ptx_bytes` is from the cache entry that the step names, if there is such a file.
    pub(super) fn add(
        &mut self,
        pid: u32,
        jit: &protocol::Jit,
        span: &Span,
        ptx_bytes: Option<u64>,
    ) {
        let (module, seconds) = ((pid, jit.id), length(span));
        self.last_end = self.last_end.max(span.end);
        match jit.step {
            JitStep::Compile => *self.unsaved.entry(module).or_default() += seconds,
            JitStep::Store(_) if ptx_bytes.is_none() => {}
            JitStep::Store(_) => {
                let compiling = self.unsaved.remove(&module).unwrap_or(0.0);
                self.add_module(ptx_bytes, compiling + seconds).misses += 1;
            }
            JitStep::Load(_) => self.add_module(ptx_bytes, seconds).hits += 1,
        }
        if self.unsaved.len() > MAX_MODULES {
            self.give_up_on_unsaved();
        }
    }

    pub(super) fn add_module(&mut self, ptx_bytes: Option<u64>, seconds: f64) -> &mut Jit {
        let fits =
            self.by_ptx_bytes.len() < MAX_MODULES || self.by_ptx_bytes.contains_key(&ptx_bytes);
        let total = self.by_ptx_bytes.entry(ptx_bytes.filter(|_| fits)).or_default();
        total.seconds += seconds;
        total
    }

    /// Counts the compilations that have not reached the cache as ones that never will.
    pub(super) fn give_up_on_unsaved(&mut self) {
        for seconds in std::mem::take(&mut self.unsaved).into_values() {
            let total = self.add_module(None, seconds);
            (total.misses, total.unsaved) = (total.misses + 1, total.unsaved + 1);
        }
    }
}
