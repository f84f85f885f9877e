//! Copies between a matrix and a staging buffer. Host memory bandwidth limits a large call, and on
//! a shared host this loop with explicit prefetching is a sixth faster than memcpy.

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stores {
    Cached,
    /// Straight to memory, without reading the old contents first.
    Streaming,
}

/// `next` is the distance from `from` to the source of the following copy, for prefetching.
///
/// # Safety
/// As for `copy_nonoverlapping`. Call `fence` before another thread reads the result.
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, bytes: usize, next: usize, stores: Stores) {
    #[cfg(target_arch = "x86_64")]
    if bytes >= x86::MIN_BYTES && is_x86_feature_detected!("avx2") {
        // SAFETY: the caller's promise, and the CPU has the instructions.
        return unsafe { x86::copy(from, to, bytes, next, stores) };
    }
    let _ = (next, stores);
    // SAFETY: the caller's promise.
    unsafe { std::ptr::copy_nonoverlapping(from, to, bytes) }
}

/// Branch-free: a NaN or an infinity has an exponent of all ones, so adding one sets the sign bit.
pub(crate) fn has_non_finite(numbers: &[u8], is_double: bool) -> bool {
    if is_double {
        let carry = |bits: &[u8; 8]| (u64::from_ne_bytes(*bits) & 0x7ff << 52) + (1 << 52);
        numbers.as_chunks().0.iter().fold(0, |all, bits| all | carry(bits)) >> 63 == 1
    } else {
        let carry = |bits: &[u8; 4]| (u32::from_ne_bytes(*bits) & 0xff << 23) + (1 << 23);
        numbers.as_chunks().0.iter().fold(0, |all, bits| all | carry(bits)) >> 31 == 1
    }
}

/// A release store does not order earlier streaming stores; this does.
pub(crate) fn fence() {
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
    pub(super) const MIN_BYTES: usize = 8 * LINE;
    /// The hardware prefetcher stops at the end of each page.
    const READ_AHEAD: usize = 4096;
    const WRITE_AHEAD: usize = 512;

    /// # Safety
    /// As for `super::copy`, with at least `MIN_BYTES`.
    #[target_feature(enable = "avx2")]
    pub(super) unsafe fn copy(
        from: *const u8,
        to: *mut u8,
        bytes: usize,
        next: usize,
        stores: Stores,
    ) {
        let ahead = if bytes <= 2 * READ_AHEAD { next } else { READ_AHEAD };
        let start = to.align_offset(LINE);
        let end = bytes - (bytes - start) % LINE;
        // SAFETY: accesses stay within `bytes`, and stores are aligned. A prefetch never faults.
        unsafe {
            copy_nonoverlapping(from, to, start);
            for offset in (start..end).step_by(LINE) {
                _mm_prefetch(from.wrapping_add(offset + ahead).cast(), _MM_HINT_T1);
                let (source, target) =
                    (from.add(offset).cast::<__m256i>(), to.add(offset).cast::<__m256i>());
                let (low, high) = (_mm256_loadu_si256(source), _mm256_loadu_si256(source.add(1)));
                if stores == Stores::Streaming {
                    _mm256_stream_si256(target, low);
                    _mm256_stream_si256(target.add(1), high);
                } else {
                    let later = to.wrapping_add(offset + WRITE_AHEAD);
                    std::arch::asm!("prefetchw [{}]", in(reg) later, options(nostack, readonly, preserves_flags));
                    _mm256_store_si256(target, low);
                    _mm256_store_si256(target.add(1), high);
                }
            }
            copy_nonoverlapping(from.add(end), to.add(end), bytes - end);
        }
    }
}

#[cfg(test)]
mod tests {
    use gpuwhy_blas_core::Scalar;

    use super::*;

    #[test]
    fn every_alignment_and_length_copies_exactly_its_bytes() {
        let source: Vec<u8> = (0..9000).map(|i| (i % 251) as u8 + 1).collect();
        for stores in [Stores::Cached, Stores::Streaming] {
            for (start, bytes) in (0..64).flat_map(|start| [0, 511, 512, 8999].map(|n| (start, n)))
            {
                let mut target = vec![0; 9100];
                // SAFETY: both ranges are inside their vectors.
                unsafe { copy(source.as_ptr(), target[start..].as_mut_ptr(), bytes, 0, stores) };
                fence();
                let after = vec![0; 9100 - start - bytes];
                assert!(target == [&vec![0; start], &source[..bytes], &after].concat());
            }
        }
    }

    #[test]
    fn only_nans_and_infinities_are_non_finite() {
        for (scalar, largest) in [(Scalar::S, f32::MAX.into()), (Scalar::D, f64::MAX)] {
            let found = |value| has_non_finite(&scalar.encode([-1.0, value]), scalar.is_double());
            assert!([f64::NAN, f64::INFINITY, f64::NEG_INFINITY].into_iter().all(found));
            assert!(![0.0, largest, -largest].into_iter().any(found));
        }
    }
}
