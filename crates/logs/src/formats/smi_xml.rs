//! `nvidia-smi -q -x`. Pasted XML is rarely well-formed, so an XML parser would refuse it.

use super::BlockParser;
use super::smi_fields::{Field, GpuBuilder, XML_NAMES};
use crate::sink::Sink;
use crate::span::Span;

const MAX_DEPTH: usize = 12;
/// The document has ended after this much text without a tag.
const MAX_PENDING_BYTES: usize = 1024;

#[derive(Default)]
pub(crate) struct SmiXml {
    /// The open elements, from `gpu` down.
    path: Vec<String>,
    /// Text since the last whole tag.
    pending: String,
    builder: GpuBuilder,
}

/// The field of an element, given its path below `gpu`.
fn field(path: &[&str]) -> Option<Field> {
    let is_uncorrectable = |counter: &[&str]| {
        counter == ["double_bit", "total"] || counter.concat().contains("uncorrectable")
    };
    let (name, parents) = path.split_last()?;
    let mut known = XML_NAMES.iter().filter(|known| known.name == *name);
    match path {
        ["clocks_throttle_reasons" | "clocks_event_reasons", tag] => {
            Some(Field::any_reason(tag.split_once("_reason_")?.1))
        }
        ["ecc_errors", "volatile", rest @ ..] if is_uncorrectable(rest) => {
            Some(Field::VolatileErrors)
        }
        ["ecc_errors", "aggregate", rest @ ..] if is_uncorrectable(rest) => {
            Some(Field::AggregateErrors)
        }
        _ => known.find(|known| path_matches(known.parent, parents)).map(|known| known.field),
    }
}

fn path_matches(pattern: Option<&str>, path: &[&str]) -> bool {
    let parts = || pattern.into_iter().flat_map(|pattern| pattern.split('/'));
    let is_alike = parts().zip(path).all(|(part, name)| part == "*" || part == *name);
    pattern == Some("**") || is_alike && parts().count() == path.len()
}

impl SmiXml {
    fn tag(&mut self, tag: &str, text: &str, line: Span, sink: &mut Sink) {
        if let Some(id) = tag.strip_prefix("gpu id=") {
            self.flush(sink);
            self.path = vec!["gpu".to_owned()];
            self.builder.set(Field::Address, id.trim_matches('"'), line);
        } else if let Some(name) = tag.strip_prefix('/') {
            let Some(depth) = self.path.iter().rposition(|open| open == name.trim()) else {
                return;
            };
            let below_gpu: Vec<&str> =
                self.path[..=depth].iter().skip(1).map(String::as_str).collect();
            if let Some(field) = field(&below_gpu) {
                self.builder.set(field, text.trim(), line);
            }
            self.path.truncate(depth);
        } else if (1..MAX_DEPTH).contains(&self.path.len()) && !tag.ends_with('/') {
            self.path.push(tag.trim().to_owned());
        }
    }
}

impl BlockParser for SmiXml {
    fn on_anchor(&mut self, _: &'static str, _: Span, _: &mut Sink) -> bool {
        true
    }

    fn on_line(&mut self, line: Span, sink: &mut Sink) -> bool {
        let mut text = std::mem::take(&mut self.pending);
        text.push_str(line.line_text());
        let mut rest = text.as_str();
        while let Some((before, tail)) = rest.split_once('<')
            && let Some((tag, tail)) = tail.split_once('>')
        {
            self.tag(tag, before, line, sink);
            rest = tail;
        }
        let more = rest.len() < MAX_PENDING_BYTES && (!self.path.is_empty() || rest.contains('<'));
        if more {
            self.pending = format!("{rest} ");
        } else {
            self.path.clear();
        }
        more
    }

    fn flush(&mut self, sink: &mut Sink) {
        std::mem::take(&mut self.builder).record("nvidia-smi -q -x", sink);
    }
}
