use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::GpuThrottled,
    title: "The GPU's clocks are throttled",
    detects: "A power brake, a thermal or hardware slowdown, a power limit set below its default, or a clock under 30% of the maximum under load, whatever reason the driver gives. Running at the default power limit is normal, and so are low clocks when idle. For a profiled job, only what lasted for a tenth of its work counts.",
    matters: "A hardware slowdown halves the clock or worse, while utilisation still reads 100%.",
    example: Pasted(
        "Clocks Event Reasons\n    HW Slowdown : Active\n        HW Thermal Slowdown : Active",
    ),
    fix: "Check the cooling or the power supply, or restore the setting, as the finding says. This shows the reasons while a job runs:\n$ nvidia-smi -q -d PERFORMANCE",
    sources: &[sources::NVIDIA_SMI],
    check: Check::Single(check),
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

const LOWERED_LIMIT: &str = "a power limit below the default";
const RESTORE_LIMIT: &str = "Ask the administrator whether the limit was lowered on purpose. If not, restore the default. Risk: the power supply and the cooling must be able to take it.\n$ sudo nvidia-smi --power-limit=WATTS{gpus}";
const UNEXPLAINED: &str = "a low clock under load";
const OTHER_FIX: &str = "Look again under load with `nvidia-smi -q -d PERFORMANCE,CLOCK,UTILIZATION`. If the clock stays low and nobody meant to lock it, reset it. If that does not help, reboot, and then send the hardware's vendor the file that nvidia-bug-report.sh writes.\n$ sudo nvidia-smi --reset-gpu-clocks{gpus}";

/// Throttle reasons that matter only with a low clock: healthy GPUs show them too.
fn other_reason(clocks: &Clocks) -> Option<&'static str> {
    let reasons = [
        (Throttle::BoardLimit, "the board's limit"),
        (Throttle::Reliability, "the reliability policy"),
        (Throttle::DisplayClock, "the display's clock setting"),
        (Throttle::SyncBoost, "another GPU of its sync-boost group"),
        (Throttle::Unknown, "a reason that gpuwhy does not know"),
    ];
    reasons.into_iter().find(|(reason, _)| clocks.is_throttled_by(*reason)).map(|(_, what)| what)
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
    let is_idle = clocks.is_throttled_by(Throttle::Idle)
        || clocks.performance_state >= Some(8) && clocks.load_percent() < Some(BUSY_PERCENT);
    let is_low = (clocks.sm_mhz.zip(clocks.max_sm_mhz))
        .is_some_and(|(now, max)| f64::from(now) < f64::from(max) * LOW_CLOCK_SHARE);
    let is_slow = is_low && clocks.load_percent() >= Some(BUSY_PERCENT);
    // A desktop can keep a GPU half busy in a power-saving state, which is not throttling.
    let is_full = clocks.load_percent() >= Some(FULL_PERCENT);
    let computes = clocks.performance_state.map(|state| state <= COMPUTE_STATE);
    let is_throttled = is_slow && !is_idle && (is_full || computes != Some(false));
    let is_unexplained = is_throttled && (is_full || computes == Some(true));
    let may_be_throttled =
        is_low && !is_idle && computes == Some(true) && clocks.load_percent().is_none();
    if clocks.reasons.is_none() {
        let is_busy = environment::utilization(gpu) >= Some(BUSY_PERCENT);
        if is_busy && celsius(gpu) >= Some(HOT_CELSIUS) {
            return found(Warning, Possible, "heat", COOLING);
        }
        return found(Warning, Possible, UNEXPLAINED, OTHER_FIX).filter(|_| is_unexplained);
    }
    let is_lowered = lowered_limit(clocks).is_some();
    if clocks.is_throttled_by(Throttle::PowerBrake) {
        let fix = "The server is telling the GPU to slow down, so the fault is not the GPU's. Check the server's power supplies and cables, and the log and firmware of its management controller (BMC).";
        found(Error, Certain, "an external power brake", fix)
    } else if clocks.is_throttled_by(Throttle::HardwareThermal) {
        found(Error, Certain, "overheating", COOLING)
    } else if clocks.is_throttled_by(Throttle::HardwareSlowdown) && clocks.under_test == Some(true)
    {
        let what = "lasting protection against heat or power faults (HW Slowdown)";
        found(Error, Certain, what, "Check the cooling and the power supply.")
    } else if clocks.is_throttled_by(Throttle::HardwareSlowdown) {
        let fix = "Look again under load, since this also shows briefly while clocks change. If it stays, check the cooling and the power supply.";
        found(Warning, Likely, "protection against heat or power faults (HW Slowdown)", fix)
    } else if clocks.is_throttled_by(Throttle::SoftwareThermal) {
        // Laptops show this reason while they are cold and idle.
        let is_cool = celsius(gpu).is_some_and(|celsius| celsius < COOL_CELSIUS);
        let is_resting = is_idle || is_cool && clocks.load_percent() == Some(0);
        found(Warning, Certain, "the temperature limit", COOLING).filter(|_| !is_resting)
    } else if is_lowered && clocks.is_throttled_by(Throttle::PowerCap) && !is_idle {
        found(Warning, Certain, LOWERED_LIMIT, RESTORE_LIMIT)
    } else if is_slow && clocks.is_throttled_by(Throttle::ApplicationClocks) {
        let fix = "If nobody meant to set it, reset the clocks. The first command is for locked clocks, and the second for the application clocks of older drivers.\n$ sudo nvidia-smi --reset-gpu-clocks{gpus}\n$ sudo nvidia-smi --reset-applications-clocks{gpus}";
        found(Warning, Likely, "a clock setting", fix)
    } else if is_slow && clocks.is_throttled_by(Throttle::PowerCap) {
        let fix = "Compare the power draw with the limit in `nvidia-smi -q`. On a laptop, plug in the charger and choose the performance profile.";
        found(Warning, Likely, "an unusually tight power cap", fix)
    } else if let Some(what) = other_reason(clocks).filter(|_| is_throttled || may_be_throttled) {
        found(Warning, if is_throttled { Likely } else { Possible }, what, OTHER_FIX)
    } else if is_unexplained {
        found(Warning, Possible, UNEXPLAINED, OTHER_FIX)
    } else {
        found(Note, Possible, LOWERED_LIMIT, RESTORE_LIMIT).filter(|_| is_lowered)
    }
}

