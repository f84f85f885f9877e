use std::io;

use sha2::{Digest, Sha256};

/// Copies all of `from`, and returns its length and its SHA-256 in hex.
pub fn copy_hashed(from: &mut impl io::Read, to: &mut impl io::Write) -> io::Result<(u64, String)> {
    let (mut hasher, mut buffer, mut total) = (Sha256::new(), vec![0; 64 << 10], 0);
    while let length @ 1.. = from.read(&mut buffer)? {
        hasher.update(&buffer[..length]);
        to.write_all(&buffer[..length])?;
        total += length as u64;
    }
    Ok((total, format!("{:x}", hasher.finalize())))
}
