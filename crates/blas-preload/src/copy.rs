//! Copies between a matrix and a buffer. The host's memory limits a large call, and with neighbours
//! that also use it these are a sixth faster than memcpy.

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stores {
    Cached,
    /// Straight to memory, without reading the old contents first.
    Streaming,
}

/// `next` is the distance from the source to the following run's.
///
/// # Safety
/// As for `copy_nonoverlapping`. `publish` must be called before another thread looks.
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, bytes: usize, next: usize, stores: Stores) {
    #[cfg(target_arch = "x86_64")]
    if bytes >= x86::LEAST_BYTES && is_x86_feature_detected!("avx2") {
        // SAFETY: the caller's promise, and the CPU has the instructions.
        return unsafe { x86::copy(from, to, bytes, next, stores) };
    }
    let _ = (next, stores);
    // SAFETY: the caller's promise.
    unsafe { std::ptr::copy_nonoverlapping(from, to, bytes) }
}

/// Adding one to an exponent of all ones carries into the sign, which needs no branch.
pub(crate) fn has_non_finite(numbers: &[u8], is_double: bool) -> bool {
    if is_double {
        let carry = |own: &[u8; 8]| (u64::from_ne_bytes(*own) & 0x7ff << 52) + (1 << 52);
        numbers.as_chunks().0.iter().fold(0, |all, own| all | carry(own)) >> 63 == 1
    } else {
        let carry = |own: &[u8; 4]| (u32::from_ne_bytes(*own) & 0xff << 23) + (1 << 23);
        numbers.as_chunks().0.iter().fold(0, |all, own| all | carry(own)) >> 31 == 1
    }
}

/// Streaming stores are not ordered by a later release.
pub(crate) fn publish() {
    // SAFETY: it needs only SSE, which every x86-64 CPU has.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;
    use std::ptr::copy_nonoverlapping;

    use super::Stores;

    const LINE: usize = 64;
    pub(super) const LEAST_BYTES: usize = 8 * LINE;
    /// The CPU's own prefetcher stops at the end of each page.
    const READ_AHEAD: usize = 4096;
    const WRITE_AHEAD: usize = 512;

    /// # Safety
    /// As for `super::copy`, with at least `LEAST_BYTES`.
    #[target_feature(enable = "avx2")]
    pub(crate) unsafe fn copy(
        from: *const u8,
        to: *mut u8,
        bytes: usize,
        next: usize,
        stores: Stores,
    ) {
        let ahead = if bytes <= 2 * READ_AHEAD { next } else { READ_AHEAD };
        let start = to.align_offset(LINE);
        let end = bytes - (bytes - start) % LINE;
        // SAFETY: loads and stores stay inside the run, the stores aligned. A prefetch never faults.
        unsafe {
            copy_nonoverlapping(from, to, start);
            for at in (start..end).step_by(LINE) {
                _mm_prefetch(from.wrapping_add(at + ahead).cast(), _MM_HINT_T1);
                let (source, target) =
                    (from.add(at).cast::<__m256i>(), to.add(at).cast::<__m256i>());
                let (low, high) = (_mm256_loadu_si256(source), _mm256_loadu_si256(source.add(1)));
                if stores == Stores::Streaming {
                    _mm256_stream_si256(target, low);
                    _mm256_stream_si256(target.add(1), high);
                } else {
                    let later = to.wrapping_add(at + WRITE_AHEAD);
                    std::arch::asm!("prefetchw [{}]", in(reg) later, options(nostack, readonly, preserves_flags));
                    _mm256_store_si256(target, low);
                    _mm256_store_si256(target.add(1), high);
                }
            }
            copy_nonoverlapping(from.add(end), to.add(end), bytes - end);
        }
    }
}