fn celsius(gpu: &Gpu) -> Option<u32> {
    gpu.usage.as_ref()?.temperature_celsius
}

/// The power limit and its default, in watts, if the limit is lower.
fn lowered_limit(clocks: &Clocks) -> Option<(u32, u32)> {
    let limits = clocks.power_limit_watts.zip(clocks.default_power_limit_watts);
    limits.filter(|(limit, default)| limit < default)
}

/// `clock 345 of 1980 MHz, 91 C`.
fn readings(gpu: &Gpu) -> String {
    let clocks = gpu.clocks.clone().unwrap_or_default();
    let of_max = words::optional(" of ", clocks.max_sm_mhz, "");
    words::joined([
        clocks.sm_mhz.map(|now| format!("clock {now}{of_max} MHz")),
        lowered_limit(&clocks)
            .map(|(limit, default)| format!("power limit {limit} W of {default} W")),
        celsius(gpu).map(|celsius| format!("{celsius} C")),
    ])
}

/// For a profiled job, an upper bound: as if its kernels would have run at the highest clock.
fn cost(evidence: &Evidence, gpu: &Gpu) -> Option<f64> {
    let used = job::profiled(evidence)?.gpus.iter().find(|used| used.index == gpu.index)?;
    let (now, max) = gpu.clocks.as_ref().and_then(|clocks| clocks.sm_mhz.zip(clocks.max_sm_mhz))?;
    Some(used.throttled_seconds * (1.0 - f64::from(now) / f64::from(max.max(1))).max(0.0))
}

fn check(evidence: &Evidence) -> Option<Draft> {
    let mut throttled: Vec<(&Gpu, Cause)> =
        evidence.gpus.iter().filter_map(|gpu| Some((gpu, cause(gpu)?))).collect();
    throttled.sort_by_key(|(_, cause)| std::cmp::Reverse(*cause));
    let &(first, worst) = throttled.first()?;
    throttled.retain(|(_, cause)| cause.severity > Note || worst.severity == Note);
    let alike = throttled.iter().filter(|(_, cause)| *cause == worst).map(|(gpu, _)| *gpu);
    let verb = if worst.confidence == Possible { "may slow" } else { "is slowing" };
    let detail = words::optional(": ", Some(readings(first)), "");
    let quotes = throttled.iter().map(|(gpu, cause)| {
        let place = gpu.clocks.as_ref().map_or(&gpu.quote, |clocks| &clocks.quote);
        let readings = words::optional("; ", Some(readings(gpu)), "");
        place.with_text(format!("{}: {}{readings}", gpu.label(), cause.what))
    });
    let default_watts = |gpu: &Gpu| gpu.clocks.as_ref()?.default_power_limit_watts;
    let to_restore = alike.clone().filter(|gpu| default_watts(gpu) == default_watts(first));
    let fix = worst.fix.replace("{gpus}", &words::smi_selection(to_restore));
    let fix = fix.replace("WATTS", &default_watts(first).unwrap_or_default().to_string());
    let summary = format!("{} {verb} {}{detail}", worst.what, words::gpus(alike));
    let draft = Draft::new(worst.severity, worst.confidence, summary).cost(cost(evidence, first));
    Some(draft.quotes(quotes).subjects(throttled.iter().map(|(gpu, _)| gpu.label())).fix(fix))
}
