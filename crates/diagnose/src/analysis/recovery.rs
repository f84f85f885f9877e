//! The recovery action, such as a reset, that the driver asks for. It logs each change as Xid 154.

use gpuwhy_evidence::{Evidence, Gpu, Xid};

use crate::knowledge::xids;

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
    fn logged(xid: &Xid) -> Option<Self> {
        // Older saved reports lack the action, and quote only the first Xid 154. That is the latest
        // action only if it was logged once.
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

    /// As `nvidia-smi -q` shows it.
    pub(crate) fn shown(gpu: &Gpu) -> Option<Self> {
        Some(match gpu.recovery_action.as_ref()?.value.as_str() {
            "None" => Self::None,
            "Reset" => Self::Reset,
            "Reboot" => Self::Reboot,
            "Drain P2P" => Self::DrainPeers,
            "Drain and Reset" => Self::DrainAndReset,
            _ => return None,
        })
    }

    /// The latest action for this Xid's GPU, if the driver changed it at or after the Xid.
    pub(crate) fn since(evidence: &Evidence, xid: &Xid) -> Option<Self> {
        let from_it = evidence.xids.iter().skip_while(|other| !other.is_repeat_of(xid));
        let mut on_its_gpu = from_it.filter(|other| !other.switch && other.address == xid.address);
        let change = on_its_gpu.find(|other| other.code == Xid::RECOVERY_ACTION_CHANGED)?;
        let is_older = change.age_seconds.zip(xid.age_seconds).is_some_and(|(a, b)| a > b);
        // What nvidia-smi shows now comes first: the log keeps its old line after a reset.
        let gpu =
            evidence.gpus.iter().find(|gpu| gpu.address.is_some() && gpu.address == xid.address);
        gpu.and_then(Self::shown).or(Self::logged(change)).filter(|_| !is_older)
    }

    pub(crate) fn need(self) -> &'static str {
        match self {
            Self::None => "no recovery action",
            Self::DrainPeers => "a drain of peer traffic",
            Self::ImexDomain => "a recovery of the IMEX domain",
            Self::DrainAndReset => "a drain and a reset",
            Self::Reset => "a reset",
            Self::Reboot => "a reboot of the host",
        }
    }

    pub(crate) fn advice(self) -> &'static str {
        match self {
            Self::None => "Nothing: the driver says that the GPU is healthy.",
            Self::DrainPeers => {
                "Stop the jobs that copy between this GPU and others. The driver then logs the next action, which may be none."
            }
            Self::ImexDomain => {
                "Stop the jobs that use NVLink between nodes, and have the administrator recover the IMEX domain. The driver then logs the next action."
            }
            Self::DrainAndReset => {
                "Start no new job on that GPU, let those that run finish, and then reset it as root.\n$ sudo nvidia-smi --gpu-reset -i GPU_NUMBER"
            }
            Self::Reset => xids::RESET,
            Self::Reboot => xids::REBOOT,
        }
    }
}
