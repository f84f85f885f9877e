use crate::rules::prelude::*;
use gpuwhy_evidence::{Clocks, Throttle};

pub(crate) const RULE: Rule = Rule {
    id: FindingId::GpuThrottled,
    title: "The GPU's clocks are held down",
    detects: "A power brake, a thermal or hardware slowdown, a power limit set below its default, or a clock under 30% of the maximum under load, whatever reason the driver gives. Running at the default power limit is normal, and so are low clocks when idle. For a watched job, only what lasted for a tenth of its work counts.",
    matters: "A hardware slowdown halves the clock or worse, while utilisation still reads 100%.",
    example: Example::Pasted(
        "Clocks Event Reasons\n    HW Slowdown : Active\n        HW Thermal Slowdown : Active",
    ),
    fix: "Check the cooling or the power supply, or restore the setting, as the finding says. This shows the reasons while a job runs:\n$ nvidia-smi -q -d PERFORMANCE",
    sources: &[sources::NVIDIA_SMI],
    causes: &[FindingId::GpuUnderperforms],
    check,
};

const BUSY_PERCENT: u32 = 50;
const FULL_PERCENT: u32 = 90;
/// GeForce cards compute in P2, and the others in P0.
const COMPUTE_STATE: u32 = 2;
/// Below any card's base clock. A T4's is 37% of its maximum.
const LOW_CLOCK_SHARE: f64 = 0.3;
/// Most cards have begun to slow down by this temperature.
const HOT_CELSIUS: u32 = 90;
const COOL_CELSIUS: u32 = 60;

const COOLING: &str =
    "Check the fans, the airflow and the dust. A passively cooled card needs a server's airflow.";

const UNEXPLAINED: &str = "a low clock under load";
const OTHER_FIX: &str = "Look again under load with `nvidia-smi -q -d PERFORMANCE,CLOCK,UTILIZATION`. If the clock stays low and nobody meant to lock it, reset it. If that does not help, reboot, and then send the hardware's vendor the file that nvidia-bug-report.sh writes.\n$ sudo nvidia-smi --reset-gpu-clocks{gpus}";

/// Healthy GPUs show these too, at clocks near their maximum.
fn other_reason(clocks: &Clocks) -> Option<&'static str> {
    let reasons = [
        (Throttle::BoardLimit, "the board's limit"),
        (Throttle::Reliability, "the reliability policy"),
        (Throttle::DisplayClock, "the display's clock setting"),
        (Throttle::SyncBoost, "another GPU of its sync-boost group"),
        (Throttle::Unknown, "a reason that gpuwhy does not know"),
    ];
    reasons.into_iter().find(|(reason, _)| clocks.held_by(*reason)).map(|(_, what)| what)
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Cause {
    severity: Severity,
    confidence: Confidence,
    what: &'static str,
    fix: &'static str,
}

fn cause(gpu: &Gpu) -> Option<Cause> {
    let found = |severity, confidence, what, fix| Some(Cause { severity, confidence, what, fix });
    let clocks = &gpu.clocks.clone().unwrap_or_default();
    let is_idle = clocks.held_by(Throttle::Idle)
        || clocks.performance_state >= Some(8) && clocks.load_percent() < Some(BUSY_PERCENT);
    let is_low = (clocks.sm_mhz.zip(clocks.max_sm_mhz))
        .is_some_and(|(now, max)| f64::from(now) < f64::from(max) * LOW_CLOCK_SHARE);
    let is_slow = is_low && clocks.load_percent() >= Some(BUSY_PERCENT);
    // A desktop can keep a GPU half busy in a low state, which it leaves as soon as more is asked.
    let is_full = clocks.load_percent() >= Some(FULL_PERCENT);
    let computes = clocks.performance_state.map(|state| state <= COMPUTE_STATE);
    let is_held = is_slow && !is_idle && (is_full || computes != Some(false));
    let is_unexplained = is_held && (is_full || computes == Some(true));
    let may_be_held =
        is_low && !is_idle && computes == Some(true) && clocks.load_percent().is_none();
    if clocks.reasons.is_none() {
        let is_hot = gpu.usage.as_ref().is_some_and(|usage| {
            usage.temperature_celsius >= Some(HOT_CELSIUS)
                && usage.utilization_percent >= Some(BUSY_PERCENT)
        });
        let by_heat = found(Warning, Possible, "heat", COOLING).filter(|_| is_hot);
        return by_heat
            .or(found(Warning, Possible, UNEXPLAINED, OTHER_FIX).filter(|_| is_unexplained));
    }
    let lowered = clocks
        .power_limit_watts
        .zip(clocks.default_power_limit_watts)
        .is_some_and(|(limit, default)| limit < default);
    let limit_fix = "Ask the administrator whether the limit was lowered on purpose. If not, restore the default. Risk: the power supply and the cooling must be able to take it.\n$ sudo nvidia-smi --power-limit=WATTS{gpus}";
    if clocks.held_by(Throttle::PowerBrake) {
        found(
            Error,
            Certain,
            "an external power brake",
            "The server is telling the GPU to slow down, so the fault is not the GPU's. Check the server's power supplies and cables, and the log and firmware of its management controller (BMC).",
        )
    } else if clocks.held_by(Throttle::HardwareThermal) {
        found(Error, Certain, "overheating", COOLING)
    } else if clocks.held_by(Throttle::HardwareSlowdown) && clocks.under_test == Some(true) {
        found(
            Error,
            Certain,
            "lasting protection against heat or power faults (HW Slowdown)",
            "Check the cooling and the power supply.",
        )
    } else if clocks.held_by(Throttle::HardwareSlowdown) {
        found(
            Warning,
            Likely,
            "protection against heat or power faults (HW Slowdown)",
            "Look again under load, since this also shows briefly while clocks change. If it stays, check the cooling and the power supply.",
        )
    } else if clocks.held_by(Throttle::SoftwareThermal) {
        // Notebooks show this reason while they are cold and idle.
        let celsius = gpu.usage.as_ref().and_then(|usage| usage.temperature_celsius);
        let rests =
            clocks.load_percent() == Some(0) && celsius.is_some_and(|own| own < COOL_CELSIUS);
        found(Warning, Certain, "the temperature limit", COOLING).filter(|_| !is_idle && !rests)
    } else if lowered && clocks.held_by(Throttle::PowerCap) && !is_idle {
        found(Warning, Certain, "a power limit below the default", limit_fix)
    } else if is_slow && clocks.held_by(Throttle::ApplicationClocks) {
        found(
            Warning,
            Likely,
            "a clock setting",
            "If nobody meant to set it, reset the clocks. The first command is for locked clocks, and the second for the application clocks of older drivers.\n$ sudo nvidia-smi --reset-gpu-clocks{gpus}\n$ sudo nvidia-smi --reset-applications-clocks{gpus}",
        )
    } else if is_slow && clocks.held_by(Throttle::PowerCap) {
        found(
            Warning,
            Likely,
            "an unusually tight power cap",
            "Compare the power draw with the limit in `nvidia-smi -q`. On a notebook, plug in the charger and choose the performance profile.",
        )
    } else if let Some(what) = other_reason(clocks).filter(|_| is_held || may_be_held) {
        found(Warning, if is_held { Likely } else { Possible }, what, OTHER_FIX)
    } else if is_unexplained {
        found(Warning, Possible, UNEXPLAINED, OTHER_FIX)
    } else {
        found(Note, Possible, "a power limit below the default", limit_fix).filter(|_| lowered)
    }
}

