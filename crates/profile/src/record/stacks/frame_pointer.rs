//! /proc does not give a blocked thread's frame pointer, without which a function that keeps one, as
//! unoptimised code does, cannot be unwound. On x86-64 its frame is then found by the call that made it.

use gpuwhy_stacks::Memory;
use gpuwhy_stacks::native::Registers;

const SEARCHED_WORDS: u64 = 512;

/// The function that the instruction before this address calls, directly or through the GOT.
fn callee(return_address: u64, memory: &mut impl Memory) -> Option<u64> {
    let [first, second, offset @ ..] = memory.array::<6>(return_address.checked_sub(6)?, 0)?;
    let target = return_address.checked_add_signed(i32::from_ne_bytes(offset).into())?;
    match [first, second] {
        [_, 0xe8] => Some(target),
        [0xff, 0x15] => memory.word(target, 0),
        _ => None,
    }
}

/// The registers of the caller of the function that starts at `function`, and whose frame ends at `stack`.
pub(super) fn caller_of(function: u64, stack: u64, memory: &mut impl Memory) -> Option<Registers> {
    let mut slots = (1..SEARCHED_WORDS).map_while(|words| stack.checked_add(8 * words));
    slots.find_map(|slot| {
        let instruction = memory.word(slot, 0).filter(|_| cfg!(target_arch = "x86_64"))?;
        let frame = memory.word(slot - 8, 0)?;
        let caller = Registers { instruction, frame, stack: slot + 8, link: 0 };
        (callee(instruction, memory)? == function).then_some(caller)
    })
}
