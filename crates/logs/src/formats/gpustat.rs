//! gpustat: `[0] Tesla T4 | 41'C, 7 % | 1021 / 15360 MB | ada:python/4242(1018M)`.

use std::sync::LazyLock;

use gpuwhy_evidence::{Fact, Process};
use regex::Regex;

use super::regex;
use super::smi_fields::{Field, GpuDraft};
use crate::sink::Sink;
use crate::spot::{Spot, head};

static ROW: LazyLock<Regex> = LazyLock::new(|| {
    regex(r"\[(\d+)\] ([^|\[]+)\|\s?(\d+)[^|]*?(\d+|\?\?) ?%[^|]*\|\s?(\d+)\s?/\s?(\d+)\s?$")
});
static PROCESS: LazyLock<Regex> = LazyLock::new(|| regex(r"(?::([^ /(]+))?(?:/(\d+))?\((\d+)M\)"));
/// The heading ends with the year and the driver.
static HEADING: LazyLock<Regex> =
    LazyLock::new(|| regex(r":\d\d (?:\d{4} )?(\d{3}\.\d+(?:\.\d+)?)\n[^\n]*$"));

pub(crate) fn row(_: &str, spot: Spot, sink: &mut Sink) -> Option<()> {
    let row = ROW.captures(spot.before())?;
    if &row[1] == "0"
        && let Some(heading) = HEADING.captures(&spot.before()[..row.get(0)?.start()])
    {
        sink.banner(Fact::new(
            heading[1].parse().ok()?,
            spot.saying(format!("driver {}", &heading[1])),
        ));
    }
    let mut draft = GpuDraft::default();
    let fields = [
        Field::Index,
        Field::Name,
        Field::Temperature,
        Field::Utilization,
        Field::MemoryUsed,
        Field::MemoryTotal,
    ];
    for (field, value) in fields.into_iter().zip(row.iter().skip(1).flatten()) {
        draft.set(field, value.as_str().trim(), spot);
    }
    let processes =
        PROCESS.captures_iter(head(spot.after(), 2048).split('[').next().unwrap_or_default());
    draft.gpu.processes = processes
        .map(|process| Process {
            name: process.get(1).map(|name| name.as_str().to_owned()),
            pid: process.get(2).and_then(|pid| pid.as_str().parse().ok()),
            memory_mib: process[3].parse().ok(),
        })
        .collect();
    sink.recognised("gpustat");
    sink.evidence.add_gpu(draft.finish());
    Some(())
}
