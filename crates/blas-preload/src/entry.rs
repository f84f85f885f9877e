//! The exported symbols. They all jump to one assembly stub, which preserves the caller's registers
//! and stack, so that a forwarded call arrives exactly as it was made.

use std::arch::{global_asm, naked_asm};

use gpuwhy_blas_core::fortran::{self, MAX_WORDS};

#[cfg(target_arch = "x86_64")]
global_asm!(include_str!("x86_64.s"), dispatch = sym crate::dispatch::dispatch);
#[cfg(target_arch = "aarch64")]
global_asm!(include_str!("aarch64.s"), dispatch = sym crate::dispatch::dispatch);

// SAFETY: each only loads a register that carries no argument, and jumps to the stub. Overriding
// the BLAS's own symbol is intended.
macro_rules! export {
    ($name:ident, $index:literal) => {
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            naked_asm!("mov r11d, {}", "jmp gpuwhy_enter", const $index);
            #[cfg(target_arch = "aarch64")]
            naked_asm!("mov w9, #{}", "b gpuwhy_enter", const $index);
        }
    };
}
include!(concat!(env!("OUT_DIR"), "/exports.rs"));

/// How many integer arguments are passed in registers.
const REGISTERS: usize = if cfg!(target_arch = "aarch64") { 8 } else { 6 };

/// What the stub saved. The arguments that came on the stack follow it.
#[repr(C)]
struct Saved {
    floats: [[f64; 2]; 8],
    /// rax or x8, which carries no argument.
    other: usize,
    registers: [usize; REGISTERS],
    return_address: usize,
}

/// A call's arguments. Each integer or pointer takes one word, and floats have their own registers.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Frame(*const Saved);

impl Frame {
    #[inline]
    fn saved(&self) -> &Saved {
        // SAFETY: only the stub makes a frame, and it lasts as long as the call.
        unsafe { &*self.0 }
    }

    #[inline]
    pub(crate) fn address(self) -> usize {
        self.0 as usize
    }

    pub(crate) fn return_address(self) -> usize {
        self.saved().return_address
    }

    #[inline]
    pub(crate) fn word(self, position: usize) -> usize {
        let offset = position.min(MAX_WORDS - 1) + usize::from(position >= REGISTERS);
        // SAFETY: the stack's arguments follow the return address. A word beyond the call's own
        // lies in its callers' frames, which are mapped, and is at most forwarded and ignored.
        unsafe { (&raw const (*self.0).registers).cast::<usize>().add(offset).read_volatile() }
    }

    /// A `float` is in the low half.
    pub(crate) fn float(self, position: usize) -> f64 {
        self.saved().floats[position][0]
    }

    #[inline]
    pub(crate) fn words(self) -> [usize; MAX_WORDS] {
        std::array::from_fn(|position| self.word(position))
    }

    /// # Safety
    /// `target` must be the routine that this call was meant for.
    #[inline]
    pub(crate) unsafe fn forward_to(self, target: usize) {
        // SAFETY: the caller's promise.
        unsafe { fortran::call(target, self.words(), [self.float(0), self.float(1)]) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Frame {
        /// A frame as the stub would have saved it. It is leaked.
        pub(crate) fn for_test(words: &[usize], floats: [f64; 2]) -> Self {
            let mut saved = vec![0; 17];
            [saved[0], saved[2]] = floats.map(|float| float.to_bits() as usize);
            saved.extend(words);
            saved.resize(17 + MAX_WORDS, 0);
            saved.insert(17 + REGISTERS, 0);
            Self(saved.leak().as_ptr().cast())
        }
    }
}
