//! From an offset in a function's bytecode to its line. The formats are described in CPython's
//! Objects/lnotab_notes.txt and InternalDocs/code_objects.md.

/// How many lines after the function's first the instruction at this byte is. One without a line
/// gets that of the instruction before it.
pub(super) fn lines_after_first(minor: u8, table: &[u8], offset: u64) -> i64 {
    let (mut end, mut line) = (0, 0);
    if minor <= 10 {
        for pair in table.chunks_exact(2) {
            let (bytes, lines) = (u64::from(pair[0]), i64::from(pair[1] as i8));
            // In 3.9 a pair is the step to the next line. In 3.10 it is the next line and its length.
            if offset < if minor == 9 { end + bytes } else { end } {
                break;
            }
            end += bytes;
            line += if minor == 10 && lines == -128 { 0 } else { lines };
        }
        return line;
    }
    // Only the first byte of an entry has its top bit set.
    for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
        if offset < end {
            break;
        }
        end += 2 * u64::from((entry[0] & 7) + 1);
        line += match entry[0] >> 3 & 15 {
            form @ 10..=12 => i64::from(form - 10),
            13 | 14 => signed_varint(&entry[1..]),
            _ => 0,
        };
    }
    line
}

/// Six bits in each byte, the lowest first, and the sign in the lowest bit of all.
fn signed_varint(bytes: &[u8]) -> i64 {
    let length = bytes.iter().position(|byte| byte & 0x40 == 0).map_or(0, |last| last + 1);
    let digits = bytes[..length.min(6)].iter().rev();
    let value = digits.fold(0, |value, byte| value << 6 | i64::from(byte & 0x3f));
    if value & 1 == 1 { -(value >> 1) } else { value >> 1 }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    #[test]
    fn each_format_gives_the_line_of_each_instruction() {
        // Two instructions on the first line, one 100 lines further, and one back on the second line.
        let v3_9 = [4, 100, 2, -99_i8 as u8];
        let v3_10 = [4, 0, 2, 100, 2, -99_i8 as u8];
        let v3_11 = [0x81, 0, 0xe8, 0x48, 3, 0xe8, 0x47, 3];
        for (minor, table) in [(9, &v3_9[..]), (10, &v3_10), (11, &v3_11)] {
            let lines = [0, 2, 4, 6].map(|offset| lines_after_first(minor, table, offset));
            assert_eq!(lines, [0, 0, 100, 1], "3.{minor}");
        }
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn entries_after_an_instruction_do_not_change_its_line(
            minor in 9..15_u8,
            pairs in prop::collection::vec(any::<[u8; 2]>(), 0..40),
            more in prop::collection::vec(any::<u8>(), 0..40),
        ) {
            let table = [&[0x82, 0], pairs.as_flattened()].concat();
            let longer = [&table[..], &[0x80], &more].concat();
            prop_assert_eq!(lines_after_first(minor, &table, 2), lines_after_first(minor, &longer, 2));
            prop_assert!(lines_after_first(minor, &longer, u64::MAX).abs() < 1 << 44);
        }
    }
}
