//! Gives each stack a number, so that its frames are looked up and sent only once.

use std::collections::BTreeMap;

use gpuwhy_profile_protocol::{Frame, NO_STACK, StackId, StackNode};

/// Adds a value to a hash.
pub fn mix(hash: u64, value: u64) -> u64 {
    (hash.rotate_left(23) ^ value).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

pub struct StackTable {
    /// By the hash of the frames, for each stack and each of its callers' stacks.
    ids: BTreeMap<u64, StackId>,
    limit: usize,
    last_id: StackId,
    unsent: Vec<StackNode>,
}

impl StackTable {
    pub const fn with_limit(limit: usize) -> Self {
        Self { ids: BTreeMap::new(), limit, last_id: NO_STACK, unsent: Vec::new() }
    }

    /// `frames` has the innermost first, and `key` tells frames apart. Only frames that are new are
    /// given to `resolve`. Returns [`NO_STACK`] if that fails. A full table starts again, with new numbers.
    pub fn id<T>(
        &mut self,
        frames: &[T],
        key: impl Fn(&T) -> u64,
        mut resolve: impl FnMut(&T) -> Option<Frame>,
    ) -> StackId {
        let whole = frames.iter().rev().fold(0, |hash, frame| mix(hash, key(frame)));
        if let Some(id) = self.ids.get(&whole) {
            return *id;
        }
        if self.ids.len() >= self.limit {
            self.ids.clear();
        }
        let (mut hash, mut caller) = (0, NO_STACK);
        for raw in frames.iter().rev() {
            hash = mix(hash, key(raw));
            if !self.ids.contains_key(&hash) {
                let Some((frame, id)) = resolve(raw).zip(self.last_id.checked_add(1)) else {
                    return NO_STACK;
                };
                self.last_id = id;
                self.ids.insert(hash, id);
                self.unsent.push(StackNode { id, caller, frame });
            }
            caller = self.ids[&hash];
        }
        caller
    }

    /// The stacks that are new since the last call, each after its caller.
    pub fn take_new(&mut self) -> Vec<StackNode> {
        std::mem::take(&mut self.unsent)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(table: &mut StackTable, lines: &[u32]) -> StackId {
        let resolve = |line: &u32| Some(Frame { line: *line, ..Frame::default() });
        table.id(lines, |line| u64::from(*line), resolve)
    }

    #[test]
    fn callers_are_shared_and_a_full_table_starts_again() {
        let mut table = StackTable::with_limit(4);
        assert_eq!([[30, 20, 10], [31, 20, 10]].map(|lines| id(&mut table, &lines)), [3, 4]);
        let new = table.take_new().into_iter().map(|node| (node.caller, node.frame.line));
        assert_eq!(Vec::from_iter(new), [(0, 10), (1, 20), (2, 30), (2, 31)]);
        assert_eq!([[30, 20, 10], [32, 20, 10]].map(|lines| id(&mut table, &lines)), [3, 7]);
        assert_eq!((id(&mut table, &[]), table.take_new().len()), (NO_STACK, 3));
    }
}
