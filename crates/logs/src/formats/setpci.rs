//! The ACS control register as setpci prints it. Commands that write it show nothing.

use gpuwhy_evidence::{Fact, PciAddress, PciDevice};

use crate::sink::Sink;
use crate::spot::{Spot, head};

/// The register by name, and at its offset in PLX switches; then the same in `setpci -v`.
pub(crate) const ANCHORS: [&str; 5] =
    ["ECAP_ACS+0x6.w", "ECAP_ACS+6.w", "f2a.w", "(ecap 000d @", "@f2a ="];

fn register(word: &str) -> Option<u16> {
    u16::from_str_radix(word, 16).ok().filter(|value| word.len() == 4 && *value < 0x80)
}

pub(crate) fn reading(phrase: &str, spot: Spot, sink: &mut Sink) -> Option<()> {
    let address = spot
        .before_in_line()
        .split(' ')
        .rev()
        .filter(|word| word.contains('.'))
        .find_map(|word| word.parse::<PciAddress>().ok());
    let mut lines = head(spot.after(), 400).lines();
    let rest_of_line = lines.next()?;
    let values: Vec<u16> = if phrase.ends_with(".w") {
        (!rest_of_line.starts_with('=')).then_some(())?;
        lines
            .filter(|line| !line.starts_with("[sudo]") && *line != "done")
            .map_while(register)
            .collect()
    } else {
        let value =
            if phrase.ends_with('=') { rest_of_line } else { rest_of_line.split_once('=')?.1 };
        vec![register(value.trim())?]
    };
    for value in values {
        let quote = spot.saying(format!("setpci read the ACS control register as {value:04x}"));
        let acs_control = Some(Fact::new(value, quote.clone()));
        sink.recognised("setpci");
        sink.evidence.add_pci_device(PciDevice {
            address,
            acs_control,
            quote,
            ..PciDevice::default()
        });
    }
    Some(())
}
