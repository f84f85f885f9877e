use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use gpuwhy_evidence::{Evidence, Fact, MessageKind, Version};

use super::messages::Row;
use gpuwhy_evidence::Snapshots;

const MODULE_FAILURES: [MessageKind; 11] = [
    MessageKind::DevicesAbsent,
    MessageKind::ModuleMismatch,
    MessageKind::ModuleRefused,
    MessageKind::ModuleAbsent,
    MessageKind::OtherDriverBound,
    MessageKind::GpuUnsupportedByDriver,
    MessageKind::NeedsOpenModules,
    MessageKind::AddressesUnassigned,
    MessageKind::PowerCableMissing,
    MessageKind::AdapterFailed,
    MessageKind::UvmFailed,
];
const MAX_REMEMBERED: usize = 1 << 16;

/// Where parsers put what they see. A second driver banner starts a new piece of evidence, so that
/// two machines in one file stay apart.
pub(crate) struct Sink<'a> {
    pub evidence: Evidence,
    snapshots: &'a mut Snapshots,
    remembered: HashSet<u64>,
    matches: Vec<u64>,
}

impl<'a> Sink<'a> {
    pub(crate) fn new(snapshots: &'a mut Snapshots) -> Self {
        Self {
            evidence: Evidence::default(),
            snapshots,
            remembered: HashSet::new(),
            matches: Vec::new(),
        }
    }

    pub(crate) fn recognised(&mut self, format: &str) {
        if !self.evidence.formats.contains(format) {
            self.evidence.formats.insert(format.to_owned());
        }
    }

    /// Whether `key` is new to this piece. It spares quoting the millionth copy of a line.
    pub(crate) fn is_new(&mut self, key: impl Hash) -> bool {
        let mut hasher = DefaultHasher::new();
        key.hash(&mut hasher);
        if self.remembered.len() >= MAX_REMEMBERED {
            self.remembered.clear();
        }
        self.remembered.insert(hasher.finish())
    }

    /// Records the running driver where a new report begins.
    pub(crate) fn banner(&mut self, version: Fact<Version>) {
        if self.evidence.driver.version.is_some() {
            self.end_piece();
        }
        self.evidence.driver.version = Some(version);
    }

    /// Records the running driver where every row repeats it.
    pub(crate) fn driver(&mut self, version: Fact<Version>) {
        if self.evidence.driver.version.as_ref().is_none_or(|known| known.value != version.value) {
            self.banner(version);
        }
    }

    /// How often a row has matched in this piece.
    pub(crate) fn matches(&mut self, row: &Row) -> &mut u64 {
        self.matches.resize(self.matches.len().max(row.position + 1), 0);
        &mut self.matches[row.position]
    }

    /// A log keeps its failures after they have been mended, so a successful start outdates them.
    pub(crate) fn started(&mut self, sign: MessageKind) {
        let (failures, has_errors): (&[MessageKind], _) = match sign {
            MessageKind::ModuleLoaded => (&MODULE_FAILURES, false),
            MessageKind::CudaStarted => (
                &[
                    MessageKind::NoGpuFound,
                    MessageKind::DriverBelowRequired,
                    MessageKind::DriverStartLackedMemory,
                ],
                true,
            ),
            _ => return,
        };
        let messages = self
            .evidence
            .messages
            .iter_mut()
            .filter(|message| failures.contains(&message.kind))
            .map(|message| &mut message.outdated);
        let errors = self
            .evidence
            .errors
            .iter_mut()
            .filter(|error| has_errors && error.at_start)
            .map(|error| &mut error.outdated);
        let mut any_was_current = false;
        for outdated in messages.chain(errors) {
            any_was_current |= !*outdated;
            *outdated = true;
        }
        if any_was_current {
            // They count again if they come back.
            self.forget();
        }
    }

    fn forget(&mut self) {
        self.remembered = HashSet::new();
        self.matches.clear();
    }

    pub(crate) fn end_piece(&mut self) {
        self.snapshots.add(std::mem::take(&mut self.evidence));
        self.forget();
    }
}
