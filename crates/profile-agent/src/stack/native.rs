//! The native stack at a driver call. Unwinding takes longer than a launch, so a stack is unwound
//! once, and later recognised by its return addresses lying where they lay then.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::c_int;

use gpuwhy_profile_protocol::{Frame, StackId};
use gpuwhy_stacks::{Memory, StackTable};

use super::OwnMemory;
use crate::cupti::Pointer;
use crate::maps::{self, Mapping};

const MAX_FRAMES: usize = 128;
const MAX_DEPTHS: usize = 1024;
const MAX_STACKS_PER_DEPTH: usize = 64;
/// How far below its caller's stack pointer a frame may have stored the return address.
const SEARCHED_WORDS: u64 = 1024;

// SAFETY: the signatures are those of the C++ ABI's unwinder.
unsafe extern "C" {
    fn _Unwind_Backtrace(each: extern "C" fn(Pointer, Pointer) -> c_int, data: Pointer) -> c_int;
    fn _Unwind_GetIP(context: Pointer) -> u64;
    fn _Unwind_GetCFA(context: Pointer) -> u64;
}

thread_local! {
    static THREAD_ID: Cell<u64> = const { Cell::new(0) };
}

#[derive(Clone, Copy)]
struct RawFrame {
    return_address: u64,
    stack_pointer: u64,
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

fn unwind() -> Vec<RawFrame> {
    extern "C" fn add(context: Pointer, frames: Pointer) -> c_int {
        // SAFETY: the unwinder passes its own context, and the vector below.
        let (frames, return_address, stack_pointer) = unsafe {
            (&mut *frames.cast::<Vec<RawFrame>>(), _Unwind_GetIP(context), _Unwind_GetCFA(context))
        };
        frames.extend((return_address != 0).then_some(RawFrame { return_address, stack_pointer }));
        c_int::from(frames.len() >= MAX_FRAMES)
    }
    let mut frames = Vec::with_capacity(MAX_FRAMES);
    // SAFETY: the vector outlives the call, and the callback does not unwind.
    unsafe { _Unwind_Backtrace(add, (&raw mut frames).cast()) };
    frames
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
        let mut frames = unwind();
        frames.retain(|frame| frame.stack_pointer > depth);
        let id = table.id(&frames, |frame| frame.return_address, |frame| Some(self.resolve(frame)));
        let slot_of = |&RawFrame { return_address, stack_pointer }: &RawFrame| {
            let mut below = (1..SEARCHED_WORDS).map(|words| stack_pointer.wrapping_sub(8 * words));
            Some((
                below.find(|slot| memory.word(*slot, 0) == Some(return_address))?,
                return_address,
            ))
        };
        if let Some(slots) = frames.iter().map(slot_of).collect() {
            if self.known.len() >= MAX_DEPTHS {
                self.known.clear();
            }
            let alike = self.known.entry(depth).or_default();
            alike.truncate(MAX_STACKS_PER_DEPTH - 1);
            alike.push(Known { slots, id });
        }
        (THREAD_ID.get(), id)
    }

    fn resolve(&mut self, frame: &RawFrame) -> Frame {
        // The return address may be on the next line already, but the byte before it is in the call.
        let address = frame.return_address as usize - 1;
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
