//! Stated limits, and those of a login node. scripts/limits-test tries all of them at full size.

use std::process::Command;

use serde_json::json;

use crate::fake_machine::FakeMachine;
use crate::fleet::{fleet, node};
use crate::support::*;
use crate::toolkit::*;
use crate::unprivileged::User;

fn code() -> Vec<u8> {
    nvcc("-arch=sm_80 -fatbin main.cu")
}

#[test]
#[ignore = "needs nvcc and python3"]
fn a_window_that_is_too_large_is_named() {
    let folder = Folder::with(&[("k.fatbin", code())]);
    let mut packer = zstd::Encoder::new(Vec::new(), 1).unwrap();
    packer.window_log(28).unwrap();
    std::io::Write::write_all(&mut packer, &code()).unwrap();
    folder.0.write("work/k.zst", packer.finish().unwrap());
    let filter = "{'id': lzma.FILTER_LZMA2, 'preset': 0, 'dict_size': $n << 20}";
    folder.shell(&format!(
        "for n in 128 192; do python3 -c \"import lzma; open('$n.xz', 'wb').write(lzma.compress(open('k.fatbin', 'rb').read(), filters=[{filter}]))\"; done"
    ));
    assert_eq!(folder.scan("128.xz --gpu 8.0").verdicts(), "native");
    for name in ["k.zst", "192.xz"] {
        let run = folder.scan(name);
        assert!(run.status == 2 && run.stderr.contains("limit of 128 MiB"), "{}", run.stderr);
    }
}

#[test]
#[ignore = "needs nvcc"]
fn an_image_past_a_limit_is_refused_and_not_read_in_part() {
    let configuration = "0".repeat(64);
    let image = json!({ "Config": configuration, "Layers": ["layer.tar"] });
    for (images, manifest_bytes, configuration_bytes, limit) in
        [(257, 0, 0, "256 images"), (1, 4 << 20, 0, "4 MiB"), (1, 0, 4 << 20, "4 MiB")]
    {
        let manifest = json!(vec![&image; images]).to_string() + &" ".repeat(manifest_bytes);
        let archive = tar(&[
            ("layer.tar", tar(&[("k.fatbin", code())])),
            (&configuration, ("{}".to_owned() + &" ".repeat(configuration_bytes)).into()),
            ("manifest.json", manifest.into()),
        ]);
        let folder = Folder::with(&[("image.tar", &archive)]);
        for run in [folder.scan("image.tar"), folder.pipe("-", &archive)] {
            assert!(run.status == 2 && run.stderr.contains(limit), "{limit}: {}", run.stderr);
        }
    }
}

#[test]
#[ignore = "needs nvcc"]
fn a_hard_link_counts_after_any_number_of_others() {
    let (cached, used) = ("opt/conda/pkgs/k-1.0/lib/k.so", "opt/conda/lib/k.so");
    let files = tar(&[(cached, library(SM_80_ONLY))]);
    let mut layer = tar::Builder::new(files[..files.len() - 1024].to_vec());
    let others = (0..10_000).map(|number| (number.to_string(), "other"));
    for (path, target) in others.chain([(used.to_owned(), cached)]) {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(tar::EntryType::Link);
        header.set_size(0);
        layer.append_link(&mut header, path, target).unwrap();
    }
    let configuration = "0".repeat(64);
    let manifest = json!([{ "Config": configuration, "Layers": ["layer.tar"] }]);
    let image = tar(&[
        ("layer.tar", layer.into_inner().unwrap()),
        (&configuration, "{}".into()),
        ("manifest.json", manifest.to_string().into()),
    ]);
    assert_eq!(Folder::with(&[("image", image)]).scan("image").paths(), [format!("image!{used}")]);
}

#[test]
#[ignore = "needs nvcc"]
fn sparse_members_of_a_tar_archive_are_read() {
    let folder = Folder::with(&[("data", vec![1; 2 << 20]), ("k.so", library(SM_80_ONLY))]);
    folder
        .shell("truncate -s 1T data; truncate -s 1M k.so; tar -Scf a.tar data k.so; gzip -k a.tar");
    for name in ["a.tar", "a.tar.gz"] {
        let run = folder.scan(&format!("{name} --gpu 8.0 --fail-on warning"));
        assert_eq!((run.status, run.paths()), (0, vec![format!("{name}!k.so")]), "{}", run.stderr);
    }
}

#[test]
fn a_report_past_the_limit_is_no_fault_of_its_node() {
    let padding = " ".repeat(32 << 20);
    for first in ["{", "{\n "] {
        let large =
            format!("{first}\"schema\": 1, \"node\": \"large\",{padding}\"findings\": []\n}}\n");
        let run = fleet(&(large + &node("next", &[])), &["--json"]);
        assert!(run.status == 2 && run.stderr.contains("limit of 32 MiB"), "{}", run.stderr);
        assert!(run.alarms().is_empty() && run.skips("large"), "{}", run.stdout);
        assert_eq!(run.json()["fleet"]["groups"][0]["nodes"], json!(["next"]));
    }
}

#[test]
fn too_many_interleaved_reports_are_no_fault_of_their_nodes() {
    let run = fleet(&(0..4097).map(|number| format!("n{number}: {{\n")).collect::<String>(), &[]);
    assert!(run.status == 2 && run.stdout.is_empty(), "{}", run.stdout);
    assert!(run.stderr.contains("limit of 4,096"), "{}", run.stderr);
}

impl User {
    /// Runs gpuwhy under a limit, with the thread and heap counts of a machine with 128 cores.
    fn under(&self, limit: &str, arguments: &str) -> Run {
        let mut command: Command = self.command(&["prlimit", limit], arguments);
        run(command.env("RAYON_NUM_THREADS", "128").env("MALLOC_ARENA_MAX", "1024"), b"")
    }
}

#[test]
#[ignore = "needs nvcc"]
fn many_cores_fit_into_little_memory_and_few_files() {
    let user = User::on(FakeMachine::empty());
    let report = node("NAME", &[]);
    for number in 0..100 {
        user.0.write(
            &format!("work/reports/{number}"),
            report.replace("NAME", &format!("n{number}")),
        );
    }
    user.0.write("work/k.fatbin", code());
    for limit in ["--as=1073741824", "--nofile=64"] {
        assert_eq!(user.under(limit, "scan k.fatbin --gpu 8.0 --json").verdicts(), "native");
        let run = user.under(limit, "fleet reports");
        assert!(run.status == 0 && run.stdout.contains("100 nodes answered"), "{}", run.stderr);
    }
}

#[test]
#[ignore = "needs nvcc"]
fn files_and_text_are_read_where_no_thread_can_start() {
    let user = User::on(FakeMachine::with_gpus(1));
    user.0.write("work/a.whl", zip(&[("k.fatbin", code())]));
    user.0.write("work/log", "NVRM: Xid (PCI:0000:04:00): 79, GPU has fallen off the bus.");
    assert_eq!(user.under("--nproc=1", "scan a.whl --gpu 8.0 --json").verdicts(), "native");
    assert_eq!(user.under("--nproc=1", "explain log --json").alarms(), ["xid-error"]);
    let checked = user.under("--nproc=1", "check --json");
    assert!(
        checked.alarms().is_empty() && checked.skips_because("ulimit -u"),
        "{}",
        checked.stdout
    );

    let asked = user.under("--nproc=1", gpuwhy_host::CHILD_COMMAND);
    assert!(asked.status == 0 && asked.stdout.contains("L40S"), "{}", asked.stderr);
}
