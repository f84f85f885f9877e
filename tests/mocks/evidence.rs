//! Made-up evidence, for the tests of the rules and of the command line.

use serde_json::{Value, json};

/// `path` has keys and positions, as in `gpus/0/name`.
pub fn put(into: &mut Value, path: &str, value: &Value) {
    *path.split('/').fold(into, |at, key| match key.parse::<usize>() {
        Ok(index) => &mut at[index],
        Err(_) => &mut at[key],
    }) = value.clone();
}

/// Merges objects key by key, and replaces everything else.
pub fn overlay(base: &mut Value, changes: Value) {
    match changes {
        Value::Object(entries) => {
            entries.into_iter().for_each(|(key, change)| overlay(&mut base[key], change))
        }
        other => *base = other,
    }
}

/// The evidence of a healthy job of 100 s, with these changes to the job.
pub fn job_json(changes: Value) -> Value {
    let mut job = json!({
        "command": ["train"], "ending": {"exit_status": 0}, "wall_seconds": 100.0, "cpu_cores": 8,
        "gpus": [{"index": 0, "busy_seconds": 90.0}], "gpus_watched": true, "started_cuda": true,
        "tracing": {"mode": "windows"}, "start_up": {"seconds": 5.0},
        "steady": {"seconds": 95.0, "time": {"gpu_busy_seconds": 90.0}, "traced": {"seconds": 5.0}},
    });
    overlay(&mut job, changes);
    let gpu = json!({"index": 0, "name": "NVIDIA L40S", "usage": {"memory_total_mib": 46000}});
    json!({"gpus": [gpu], "job": job})
}

/// A paste of a machine on which `train` holds this much GPU memory.
pub fn paste(driver: &str, toolkit: &str, mib: u32, more: &str) -> String {
    format!(
        "| NVIDIA-SMI {driver}    Driver Version: {driver}    |
| GPU  Name        Persistence-M| Bus-Id        Disp.A | Volatile Uncorr. ECC |
|   0  Tesla T4            On   | 00000000:00:1E.0 Off |                    0 |
| N/A   55C    P0    60W /  70W |   {mib}MiB / 15360MiB |     95%      Default |
| Processes:                                                       GPU Memory |
|  GPU       PID   Type   Process name                             Usage      |
|    0      1653      C   /opt/bin/train                              {mib}MiB |
Cuda compilation tools, release {}, V{toolkit}
{more}\n",
        toolkit.rsplit_once('.').unwrap().0
    )
}
