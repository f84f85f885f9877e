use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::PersistenceOff,
    title: "The driver is shut down between jobs",
    detects: "Persistence mode off, on Linux. It is always a note.",
    matters: "When no process holds a GPU, the next one waits for the driver to start it again, which can take seconds.",
    example: Pasted("GPU 00000000:3B:00.0\nProduct Name : Tesla T4\nPersistence Mode : Disabled"),
    fix: "On a server without a display, turn it on. It costs a little power when idle.\n$ sudo nvidia-smi -pm 1\nTo keep it after a reboot, add that to the daemon's unit, since Ubuntu's starts with the mode off:\n$ sudo mkdir -p /etc/systemd/system/nvidia-persistenced.service.d\n$ printf '[Service]\\nExecStartPost=+/usr/bin/nvidia-smi -pm 1\\n' | sudo tee /etc/systemd/system/nvidia-persistenced.service.d/persistence-mode.conf\n$ sudo systemctl add-wants multi-user.target nvidia-persistenced",
    sources: &[sources::NVIDIA_SMI],
    check: Check::Single(check),
};

fn check(evidence: &Evidence) -> Option<Draft> {
    let gpus = || evidence.gpus.iter().filter(|gpu| gpu.persistence == Some(false));
    let first = gpus().next().filter(|_| !environment::uses_windows_driver(evidence))?;
    let names = words::gpus(gpus());
    let summary = format!(
        "persistence mode is off for {names}, so a job on an idle machine starts more slowly"
    );
    let quote = first.quote.with_text(format!("{}: persistence mode off", first.label()));
    Some(Draft::new(Note, Certain, summary).quote(&quote).gpus(gpus()))
}
