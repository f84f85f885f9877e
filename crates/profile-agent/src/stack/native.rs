//! The native stack at a driver call. Unwinding takes longer than a launch, so a stack is unwound
//! once, and later recognised by its return addresses lying where they lay then.

use std::cell::Cell;
use std::collections::BTreeMap;

use gpuwhy_profile_protocol::{Frame, StackId};
use gpuwhy_stacks::{Memory, StackTable};

use super::OwnMemory;
use super::unwind::{self, RawFrame};
use crate::maps::{self, Mapping};

const MAX_DEPTHS: usize = 1024;
const MAX_STACKS_PER_DEPTH: usize = 64;

thread_local! {
    static THREAD_ID: Cell<u64> = const { Cell::new(0) };
}

struct Known {
    /// Each return address, after the place on the stack where it lay.
    slots: Vec<(u64, u64)>,
    id: StackId,
}

#[derive(Default)]
pub(super) struct Walker {
    /// By the stack pointer at the walk.
    known: BTreeMap<u64, Vec<Known>>,
    mappings: Vec<Mapping>,
}

impl Walker {
    pub(super) fn stack(
        &mut self,
        memory: &mut OwnMemory,
        table: &mut StackTable,
    ) -> (u64, StackId) {
        if THREAD_ID.get() == 0 {
            // SAFETY: it takes no arguments, and cannot fail.
            THREAD_ID.set(unsafe { libc::syscall(libc::SYS_gettid) } as u64);
        }
        let marker = 0_u8;
        let depth = (&raw const marker).addr() as u64;
        let mut is_current = |known: &&Known| {
            known.slots.iter().all(|(slot, address)| memory.word(*slot, 0) == Some(*address))
        };
        if let Some(known) = self.known.get(&depth).into_iter().flatten().find(&mut is_current) {
            return (THREAD_ID.get(), known.id);
        }
        let frames = unwind::callers();
        let id = table.id(&frames, |frame| frame.return_address, |frame| Some(self.resolve(frame)));
        // Those below this function's own frame are gone when the stack is next looked at.
        let slots = frames.iter().filter_map(|frame| frame.slot).filter(|(slot, _)| *slot > depth);
        if self.known.len() >= MAX_DEPTHS {
            self.known.clear();
        }
        let alike = self.known.entry(depth).or_default();
        alike.truncate(MAX_STACKS_PER_DEPTH - 1);
        alike.push(Known { slots: slots.collect(), id });
        (THREAD_ID.get(), id)
    }

    fn resolve(&mut self, frame: &RawFrame) -> Frame {
        // The return address may be on the next line already, but the byte before it is in the call.
        let address = (frame.return_address as usize).saturating_sub(1);
        let holds_it = |mapping: &&Mapping| mapping.addresses.contains(&address);
        if !self.mappings.iter().any(|mapping| holds_it(&mapping)) {
            self.mappings = maps::current();
            self.mappings.retain(|mapping| mapping.protection & libc::PROT_EXEC != 0);
        }
        let mapping = self.mappings.iter().find(holds_it);
        let offset = mapping.map_or(0, |found| address - found.addresses.start + found.offset);
        let file = mapping.map(|found| found.path.clone()).unwrap_or_default();
        Frame { file, offset: Some(offset as u64), ..Frame::default() }
    }
}
