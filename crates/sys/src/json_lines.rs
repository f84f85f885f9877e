//! How a child that calls the driver answers its parent: one line of JSON at a time.

use std::io::{self, BufRead, BufReader, Read, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

pub fn send(message: &impl Serialize) -> io::Result<()> {
    // The leading line break separates it from anything that a library has printed.
    let line = format!("\n{}\n", serde_json::to_string(message)?);
    io::stdout().lock().write_all(line.as_bytes())
}

/// Skips every line that is not a message.
pub fn receive<T: DeserializeOwned>(child: impl Read) -> impl Iterator<Item = T> {
    let lines = BufReader::new(child).split(b'\n').map_while(Result::ok);
    lines.filter_map(|line| serde_json::from_slice(&line).ok())
}
