//! The stack of the thread that makes a driver call: Python's if the process has an interpreter, and
//! otherwise the native one.

mod native;
mod own_memory;
mod python;
mod unwind;

use std::sync::Mutex;

use gpuwhy_profile_protocol::{Message, NO_STACK, StackId};
use gpuwhy_stacks::StackTable;

use crate::{channel, lock};
use own_memory::OwnMemory;

const MAX_STACKS: usize = 100_000;
/// As many as fit into a datagram, with the longest names.
const STACKS_PER_MESSAGE: usize = 24;

enum Walker {
    Python(Box<python::Walker>),
    Native(native::Walker),
    /// The interpreter cannot be read.
    Unable,
}

struct Stacks {
    walker: Walker,
    table: StackTable,
    memory: OwnMemory,
}

static STACKS: Mutex<Stacks> = Mutex::new(Stacks {
    walker: Walker::Unable,
    table: StackTable::with_limit(MAX_STACKS),
    memory: OwnMemory::new(),
});

pub(crate) fn prepare() {
    let walker = match python::is_running() {
        true => python::Walker::new().map(Box::new).map_or(Walker::Unable, Walker::Python),
        false => Walker::Native(native::Walker::default()),
    };
    lock(&STACKS).walker = walker;
}

/// The thread whose stack it is, and the stack. `is_work` says whether the call gives the GPU work.
pub(crate) fn current(is_work: bool) -> (u64, StackId) {
    let Stacks { walker, table, memory } = &mut *lock(&STACKS);
    let found = match walker {
        Walker::Python(python) => python.stack(is_work, memory, table),
        Walker::Native(native) => Some(native.stack(memory, table)),
        Walker::Unable => None,
    };
    // A thread's own frames stand still, so a walk that fails means that the offsets are wrong.
    found.unwrap_or_else(|| {
        *walker = Walker::Unable;
        (0, NO_STACK)
    })
}

/// Sends the stacks that are new.
pub(crate) fn report() {
    // Keeps a second caller from sending something that refers to stacks which are still unsent.
    static SENDING: Mutex<()> = Mutex::new(());
    let _sending = lock(&SENDING);
    let mut stacks = lock(&STACKS);
    stacks.memory.forget();
    let new = stacks.table.take_new();
    drop(stacks);
    new.chunks(STACKS_PER_MESSAGE).for_each(|nodes| channel::send(Message::Stacks(nodes.to_vec())));
}
