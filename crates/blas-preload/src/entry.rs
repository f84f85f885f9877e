//! The exported names. Each leads to one stub, which keeps the caller's registers and stack as they
//! were, so that a call that is passed on arrives exactly as it was made.

use std::arch::{global_asm, naked_asm};

#[cfg(target_arch = "x86_64")]
global_asm!(include_str!("x86_64.s"), dispatch = sym crate::dispatch::dispatch);
#[cfg(target_arch = "aarch64")]
global_asm!(include_str!("aarch64.s"), dispatch = sym crate::dispatch::dispatch);

// SAFETY: each only loads a register that carries no argument, and jumps to the stub. Taking the
// place of the BLAS's own name is the purpose.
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

const REGISTERS: usize = if cfg!(target_arch = "aarch64") { 8 } else { 6 };
/// The most that a routine takes is 15, with Fortran's hidden string lengths.
pub(crate) const WORDS: usize = 16;

/// What the stub saved. The arguments that came on the stack follow it.
#[repr(C)]
struct Saved {
    floats: [[f64; 2]; 8],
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
        let offset = position % WORDS + usize::from(position >= REGISTERS);
        // SAFETY: the stack's arguments follow the return address. A word beyond the call's own lies
        // in its callers' frames, which are mapped, and is at most passed on to be ignored.
        unsafe { (&raw const (*self.0).registers).cast::<usize>().add(offset).read_volatile() }
    }

    /// A `float` is in the low half.
    pub(crate) fn float(self, position: usize) -> f64 {
        self.saved().floats[position][0]
    }

    /// # Safety
    /// `target` must be the routine that this call was meant for.
    #[inline]
    pub(crate) unsafe fn pass_to(self, target: usize) {
        let words = std::array::from_fn(|position| self.word(position));
        // SAFETY: the caller's promise.
        unsafe { call(target, words, [self.float(0), self.float(1)]) }
    }
}

/// # Safety
/// `target` must be a C or Fortran function for which the first of these arguments are valid.
#[inline]
pub(crate) unsafe fn call(target: usize, w: [usize; WORDS], floats: [f64; 2]) {
    type W = usize;
    type Any =
        unsafe extern "C-unwind" fn(W, W, W, W, W, W, W, W, W, W, W, W, W, W, W, W, f64, f64);
    // SAFETY: both ABIs let a caller pass more arguments than the function reads.
    unsafe {
        std::mem::transmute::<usize, Any>(target)(
            w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], w[10], w[11], w[12], w[13],
            w[14], w[15], floats[0], floats[1],
        )
    }
}
