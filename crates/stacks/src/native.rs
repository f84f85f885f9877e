//! The registers from which a native stack is unwound.

use framehop::UnwindRegsNative;

#[derive(Clone, Copy, Default)]
pub struct Registers {
    pub frame: u64,
    /// Only ARM has it.
    pub link: u64,
    pub stack: u64,
    pub instruction: u64,
}

impl Registers {
    /// Those of the calling function.
    #[inline(always)]
    #[allow(unsafe_code, reason = "only assembly can read registers")]
    pub fn current() -> Self {
        let mut found = Self::default();
        // SAFETY: it only copies registers.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!(
                "lea rax, [rip]", "mov rcx, rsp", "mov rdx, rbp",
                out("rax") found.instruction, out("rcx") found.stack, out("rdx") found.frame,
            );
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!(
                "adr x0, .", "mov x1, sp", "mov x2, x29", "mov x3, x30",
                out("x0") found.instruction, out("x1") found.stack, out("x2") found.frame, out("x3") found.link,
            );
        }
        found
    }

    pub fn for_unwinding(self) -> UnwindRegsNative {
        let first = if cfg!(target_arch = "x86_64") { self.instruction } else { self.link };
        UnwindRegsNative::new(first, self.stack, self.frame)
    }
}
