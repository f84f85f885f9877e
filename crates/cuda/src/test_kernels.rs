//! The kernels of `probe`, and the results that they must give.

pub(crate) const BLOCK_THREADS: usize = 256;
const CHAINS: u64 = 8;
const STEPS_PER_LOOP: u64 = 32;
/// More would take the sum of the chains past the integers that FP32 holds exactly.
pub const MAX_LOOPS: u64 = 1 << 15;
pub const FLOPS_PER_LOOP: u64 = 2 * CHAINS * STEPS_PER_LOOP;

/// PTX that loads the parameters, and computes this thread's first index and the stride.
const PROLOGUE: &str = "ld.param.u64 %base, [start];
    ld.param.u64 %wide, [words];
    cvt.u32.u64 %n, %wide;
    ld.param.u64 %wide, [seed];
    cvt.u32.u64 %s, %wide;
    mov.u32 %i, %tid.x;
    mov.u32 %block, %ctaid.x;
    mov.u32 %size, %ntid.x;
    mad.lo.u32 %i, %block, %size, %i;
    mov.u32 %stride, %nctaid.x;
    mul.lo.u32 %stride, %stride, %size;";
/// PTX that computes the pattern's word for index `%i` in `%x`, and its address in `%at`.
const PATTERN: &str = "setp.ge.u32 %done, %i, %n;
    @%done bra end;
    xor.b32 %x, %i, %s;
    mul.lo.u32 %x, %x, 2654435761;
    shr.u32 %y, %x, 15;
    xor.b32 %x, %x, %y;
    mul.wide.u32 %wide, %i, 4;
    add.u64 %at, %base, %wide;";

pub(crate) fn ptx() -> String {
    let step = |n| format!("fma.rn.TYPE %x{0}, %x{0}, %one, %one;\n", n % CHAINS);
    let chains: String = (0..CHAINS * STEPS_PER_LOOP).map(step).collect();
    let arithmetic = include_str!("arithmetic.ptx").replace("CHAINS", &chains);
    let patterns = include_str!("patterns.ptx").replace("PROLOGUE", PROLOGUE);
    let patterns = patterns.replace("PATTERN", PATTERN);
    patterns + &arithmetic.replace("TYPE", "f32") + &arithmetic.replace("TYPE", "f64")
}

/// Two seeds give different words at every index, so stale data never passes.
fn pattern(index: usize, seed: u32) -> u32 {
    let mixed = (index as u32 ^ seed).wrapping_mul(2_654_435_761);
    mixed ^ mixed >> 15
}

/// Overwrites the words that differ from the pattern, and returns how many there were.
pub fn repair_pattern(words: &mut [u32], seed: u32) -> usize {
    let is_wrong = |(index, word): &(usize, &u32)| **word != pattern(*index, seed);
    let wrong = words.iter().enumerate().filter(is_wrong).count();
    if wrong > 0 {
        words.iter_mut().enumerate().for_each(|(index, word)| *word = pattern(index, seed));
    }
    wrong
}

pub fn count_wrong_sums(sums: &[u32], loops: u64) -> usize {
    sums.iter().enumerate().filter(|(thread, sum)| **sum != sum_of_chains(*thread, loops)).count()
}

/// What a thread of an arithmetic kernel writes.
fn sum_of_chains(thread: usize, loops: u64) -> u32 {
    let first = (thread % BLOCK_THREADS) as u64;
    (0..CHAINS).map(|chain| first + chain + loops * STEPS_PER_LOOP).sum::<u64>() as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_sum_is_exact_in_single_precision() {
        assert!(sum_of_chains(BLOCK_THREADS - 1, MAX_LOOPS) < 1 << f32::MANTISSA_DIGITS);
    }
}
