//! Walks CPython's threads and frames. It takes no lock, so a running thread's frames can change
//! meanwhile. A walk then fails, or rarely mixes two moments that are microseconds apart.

mod layout;
mod line_table;

use gpuwhy_profile_protocol::{Frame, NO_STACK, StackId};

use crate::{Memory, StackTable, mix};
use layout::Layout;

/// The versions of CPython 3 that can be read.
pub const MINOR_VERSIONS: std::ops::RangeInclusive<u8> = 9..=14;
const MAX_THREADS: usize = 512;
const MAX_FRAMES: usize = 2048;
const MAX_NAME_CHARS: u64 = 512;
const MAX_LINE_TABLE_BYTES: u64 = 4 << 20;
const HASHED_BYTES: u64 = 32;
/// From this owner on, a frame only marks where C called Python.
const OWNED_BY_C: u8 = 3;

#[derive(Clone, Copy)]
pub struct Thread {
    /// The address of its `PyThreadState`.
    pub state: u64,
    pub pthread: u64,
    /// The kernel's id in the process's own namespace, which CPython keeps from 3.11.
    pub native_id: Option<u32>,
}

/// A frame before its names have been read.
#[derive(Clone, Copy)]
struct RawFrame {
    file: u64,
    name: u64,
    line_table: u64,
    first_line: i32,
    /// Of its instruction in the bytecode.
    offset: u64,
    /// For a module's code, a hash of what `file` and `line_table` point to.
    content: u64,
}

impl RawFrame {
    fn key(&self) -> u64 {
        let place = (self.first_line as u64) << 32 ^ self.offset;
        [self.file, self.name, self.line_table, place, self.content].into_iter().fold(0, mix)
    }
}

pub struct Interpreter {
    layout: Layout,
    runtime: u64,
    /// The address of the type `code`, once it has been seen.
    code_type: Option<u64>,
    frames: Vec<RawFrame>,
}

impl Interpreter {
    /// `runtime` is the address of `_PyRuntime`. Returns `None` for a version that is not known.
    pub fn new(minor: u8, runtime: u64, memory: &mut impl Memory) -> Option<Self> {
        let layout = Layout::of(minor, runtime, memory)?;
        Some(Self { layout, runtime, code_type: None, frames: Vec::new() })
    }

    pub fn threads(&self, memory: &mut impl Memory) -> Option<Vec<Thread>> {
        let (layout, mut threads) = (&self.layout, Vec::new());
        let mut interpreter = memory.word(self.runtime, layout.first_interpreter)?;
        // Bounded, since a list that changes while it is read can lead in a circle.
        for _ in 0..MAX_THREADS {
            if interpreter == 0 {
                break;
            }
            let mut state = memory.word(interpreter, layout.first_thread)?;
            while state != 0 && threads.len() < MAX_THREADS {
                let native_id = layout.native_id.and_then(|offset| memory.word(state, offset));
                let pthread = memory.word(state, layout.pthread)?;
                threads.push(Thread { state, pthread, native_id: native_id.map(|id| id as u32) });
                state = memory.word(state, layout.next_thread)?;
            }
            interpreter = memory.word(interpreter, layout.next_interpreter)?;
        }
        Some(threads)
    }

    /// The stack of the thread with this state. It is [`NO_STACK`] if the thread runs no Python code,
    /// and `None` if memory held something other than frames.
    pub fn stack(
        &mut self,
        state: u64,
        memory: &mut impl Memory,
        table: &mut StackTable,
    ) -> Option<StackId> {
        self.frames.clear();
        let mut frame = memory.word(state, self.layout.top_frame)?;
        if let Some(offset) = self.layout.in_c_frame {
            frame = memory.word(frame, offset)?;
        }
        for _ in 0..MAX_FRAMES {
            if frame == 0 {
                return Some(
                    table.id(&self.frames, RawFrame::key, |raw| self.resolve(raw, memory)),
                );
            }
            let owner =
                self.layout.owner.map_or(Some([0]), |offset| memory.array(frame, offset))?;
            if owner[0] < OWNED_BY_C {
                let raw = self.raw_frame(frame, memory)?;
                self.frames.push(raw);
            }
            frame = memory.word(frame, self.layout.caller)?;
        }
        Some(NO_STACK)
    }

    /// Whether the last stack that was read had any frames.
    pub fn had_frames(&self) -> bool {
        !self.frames.is_empty()
    }

