//! Every command as a user who is not root: with a home, with a read-only one, and with none.

use std::collections::BTreeSet;
use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::cache::UNCOMPRESSED_PTX;
use crate::fake_gpu::{openblas, with_gpu};
use crate::fake_job::BUILT;
use crate::fake_machine::FakeMachine;
use crate::fake_server::server;
use crate::support::{Run, run};
use crate::toolkit::{library, ptxas};

const NOBODY: u32 = 65534;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Home {
    Writable,
    ReadOnly,
    Unset,
}
use Home::*;
const HOMES: [Home; 3] = [Writable, ReadOnly, Unset];

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Somebody who works in `work`, and may write there, in `tmp` and perhaps in `home`.
pub struct User(pub FakeMachine, Home);

impl User {
    pub fn on(machine: FakeMachine) -> Self {
        Self::with(Writable, machine)
    }

    fn with(home: Home, machine: FakeMachine) -> Self {
        let temporary = machine.text("tmp");
        let user = Self(machine.with("TMPDIR", &temporary).with("PATH", "/usr/bin:/bin"), home);
        user.install(env!("CARGO_BIN_EXE_gpuwhy"), "");
        user.prepare(
            "mkdir -p work tmp users dev; chmod -R a+rX .; chmod -f a+w dev/nvidia* || true",
        );
        user.prepare("touch dev/kmsg; chmod 0 dev/kmsg");
        if is_root() {
            user.prepare(&format!("chown -R {NOBODY} home work tmp users"));
        }
        if home != Writable {
            user.prepare("chmod a-w home");
        }
        user
    }

    fn prepare(&self, script: &str) -> String {
        let done = run(Command::new("sh").args(["-ec", script]).current_dir(self.0.path("")), b"");
        assert_eq!(done.status, 0, "{script}: {}", done.stderr);
        done.stdout
    }

    /// The project may be in a folder that this user cannot enter.
    fn install(&self, file: &str, folder: &str) {
        self.prepare(&format!(
            "mkdir -p ./{folder}; ln '{file}' ./{folder} || cp '{file}' ./{folder}"
        ));
    }

