//! A path as a string that loses nothing, so that a command can name a file whose name is not
//! UTF-8. Each stray byte becomes a private-use character, which reports show as U+FFFD.

use std::path::Path;

/// The character for byte 0, in a private-use plane.
const FIRST: u32 = 0x10_fe00;

pub fn of(path: &Path) -> String {
    let mut text = String::new();
    for chunk in path.as_os_str().as_encoded_bytes().utf8_chunks() {
        text += chunk.valid();
        let stand_in = |byte: &u8| char::from_u32(FIRST + u32::from(*byte));
        text.extend(chunk.invalid().iter().filter_map(stand_in));
    }
    text
}

/// The byte that a character stands for.
pub fn byte_of(c: char) -> Option<u8> {
    u32::from(c).checked_sub(FIRST)?.try_into().ok()
}
