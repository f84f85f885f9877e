//! What each Xid means.

use std::ops::RangeInclusive;
use std::sync::LazyLock;

use gpuwhy_evidence::{Xid, table};

/// Least grave first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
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

const RESET: &str = "Stop the jobs on that GPU and reset it as root, or reboot. If the error returns, send the hardware's vendor the file that nvidia-bug-report.sh writes.\n$ sudo nvidia-smi --gpu-reset -i GPU_NUMBER";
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
        "reboot" => {
            "Reboot the host. If it returns, check the power supply, the cooling and the card's seating or riser, and send the hardware's vendor the file that nvidia-bug-report.sh writes."
        }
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
            origin: match origin {
                "information" => Origin::Information,
                "handled-memory" => Origin::HandledMemory,
                "consequence" => Origin::Consequence,
                "application" => Origin::Application,
                "driver" => Origin::Driver,
                "firmware" => Origin::Firmware,
                "memory" => Origin::Memory,
                "hardware" => Origin::Hardware,
                _ => panic!("unknown origin {origin:?} in xids.tsv"),
            },
            advice: advice(action),
            meaning,
        })
        .collect()
});

pub(crate) fn find(xid: &Xid) -> Option<&'static Meaning> {
    MEANINGS
        .iter()
        .find(|meaning| !xid.switch && meaning.codes.iter().any(|codes| codes.contains(&xid.code)))
}

/// What Xid 154 asks for, least drastic first. The numbers are those of
/// https://github.com/NVIDIA/open-gpu-kernel-modules, in `_gpuRefreshRecoveryActionInLock`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Recovery {
    None,
    DrainPeers,
    ImexDomain,
    DrainAndReset,
    Reset,
    Reboot,
}

impl Recovery {
    pub(crate) fn of(xid: &Xid) -> Option<Self> {
        // A report without the number quotes the first line, which is the last if it is alone.
        let is_alone = xid.code == Xid::RECOVERY_ACTION_CHANGED && xid.count == 1;
        let quoted = || Xid::recovery_action_in(&xid.quote.text).filter(|_| is_alone);
        let by_number = [
            Self::None,
            Self::Reset,
            Self::Reboot,
            Self::DrainPeers,
            Self::DrainAndReset,
            Self::ImexDomain,
        ];
        by_number.get(xid.recovery_action.or_else(quoted)? as usize).copied()
    }

    pub(crate) fn need(self) -> &'static str {
        match self {
            Self::None => "no recovery action",
            Self::DrainPeers => "its peer traffic drained",
            Self::ImexDomain => "its IMEX domain recovered",
            Self::DrainAndReset => "a reset once its jobs have ended",
            Self::Reset => "a reset",
            Self::Reboot => "a reboot of the host",
        }
    }

    pub(crate) fn advice(self) -> &'static str {
        match self {
            Self::None => "Nothing: the driver says that the GPU is well.",
            Self::DrainPeers => {
                "Stop the jobs that copy between this GPU and others. The driver then logs the next action, which may be none."
            }
            Self::ImexDomain => {
                "Stop the jobs that use NVLink between nodes, and have the administrator recover the IMEX domain. The driver then logs the next action."
            }
            Self::DrainAndReset => {
                "Start no new job on that GPU, let those that run finish, and then reset it as root.\n$ sudo nvidia-smi --gpu-reset -i GPU_NUMBER"
            }
            Self::Reset => RESET,
            Self::Reboot => advice("reboot"),
        }
    }
}