    pub fn command(&self, wrapper: &[&str], arguments: &str) -> Command {
        let program = self.0.text("gpuwhy");
        let mut words = wrapper.iter().copied().chain([&*program]).chain(arguments.split(' '));
        let mut command = Command::new(words.next().unwrap());
        command.args(words).env_clear().envs(self.0.variables()).current_dir(self.0.path("work"));
        if self.1 == Unset {
            command.env_remove("HOME");
        }
        if is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    /// Every file, and every temporary folder.
    fn files(&self) -> BTreeSet<String> {
        let listed = self.prepare(
            "find home work tmp -perm 0 -prune -o '(' ! -type d -o -name '*gpuwhy-*' ')' -print",
        );
        listed.lines().map(str::to_owned).collect()
    }

    /// It must end with `status` and say `words`. Each new file's path must start with one of `kept`.
    #[track_caller]
    fn expect(&self, arguments: &str, status: i32, words: &str, kept: &[&str]) {
        let before = self.files();
        let Run { status: found, stdout, stderr } = run(&mut self.command(&[], arguments), b"");
        let said = [stdout, stderr].concat();
        let is_said = said.split_whitespace().collect::<Vec<_>>().join(" ").contains(words);
        let mut left: Vec<_> = self.files().difference(&before).cloned().collect();
        left.retain(|file| !kept.iter().any(|start| file.starts_with(start)));
        assert!(found == status && is_said, "{:?} home, {arguments}: {found}\n{said}", self.1);
        assert!(left.is_empty(), "{:?} home, {arguments} left {left:?}", self.1);
    }
}

impl Drop for User {
    fn drop(&mut self) {
        drop(Command::new("chmod").args(["-R", "u+rwX"]).arg(self.0.path("")).status());
    }
}

#[test]
#[ignore = "needs nvcc"]
fn inspection_needs_no_home_and_says_what_needs_root() {
    for home in HOMES {
        let user = User::with(home, FakeMachine::with_gpus(2));
        user.0.write("work/k.so", library("-arch=sm_80"));
        // The kernel shows others only the start of a device's configuration.
        user.prepare("find sys -name config -exec truncate -s 64 {} +");
        user.expect("check --report a.json", 0, "needs root", &["work/a.json"]);
        user.expect("explain a.json", 0, "sudo dmesg", &[]);
        user.expect("scan k.so --driver 580", 0, "native", &[]);
        user.expect("compare a.json a.json", 0, "Differs nothing", &[]);
        user.expect("fleet a.json", 0, "1 node answered", &[]);
        user.expect("fleet --this-node", 0, "\"node\":\"gpu-7\"", &[]);
        user.expect("fleet --kubernetes-manifest", 0, "DaemonSet", &[]);
        user.expect("rules xid-error", 0, "Xid", &[]);
        user.expect("schema", 0, "\"findings\"", &[]);
    }
}

#[test]
fn a_folder_without_permission_is_named() {
    let user = User::on(FakeMachine::with_gpus(1));
    user.prepare("mkdir -m 0 work/private");
    for command in ["explain", "scan", "fleet"] {
        user.expect(&format!("{command} private"), 2, "private: Permission denied", &[]);
    }
    user.expect("scan .", 0, "private: Permission denied", &[]);
    for command in ["check --report private/a.json", "blas install private/own"] {
        user.expect(command, 2, "Permission denied", &[]);
    }
}

#[test]
#[ignore = "needs root"]
fn another_user_s_process_is_named_needs_root() {
    assert!(is_root(), "this test needs root");
    let (user, ours) = (User::on(FakeMachine::with_gpus(1)), std::process::id());
    user.expect(&format!("scan --pid {ours}"), 2, "another user's", &[]);
    user.expect(&format!("run --pid {ours} --duration 0.1"), 0, "another user's", &[]);
}

#[test]
#[ignore = "needs CUPTI's headers"]
fn a_job_is_traced_without_a_home() {
    for home in HOMES {
        let machine = FakeMachine::for_jobs(1);
        let libraries = format!("{}:{}", machine.text("driver"), machine.text("cupti"));
        let user = User::with(home, machine.with("LD_LIBRARY_PATH", &libraries));
        user.install(&format!("{}/job", BUILT.display()), "");
        user.install(&format!("{}/13/libcupti.so.13", BUILT.display()), "cupti");
        user.expect("run -- ../job init context:0", 0, "traced with CUPTI", &[]);
        user.expect("compare --run true --run pwd --runs 1 --warmup 0", 0, "Wall time", &[]);
    }
}

#[test]
fn probe_says_when_it_has_no_place_for_its_journal() {
    for home in HOMES {
        let machine = server(1, "").with("FAKE_GPU_LOG", "/dev/null");
        machine.write("var/tmp/.empty", "");
        let user = User::with(home, machine);
        user.prepare("chmod a-w var/tmp");
        if home == Writable {
            user.expect("probe --load 0", 0, "FP32", &[]);
        } else {
            user.expect("probe --load 0", 2, "name another folder with --journal", &[]);
            user.expect("probe --load 0 --journal .", 0, "FP32", &[]);
        }
    }
}

#[test]
#[ignore = "needs nvcc"]
fn the_cache_is_filled_and_moved_or_the_reason_is_given() {
    let [user, others @ ..] = HOMES.map(|home| User::with(home, FakeMachine::with_gpus(1)));
    let cache = ["home/.nv/ComputeCache/"];
    user.0.write("work/k.so", library(UNCOMPRESSED_PTX));
    user.expect("cache warm k.so", 0, "in 1 entry", &cache);
    user.expect("cache export a.tgz", 0, "in 1 entry", &["work/a.tgz"]);
    user.prepare("rm -r home/.nv");
    user.expect("cache import a.tgz", 0, "in 1 entry", &cache);
    user.expect("cache status", 0, "in 1 entry", &[]);

    let (denied, unset) = ("ComputeCache: Permission denied", "neither CUDA_CACHE_PATH nor HOME");
    for other in others {
        other.prepare(&format!("install -m 644 {}/* work", user.0.text("work")));
        let or_unset = |words| if other.1 == Unset { unset } else { words };
        other.expect("cache warm k.so", 2, or_unset(denied), &[]);
        other.expect("cache import a.tgz", 2, or_unset(denied), &[]);
        other.expect("cache export b.tgz", 2, or_unset("has no entries"), &[]);
        let status = if other.1 == Unset { 2 } else { 0 };
        other.expect("cache status", status, or_unset("jit-cache-unwritable"), &[]);
    }
}

#[test]
#[ignore = "needs nvcc"]
fn bake_writes_only_where_it_may() {
    for home in HOMES {
        let user = User::with(home, FakeMachine::with_gpus(1));
        user.install(&ptxas("13.0"), "");
        for name in ["work/k.so", "work/system/k.so"] {
            user.0.write(name, library(UNCOMPRESSED_PTX));
        }
        user.prepare("chmod a-w work/system");
        let bake = "bake --ptxas ../ptxas --driver 580";
        user.expect(&format!("{bake} system/k.so --in-place"), 2, "Permission denied", &[]);
        user.expect(&format!("{bake} system/k.so -o baked.so"), 0, "added", &["work/baked.so"]);
        user.expect(
            &format!("{bake} k.so --in-place"),
            0,
            "added",
            &["work/.k.so.gpuwhy-original"],
        );
        user.expect("bake k.so --restore", 0, "estored", &[]);
    }
}

#[test]
#[ignore = "needs OpenBLAS"]
fn blas_needs_a_home_only_for_its_calibrations() {
    for home in HOMES {
        let user = User::with(home, with_gpu().0.with("FAKE_GPU_LOG", "/dev/null"));
        let kept = ["home/.cache/gpuwhy/", "work/own/"];
        let (status, words) = match home {
            Writable => (0, "Calibrated 1 library"),
            ReadOnly => (2, "Permission denied"),
            Unset => (2, "--folder"),
        };
        user.expect("blas calibrate --library ./one.so", status, words, &kept);
        user.expect(
            "blas calibrate --library ./one.so --folder own",
            0,
            "Calibrated 1 library",
            &kept,
        );
        user.expect("blas run -- true", 0, "blas-not-intercepted", &kept);
        user.expect(&format!("blas bench --library {} --sizes 16", openblas()), 0, "dgemm", &kept);
        user.expect("blas install own", 0, "Rscript", &kept);
    }
}
