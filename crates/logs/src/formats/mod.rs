//! The parsers for output that has a structure. Single messages are rows of `data/messages.tsv`.

mod environment;
mod gpustat;
pub(crate) mod kernel;
mod lspci;
mod lspci_tree;
mod matrices;
mod pci;
mod ranks;
mod setpci;
mod smi_csv;
mod smi_fields;
mod smi_query;
mod smi_table;
mod smi_xml;
mod topology;

use regex::{Regex, RegexBuilder};

use super::sink::Sink;
use super::spot::Spot;

/// A parser reads short output around its anchor. For output of any length it asks to follow the
/// lines, from the anchor's own onward.
pub(crate) trait Parser {
    fn anchors(&self) -> Vec<&'static str>;

    /// Returns whether to follow the lines.
    fn anchor(&mut self, phrase: &'static str, spot: Spot, sink: &mut Sink) -> bool;

    /// Returns whether to go on following.
    fn line(&mut self, _line: Spot, _sink: &mut Sink) -> bool {
        false
    }

    /// Records what is half read.
    fn flush(&mut self, _sink: &mut Sink) {}
}

/// A parser without state.
struct AtAnchor {
    anchors: Vec<&'static str>,
    parse: fn(&'static str, Spot, &mut Sink) -> Option<()>,
}

impl Parser for AtAnchor {
    fn anchors(&self) -> Vec<&'static str> {
        self.anchors.clone()
    }

    fn anchor(&mut self, phrase: &'static str, spot: Spot, sink: &mut Sink) -> bool {
        (self.parse)(phrase, spot, sink);
        false
    }
}

pub(crate) fn all() -> Vec<Box<dyn Parser>> {
    let at =
        |anchors: &[&'static str], parse| Box::new(AtAnchor { anchors: anchors.to_vec(), parse });
    vec![
        at(&smi_table::ROW_ANCHORS, smi_table::gpu_row),
        at(&["Process name"], smi_table::processes),
        Box::<smi_query::SmiQuery>::default(),
        Box::<smi_xml::SmiXml>::default(),
        Box::<smi_csv::SmiCsv>::default(),
        at(&smi_csv::NAME_ANCHORS, smi_csv::row_without_header),
        at(&["GPU0 X"], topology::matrix),
        at(&topology::NVLINK_ANCHORS, topology::nvlinks),
        at(&["MB |"], gpustat::row),
        Box::<lspci::Lspci>::default(),
        Box::<lspci_tree::LspciTree>::default(),
        at(&setpci::ANCHORS, setpci::reading),
        at(&["Xid ("], kernel::xid),
        at(&["caused by previous Xid"], kernel::earlier_xid),
        at(&["] type 00 class 0x"], kernel::pci_device),
        at(&["fallen off the bus"], kernel::lost_gpu),
        at(&["IO_PAGE_FAULT", "] Request device ["], kernel::iommu_fault),
        at(&matrices::anchors(), matrices::matrix),
        at(&matrices::ACCESS_ANCHORS, matrices::access),
        at(&["cudaMemcpyPeer / cudaMemcpy between GPU"], matrices::simple_copy),
        Box::<ranks::Ranks>::default(),
        at(&gpuwhy_evidence::variables::names().collect::<Vec<_>>(), environment::variable),
    ]
}

/// The number that `text` starts with: 16 for `16x`, nothing for `N/A`.
fn leading_number<T: std::str::FromStr>(text: &str) -> Option<T> {
    text[..text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len())].parse().ok()
}

/// The first word after `label`.
fn word_after<'a>(text: &'a str, label: &str) -> Option<&'a str> {
    text.split_once(label)?.1.split_ascii_whitespace().next()
}

/// Compiles a pattern with ASCII classes, which is far quicker than with Unicode's.
fn regex(pattern: &str) -> Regex {
    let ascii =
        pattern.replace(r"\d", "[0-9]").replace(r"\s", r"[ \n]").replace(r"\b", r"(?-u:\b)");
    RegexBuilder::new(&ascii).build().expect("a valid pattern")
}
