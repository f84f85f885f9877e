//! gpustat: `[0] Tesla T4 | 41'C, 7 % | 1021 / 15360 MB | ada:python/4242(1018M)`.

use std::sync::LazyLock;

use gpuwhy_evidence::{Fact, Process};
use regex::Regex;

use super::regex;
use super::smi_fields::Field::{Index, MemoryTotal, MemoryUsed, Name, Temperature, Utilization};
use super::smi_fields::GpuBuilder;
use crate::sink::Sink;
use crate::span::{Span, head};

static ROW: LazyLock<Regex> = LazyLock::new(|| {
    regex(r"\[(\d+)\] ([^|\[]+)\|\s?(\d+)[^|]*?(\d+|\?\?) ?%[^|]*\|\s?(\d+)\s?/\s?(\d+)\s?$")
});
static PROCESS: LazyLock<Regex> = LazyLock::new(|| regex(r"(?::([^ /(]+))?(?:/(\d+))?\((\d+)M\)"));
/// The heading ends with the year and the driver.
static HEADING: LazyLock<Regex> =
    LazyLock::new(|| regex(r":\d\d (?:\d{4} )?(\d{3}\.\d+(?:\.\d+)?)\n[^\n]*$"));

pub(crate) fn row(_: &str, span: Span, sink: &mut Sink) -> Option<()> {
    let row = ROW.captures(span.before())?;
    if &row[1] == "0"
        && let Some(heading) = HEADING.captures(&span.before()[..row.get(0)?.start()])
    {
        let quote = span.quote_as(format!("driver {}", &heading[1]));
        sink.add_driver_banner(Fact::new(heading[1].parse().ok()?, quote));
    }
    let mut builder = GpuBuilder::default();
    let columns = [Index, Name, Temperature, Utilization, MemoryUsed, MemoryTotal];
    for (field, value) in columns.into_iter().zip(row.iter().skip(1).flatten()) {
        builder.set(field, value.as_str().trim(), span);
    }
    let rest_of_row = head(span.after(), 2048).split('[').next().unwrap_or_default();
    for process in PROCESS.captures_iter(rest_of_row) {
        builder.gpu.processes.push(Process {
            name: process.get(1).map(|name| name.as_str().to_owned()),
            pid: process.get(2).and_then(|pid| pid.as_str().parse().ok()),
            memory_mib: process[3].parse().ok(),
        });
    }
    builder.record("gpustat", sink);
    Some(())
}
