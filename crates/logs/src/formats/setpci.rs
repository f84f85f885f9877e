//! The ACS control register as setpci prints it. A command that writes the register is no evidence.

use gpuwhy_evidence::{Fact, PciAddress, PciDevice};

use crate::sink::Sink;
use crate::span::{Span, head};

/// The register by name, and at its offset in PLX switches; then the same in `setpci -v`.
pub(crate) const ANCHORS: [&str; 5] =
    ["ECAP_ACS+0x6.w", "ECAP_ACS+6.w", "f2a.w", "(ecap 000d @", "@f2a ="];

fn register(word: &str) -> Option<u16> {
    u16::from_str_radix(word, 16).ok().filter(|value| word.len() == 4 && *value < 0x80)
}

pub(crate) fn reading(phrase: &str, span: Span, sink: &mut Sink) -> Option<()> {
    let mut slots = span.before_in_line().rsplit(' ').filter(|word| word.contains('.'));
    let address = slots.find_map(|word| word.parse::<PciAddress>().ok());
    let mut lines = head(span.after(), 400).lines();
    let rest_of_line = lines.next()?;
    let values: Vec<u16> = if phrase.ends_with(".w") {
        if rest_of_line.starts_with('=') {
            return None;
        }
        // A shell loop over several devices prints one value on each line.
        let output = lines.filter(|line| !line.starts_with("[sudo]") && *line != "done");
        output.map_while(register).collect()
    } else {
        let value =
            if phrase.ends_with('=') { rest_of_line } else { rest_of_line.split_once('=')?.1 };
        vec![register(value.trim())?]
    };
    for value in values {
        let quote = span.quote_as(format!("setpci read the ACS control register as {value:04x}"));
        let acs_control = Some(Fact::new(value, quote.clone()));
        let device = PciDevice { address, acs_control, quote, ..PciDevice::default() };
        sink.evidence_from("setpci").add_pci_device(device);
    }
    Some(())
}