fn figures(gpu: &Gpu) -> String {
    let clocks = gpu.clocks.clone().unwrap_or_default();
    let speed = clocks.sm_mhz.map(|now| {
        clocks
            .max_sm_mhz
            .map_or(format!("clock {now} MHz"), |max| format!("clock {now} of {max} MHz"))
    });
    let limit = clocks
        .power_limit_watts
        .zip(clocks.default_power_limit_watts)
        .filter(|(limit, default)| limit < default);
    let heat = gpu.usage.as_ref().and_then(|usage| usage.temperature_celsius);
    words::joined([
        speed,
        limit.map(|(limit, default)| format!("power limit {limit} W of {default} W")),
        heat.map(|celsius| format!("{celsius} C")),
    ])
}

/// For a watched job, an upper bound: as if its kernels would have run at the highest clock.
fn cost(evidence: &Evidence, gpu: &Gpu) -> Option<f64> {
    let used = crate::analysis::job::watched(evidence)?
        .gpus
        .iter()
        .find(|used| used.index == gpu.index)?;
    let (now, max) = gpu.clocks.as_ref().and_then(|clocks| clocks.sm_mhz.zip(clocks.max_sm_mhz))?;
    Some(used.throttled_seconds * (1.0 - f64::from(now) / f64::from(max.max(1))).max(0.0))
}

fn check(evidence: &Evidence) -> Option<Draft> {
    let mut held: Vec<(&Gpu, Cause)> =
        evidence.gpus.iter().filter_map(|gpu| Some((gpu, cause(gpu)?))).collect();
    held.sort_by_key(|(_, cause)| std::cmp::Reverse(*cause));
    let &(first, worst) = held.first()?;
    held.retain(|(_, cause)| cause.severity > Note || worst.severity == Note);
    let alike = held.iter().filter(|(_, cause)| *cause == worst).map(|(gpu, _)| *gpu);
    let verb = if worst.confidence == Possible { "may slow" } else { "is slowing" };
    let detail = Some(figures(first))
        .filter(|text| !text.is_empty())
        .map(|text| format!(": {text}"))
        .unwrap_or_default();
    let quotes = held.iter().map(|(gpu, cause)| {
        let place = gpu.clocks.as_ref().map_or(&gpu.quote, |clocks| &clocks.quote);
        place.saying(
            format!("{}: {}; {}", gpu.label(), cause.what, figures(gpu))
                .trim_end_matches([';', ' ']),
        )
    });
    let default_watts = |gpu: &Gpu| gpu.clocks.as_ref()?.default_power_limit_watts;
    let to_restore = alike.clone().filter(|gpu| default_watts(gpu) == default_watts(first));
    let fix = worst.fix.replace("{gpus}", &words::smi_selection(to_restore));
    let fix = fix.replace("WATTS", &default_watts(first).unwrap_or_default().to_string());
    let draft = Draft::new(
        worst.severity,
        worst.confidence,
        format!("{} {verb} {}{detail}", worst.what, words::gpus(alike)),
    );
    Some(
        draft
            .cost(cost(evidence, first))
            .quotes(quotes)
            .subjects(held.iter().map(|(gpu, _)| gpu.label()))
            .fix(fix),
    )
}
