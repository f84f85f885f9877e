//! Where CPython keeps what a stack walk needs, on 64-bit Linux.
//!
//! Up to 3.12 the offsets are those of each version's headers. From 3.13 the interpreter publishes
//! them in `_Py_DebugOffsets`, at the start of `_PyRuntime`, whose own layout depends on the version.

use crate::Memory;

#[derive(Clone, Copy, Default)]
pub(super) struct Layout {
    pub minor: u8,
    // In the runtime, and in an interpreter.
    pub first_interpreter: u64,
    pub next_interpreter: u64,
    pub first_thread: u64,
    // In a thread's state.
    pub next_thread: u64,
    pub pthread: u64,
    pub native_id: Option<u64>,
    pub top_frame: u64,
    /// In 3.11 and 3.12, `top_frame` leads to a `_PyCFrame`, which has the frame here.
    pub in_c_frame: Option<u64>,
    // In a frame.
    pub caller: u64,
    pub code: u64,
    pub instruction: u64,
    pub owner: Option<u64>,
    /// Without the GIL, 3.14 gives each thread a copy of the bytecode. This is where a frame has the
    /// copy's index, and where a code object has the array of copies.
    pub bytecode_copies: Option<(u64, u64)>,
    // In a code object.
    pub file: u64,
    pub name: u64,
    pub first_line: u64,
    pub line_table: u64,
    pub bytecode: u64,
    // In other objects.
    pub object_type: u64,
    pub type_name: u64,
    /// Of a string or of bytes.
    pub length: u64,
    pub bytes_data: u64,
    pub string_state: u64,
    /// The lowest of the state's bits for the width of a character. "Compact" and "ASCII" follow.
    pub string_kind_bit: u32,
    pub ascii_data: u64,
    pub other_string_data: u64,
}

const V3_9: Layout = Layout {
    minor: 9,
    first_interpreter: 32,
    next_interpreter: 0,
    first_thread: 8,
    next_thread: 8,
    pthread: 176,
    native_id: None,
    top_frame: 24,
    in_c_frame: None,
    caller: 24,
    code: 32,
    instruction: 104,
    owner: None,
    bytecode_copies: None,
    file: 104,
    name: 112,
    first_line: 40,
    line_table: 120,
    bytecode: 0,
    object_type: 8,
    type_name: 24,
    length: 16,
    bytes_data: 32,
    string_state: 32,
    string_kind_bit: 2,
    ascii_data: 48,
    other_string_data: 72,
};
const V3_10: Layout = Layout { minor: 10, instruction: 96, ..V3_9 };
const V3_11: Layout = Layout {
    minor: 11,
    first_interpreter: 40,
    first_thread: 16,
    pthread: 152,
    native_id: Some(160),
    top_frame: 56,
    in_c_frame: Some(8),
    caller: 48,
    instruction: 56,
    file: 112,
    name: 128,
    first_line: 72,
    line_table: 136,
    bytecode: 184,
    ..V3_10
};
const V3_12: Layout = Layout {
    minor: 12,
    first_thread: 72,
    pthread: 136,
    native_id: Some(144),
    in_c_frame: Some(0),
    caller: 8,
    code: 0,
    owner: Some(70),
    first_line: 68,
    bytecode: 192,
    ascii_data: 40,
    other_string_data: 56,
    ..V3_11
};

impl Layout {
    pub(super) fn of(minor: u8, runtime: u64, memory: &mut impl Memory) -> Option<Self> {
        match minor {
            9 => Some(V3_9),
            10 => Some(V3_10),
            11 => Some(V3_11),
            12 => Some(V3_12),
            13 | 14 => Self::published(minor, runtime, memory),
            _ => None,
        }
    }

    fn published(minor: u8, runtime: u64, memory: &mut impl Memory) -> Option<Self> {
        const FINAL_RELEASE: u64 = 0xf0;
        // The table itself changed between pre-releases.
        let is_final = memory.word(runtime, 8)? & FINAL_RELEASE == FINAL_RELEASE;
        if &memory.array(runtime, 0)? != b"xdebugpy" || !is_final {
            return None;
        }
        let mut at = |v13: u64, v14: u64| memory.word(runtime, if minor == 13 { v13 } else { v14 });
        let is_free_threaded_14 = at(16, 16)? != 0 && minor == 14;
        Some(Self {
            minor,
            first_interpreter: at(40, 40)?,
            next_interpreter: at(64, 64)?,
            first_thread: at(72, 72)?,
            next_thread: at(168, 192)?,
            top_frame: at(184, 208)?,
            pthread: at(192, 216)?,
            native_id: Some(at(200, 224)?),
            in_c_frame: None,
            caller: at(232, 256)?,
            code: at(240, 264)?,
            instruction: at(248, 272)?,
            owner: Some(at(264, 288)?),
            bytecode_copies: at(0, 304).zip(at(0, 392)).filter(|_| is_free_threaded_14),
            file: at(280, 320)?,
            name: at(296, 336)?,
            line_table: at(304, 344)?,
            first_line: at(312, 352)?,
            bytecode: at(344, 384)?,
            object_type: at(360, 408)?,
            type_name: at(376, 424)?,
            length: at(520, 600)?,
            bytes_data: at(528, 608)?,
            string_state: at(544, 624)?,
            string_kind_bit: if is_free_threaded_14 { 8 } else { 2 },
            ascii_data: at(560, 640)?,
            other_string_data: at(560, 640)?.checked_add(16)?,
        })
    }
}
