//! Copies between a matrix and a staging buffer. Host memory bandwidth limits a large call, and on
//! a shared host this loop with explicit prefetching is a sixth faster than memcpy.

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stores {
    Cached,
    /// Straight to memory, without reading the old contents first.
    Streaming,
}

/// Returns the largest `Scalar::magnitude`, which is free to find while the memory is awaited.
/// `next` is the distance from `from` to the source of the following copy, for prefetching.
///
/// # Safety
/// As for `copy_nonoverlapping`. Call `fence` before another thread reads the result.
pub(crate) unsafe fn copy(
    from: *const u8,
    to: *mut u8,
    bytes: usize,
    next: usize,
    stores: Stores,
    is_double: bool,
) -> u32 {
    #[cfg(target_arch = "x86_64")]
    if bytes >= x86::MIN_BYTES
        && to.addr().is_multiple_of(if is_double { 8 } else { 4 })
        && is_x86_feature_detected!("avx2")
    {
        // SAFETY: the caller's promise, and the CPU has the instructions.
        return unsafe { x86::copy(from, to, bytes, next, stores, is_double) };
    }
    let _ = (next, stores);
    // SAFETY: the caller's promise.
    unsafe { copy_plainly(from, to, bytes, is_double) }
}

/// # Safety
/// As for `copy_nonoverlapping`.
unsafe fn copy_plainly(from: *const u8, to: *mut u8, bytes: usize, is_double: bool) -> u32 {
    // SAFETY: the caller's promise.
    let numbers = unsafe {
        std::ptr::copy_nonoverlapping(from, to, bytes);
        std::slice::from_raw_parts(from, bytes)
    };
    let without_sign = |upper: u32| upper & u32::MAX >> 1;
    let of_double = |bits: &[u8; 8]| without_sign((u64::from_ne_bytes(*bits) >> 32) as u32);
    match is_double {
        true => numbers.as_chunks().0.iter().map(of_double).fold(0, u32::max),
        false => numbers
            .as_chunks()
            .0
            .iter()
            .map(|bits| without_sign(u32::from_ne_bytes(*bits)))
            .fold(0, u32::max),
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

    use super::{Stores, copy_plainly};

    const LINE: usize = 64;
    pub(super) const MIN_BYTES: usize = 8 * LINE;
    /// The hardware prefetcher stops at the end of each page.
    const READ_AHEAD: usize = 4096;
    const WRITE_AHEAD: usize = 512;

    /// # Safety
    /// As for `super::copy`, with at least `MIN_BYTES`, and `to` aligned for its numbers.
    #[target_feature(enable = "avx2")]
    pub(super) unsafe fn copy(
        from: *const u8,
        to: *mut u8,
        bytes: usize,
        next: usize,
        stores: Stores,
        is_double: bool,
    ) -> u32 {
        let mask =
            _mm256_set1_epi64x(if is_double { 0x7fff_ffff << 32 } else { 0x7fff_ffff_7fff_ffff });
        let mut largest = _mm256_setzero_si256();
        let ahead = if bytes <= 2 * READ_AHEAD { next } else { READ_AHEAD };
        let start = to.align_offset(LINE);
        let end = bytes - (bytes - start) % LINE;
        // SAFETY: accesses stay within `bytes`, and stores are aligned. A prefetch never faults.
        unsafe {
            let head = copy_plainly(from, to, start, is_double);
            for offset in (start..end).step_by(LINE) {
                _mm_prefetch(from.wrapping_add(offset + ahead).cast(), _MM_HINT_T1);
                let (source, target) =
                    (from.add(offset).cast::<__m256i>(), to.add(offset).cast::<__m256i>());
                let (low, high) = (_mm256_loadu_si256(source), _mm256_loadu_si256(source.add(1)));
                let both =
                    _mm256_max_epu32(_mm256_and_si256(low, mask), _mm256_and_si256(high, mask));
                largest = _mm256_max_epu32(largest, both);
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
            let tail = copy_plainly(from.add(end), to.add(end), bytes - end, is_double);
            std::mem::transmute::<__m256i, [u32; 8]>(largest)
                .into_iter()
                .fold(head.max(tail), u32::max)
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
                unsafe {
                    copy(source.as_ptr(), target[start..].as_mut_ptr(), bytes, 0, stores, true)
                };
                fence();
                let after = vec![0; 9100 - start - bytes];
                assert!(target == [&vec![0; start], &source[..bytes], &after].concat());
            }
        }
    }

    #[test]
    fn the_largest_magnitude_is_found_wherever_it_is() {
        for scalar in [Scalar::S, Scalar::D] {
            for (position, value) in
                (0..300).zip([-7.5, f64::NAN, f64::NEG_INFINITY].iter().cycle())
            {
                let source =
                    scalar.encode((0..300).map(|at| if at == position { *value } else { -0.3 }));
                let mut target = vec![0u64; 308];
                let to = target[position % 8..].as_mut_ptr().cast();
                // SAFETY: both ranges are inside their vectors.
                let found = unsafe {
                    copy(source.as_ptr(), to, source.len(), 0, Stores::Cached, scalar.is_double())
                };
                assert_eq!(found, scalar.magnitude(*value));
            }
        }
    }
}
