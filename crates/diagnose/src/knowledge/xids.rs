//! What each Xid, the code of an error that the kernel driver logs, means.

use std::ops::RangeInclusive;
use std::sync::LazyLock;

use gpuwhy_evidence::{Xid, table};

/// Where the fault lies, least severe first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::EnumString)]
#[strum(serialize_all = "kebab-case")]
pub(crate) enum Origin {
    Information,
    HandledMemory,
    Consequence,
    Application,
    Driver,
    Firmware,
    Memory,
    Hardware,
}

pub(crate) struct Meaning {
    codes: Vec<RangeInclusive<u32>>,
    pub origin: Origin,
    pub advice: &'static str,
    pub meaning: &'static str,
}

pub(crate) const RESET: &str = "Stop the jobs on that GPU and reset it as root, or reboot. If the error returns, send the hardware's vendor the file that nvidia-bug-report.sh writes.\n$ sudo nvidia-smi --gpu-reset -i GPU_NUMBER";
pub(crate) const REBOOT: &str = "Reboot the host. If it returns, check the power supply, the cooling and the card's seating or riser, and send the hardware's vendor the file that nvidia-bug-report.sh writes.";
pub(crate) const REPORT: &str = "Nothing, unless it repeats. Then try the newest driver of the same series, and send NVIDIA the file that nvidia-bug-report.sh writes.";

fn advice(action: &str) -> &'static str {
    match action {
        "none" => "Nothing, unless a job failed at that time.",
        "report" => REPORT,
        "reset" => RESET,
        "restart-job" => {
            "Restart the job. If it happens with other programs too, or always on this one GPU, suspect the driver or the card."
        }
        "debug-job" => {
            "This is usually the program's own bug. If it happens with other programs too, or always on this one GPU, suspect the driver or the card. To find the faulty kernel:\n$ compute-sanitizer COMMAND"
        }
        "as-named" => {
            "Do what the last such line names after `to`; for None, nothing. `nvidia-smi -q` shows the present one as GPU Recovery Action."
        }
        "cables" => "Power the machine off and check the GPU's power cables.",
        "reboot" => REBOOT,
        _ => panic!("unknown action {action:?} in xids.tsv"),
    }
}

static MEANINGS: LazyLock<Vec<Meaning>> = LazyLock::new(|| {
    let range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        table::required(first)..=table::required(last)
    };
    table::rows(include_str!("../../data/xids.tsv"))
        .map(|[codes, origin, action, meaning]| Meaning {
            codes: codes.split(',').map(range).collect(),
            origin: table::required(origin),
            advice: advice(action),
            meaning,
        })
        .collect()
});

pub(crate) fn find(xid: &Xid) -> Option<&'static Meaning> {
    let has_code = |row: &&Meaning| row.codes.iter().any(|codes| codes.contains(&xid.code));
    MEANINGS.iter().find(has_code).filter(|_| !xid.switch)
}
