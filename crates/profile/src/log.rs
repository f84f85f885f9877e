//! All that has been learnt of a job so far. It is shared by the threads that watch, and bounded.

use std::sync::{Arc, Mutex, PoisonError};

use gpuwhy_profile_protocol::{self as wire, Time};

use super::gpu::{Devices, JitLog, MemoryLog, Traces};
use super::system::Facts;
use super::timeline::Timeline;

#[derive(Default)]
pub(crate) struct Log {
    /// When the job started, once it has.
    pub origin: Option<Time>,
    pub is_attached: bool,
    pub timeline: Timeline,
    pub facts: Facts,
    pub devices: Devices,
    pub traces: Traces,
    pub memory: MemoryLog,
    pub jit: JitLog,
}

impl Log {
    /// Seconds since the job started; negative before.
    pub(crate) fn seconds(&self, time: Time) -> f64 {
        time.wrapping_sub(self.origin.unwrap_or(time + 1)) as i64 as f64 / 1e9
    }

    pub(crate) fn now(&self) -> f64 {
        self.seconds(wire::now())
    }
}

#[derive(Clone)]
pub(crate) struct SharedLog(Arc<Mutex<Option<Log>>>);

impl SharedLog {
    pub(crate) fn new(log: Log) -> Self {
        Self(Arc::new(Mutex::new(Some(log))))
    }

    /// `None` once the log has been taken, which tells a thread to end.
    pub(crate) fn with<T>(&self, work: impl FnOnce(&mut Log) -> T) -> Option<T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).as_mut().map(work)
    }

    pub(crate) fn take(&self) -> Log {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).take().unwrap_or_default()
    }
}