    fn raw_frame(&mut self, frame: u64, memory: &mut impl Memory) -> Option<RawFrame> {
        let layout = &self.layout;
        // From 3.14 the lowest bits are tags.
        let code = memory.word(frame, layout.code)? & !7;
        let its_type = memory.word(code, layout.object_type)?;
        if self.code_type != Some(its_type) {
            let name = memory.word(its_type, layout.type_name)?;
            self.code_type = Some((&memory.array(name, 0)? == b"code\0").then_some(its_type)?);
        }
        let offset = match layout.minor {
            9 => i64::from(memory.int(frame, layout.instruction)?),
            10 => 2 * i64::from(memory.int(frame, layout.instruction)?),
            _ => {
                let bytecode = match layout.bytecode_copies {
                    Some((index, copies)) => {
                        let index = u64::try_from(memory.int(frame, index)?).ok()?;
                        let copies = memory.word(code, copies)?;
                        // The array starts with its length.
                        memory.word(copies, 8 + 8 * index)?
                    }
                    None => code.checked_add(layout.bytecode)?,
                };
                memory.word(frame, layout.instruction)?.wrapping_sub(bytecode) as i64
            }
        };
        let mut raw = RawFrame {
            file: memory.word(code, layout.file)?,
            name: memory.word(code, layout.name)?,
            line_table: memory.word(code, layout.line_table)?,
            first_line: memory.int(code, layout.first_line)?,
            // It is just below zero before the first instruction has run.
            offset: (-2..1 << 24).contains(&offset).then_some(offset.max(0) as u64)?,
            content: 0,
        };
        if raw.first_line == 1 {
            raw.content = self.content(&raw, memory).unwrap_or(0);
        }
        Some(raw)
    }

    /// A module's code is freed once it has run, and the next gets the same addresses, as each statement
    /// of a notebook's cell does. The start of the line table and the end of the file's name tell them apart.
    fn content(&self, raw: &RawFrame, memory: &mut impl Memory) -> Option<u64> {
        let (layout, mut bytes) = (&self.layout, [0; 2 * HASHED_BYTES as usize]);
        let (table, name) = bytes.split_at_mut(HASHED_BYTES as usize);
        let length = memory.word(raw.line_table, layout.length)?.min(HASHED_BYTES);
        memory
            .read(raw.line_table.checked_add(layout.bytes_data)?, &mut table[..length as usize])?;
        let length = memory.word(raw.file, layout.length)?;
        let skipped = length.saturating_sub(HASHED_BYTES);
        let end = raw.file.checked_add(layout.ascii_data)?.checked_add(skipped)?;
        memory.read(end, &mut name[..(length - skipped) as usize])?;
        Some(bytes.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word)).fold(0, mix))
    }

    fn resolve(&self, raw: &RawFrame, memory: &mut impl Memory) -> Option<Frame> {
        let length = memory.word(raw.line_table, self.layout.length)?;
        let mut table = vec![0; (length <= MAX_LINE_TABLE_BYTES).then_some(length as usize)?];
        memory.read(raw.line_table.checked_add(self.layout.bytes_data)?, &mut table)?;
        let after_first = line_table::lines_after_first(self.layout.minor, &table, raw.offset);
        Some(Frame {
            file: self.string(raw.file, memory)?,
            function: self.string(raw.name, memory)?,
            line: u32::try_from(i64::from(raw.first_line) + after_first).ok()?,
            offset: None,
        })
    }

    fn string(&self, object: u64, memory: &mut impl Memory) -> Option<String> {
        const COMPACT: i32 = 8;
        const ASCII: i32 = 16;
        let layout = &self.layout;
        let state = memory.int(object, layout.string_state)? >> layout.string_kind_bit;
        let width = [1, 2, 4].into_iter().find(|width| state & (COMPACT | 7) == COMPACT | width)?;
        let data = if state & ASCII == 0 { layout.other_string_data } else { layout.ascii_data };
        let length = memory.word(object, layout.length)?.min(MAX_NAME_CHARS);
        let mut bytes = vec![0; length as usize * width as usize];
        memory.read(object.checked_add(data)?, &mut bytes)?;
        let character = |unit: &[u8]| {
            let number = unit.iter().rev().fold(0, |number, byte| number << 8 | u32::from(*byte));
            char::from_u32(number).unwrap_or(char::REPLACEMENT_CHARACTER)
        };
        Some(bytes.chunks(width as usize).map(character).collect())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    struct Words(Vec<u64>);

    impl Memory for Words {
        fn read(&mut self, address: u64, into: &mut [u8]) -> Option<()> {
            for (at, byte) in (address..).zip(into) {
                *byte = self.0.get(at as usize / 8)?.to_ne_bytes()[at as usize % 8];
            }
            Some(())
        }
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn memory_without_code_objects_gives_no_stack(
            minor in 8..16_u8,
            words in prop::collection::vec(prop_oneof![9 => (0..40_u64).prop_map(|word| 8 * word), 1 => any::<u64>()], 90),
        ) {
            let (mut memory, mut table) = (Words(words), StackTable::with_limit(100));
            if let Some(mut python) = Interpreter::new(minor, 0, &mut memory) {
                for thread in python.threads(&mut memory).unwrap_or_default().iter().take(3) {
                    let stack = python.stack(thread.state, &mut memory, &mut table);
                    prop_assert_eq!(stack.unwrap_or(NO_STACK), NO_STACK);
                }
            }
        }
    }
}
