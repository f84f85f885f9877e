//! Where the two embedded libraries are put, on machines that make that hard.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::process::{Command, Stdio};

use crate::fake_gpu::{PROJECT, openblas, without_gpu};
use crate::fake_job::BUILT;
use crate::fake_machine::FakeMachine;
use crate::support::*;

/// Prints the path of each library once it is loaded. `$0` is gpuwhy.
const LOAD_BOTH: &str = r#"
"$0" blas run -- sh -c 'grep -q libgpuwhy_blas /proc/$$/maps && echo "$LD_PRELOAD"'
"$0" run -- sh -c 'LD_PRELOAD=$CUDA_INJECTION64_PATH grep -q libgpuwhy_trace /proc/self/maps && echo "$CUDA_INJECTION64_PATH"'
"#;

fn load_both(machine: &FakeMachine) -> Command {
    let mut command = Command::new("sh");
    command.args(["-ec", LOAD_BOTH, env!("CARGO_BIN_EXE_gpuwhy")]);
    command.env_clear().envs(machine.variables()).env("PATH", "/usr/bin:/bin");
    command
}

/// Runs it where every shared place for temporary files is noexec, and the home is read-only. The
/// project and the mocks stay loadable, wherever they are.
fn locked_down(inner: &Command) -> Command {
    let mounts = r#"
        for kept in "$GPUWHY_TEST_ROOT" "$0"; do mount --bind "$kept" "$kept"; done
        for place in "$TMPDIR" /tmp /var/tmp /dev/shm; do
            mount --rbind "$place" "$place"
            mount -o remount,bind,noexec "$place"
        done
        mount -t tmpfs -o ro none "$HOME"
        exec "$@""#;
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--mount"]);
    command.args(["sh", "-ec", mounts, PROJECT]).arg(inner.get_program()).args(inner.get_args());
    command.env_clear().envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
    command
}

#[test]
#[ignore = "needs CUPTI's headers"]
fn many_copies_that_start_at_once_all_load_them() {
    let machine = FakeMachine::for_jobs(0);
    let start = |_| load_both(&machine).stdout(Stdio::piped()).stderr(Stdio::null()).spawn();
    let copies: Vec<_> = (0..12).map(start).collect();
    for copy in copies {
        let done = copy.unwrap().wait_with_output().unwrap();
        let paths = String::from_utf8(done.stdout).unwrap();
        assert!(done.status.success() && paths.starts_with(&machine.text("home")), "{paths}");
        let kept = Path::new(paths.lines().next().unwrap()).parent().unwrap();
        assert_eq!(kept.read_dir().unwrap().count(), 1, "a half-written copy was left");
    }
    assert_eq!(machine.path("tmp").read_dir().unwrap().count(), 1, "only .empty stays");
}

#[test]
#[ignore = "needs CUPTI's headers"]
fn no_other_user_can_take_a_path_that_a_job_still_names() {
    let machine = FakeMachine::for_jobs(0);
    let open_to_all = |name| {
        std::fs::set_permissions(machine.path(name), PermissionsExt::from_mode(0o1777)).unwrap();
    };
    open_to_all("tmp");
    let command = &mut load_both(&machine);
    let paths = run(command.env("HOME", machine.path("tmp")), b"").stdout;
    assert_eq!(paths.lines().count(), 2);
    for path in paths.lines() {
        let remaining = Path::new(path).ancestors().find_map(|path| path.metadata().ok()).unwrap();
        assert_eq!(remaining.mode() & 0o777, 0o700, "{path}");
    }

    // A folder of that name that others could write to is not used.
    let user_folder = Path::new(paths.lines().next().unwrap()).ancestors().nth(2).unwrap();
    open_to_all(user_folder.to_str().unwrap().strip_prefix(&machine.text("")).unwrap());
    let paths = run(command, b"").stdout;
    assert!(paths.lines().count() == 2 && !paths.contains("gpuwhy-user-"), "{paths}");
}

#[test]
#[ignore = "needs namespaces and CUPTI's headers"]
fn a_job_is_traced_with_noexec_mounts_needs_namespaces() {
    let machine = FakeMachine::for_jobs(1);
    let mut job = machine.profile(&["--"]);
    job.arg(BUILT.join("job")).args(["init", "context:0", "kernels:20:5:1"]);
    let profiled = machine.finish(&mut locked_down(&job));
    assert_eq!(profiled.get("kernels/0/name"), "step", "{}", profiled.stderr);
}

#[test]
#[ignore = "needs namespaces, python3 and OpenBLAS"]
fn blas_calls_are_intercepted_with_noexec_mounts_needs_namespaces() {
    let folder = without_gpu();
    let script = format!("python3 compare.py {} {{}}_ 3,3,3 dgemm", openblas());
    let job = folder.blas_command(&script);
    let profiled = folder.profile(locked_down(&job).current_dir(folder.path("")), b"");
    assert_eq!(profiled.on_cpu(), "too-small 18", "{}", profiled.report.stderr);
}

#[test]
#[ignore = "needs root and CUPTI's headers"]
fn root_takes_no_library_from_below_another_user_s_folder_needs_root() {
    assert!(rustix::process::geteuid().is_root(), "this test needs root");
    let machine = FakeMachine::for_jobs(0);
    machine.write("home/.cache/gpuwhy/left-by-sudo", "");
    for folder in ["home", "tmp"] {
        std::os::unix::fs::chown(machine.path(folder), Some(65534), None).unwrap();
    }
    let paths = run(&mut load_both(&machine), b"").stdout;
    assert!(paths.lines().count() == 2 && !paths.contains(&machine.text("")), "{paths}");
}
