//! `cache status` and `cache warm`, with a mock of the driver's compiler.

use std::process::Stdio;

use serde_json::{Value, json};

use crate::fake_machine::FakeMachine;
use crate::support::*;
use crate::toolkit::gpu_code::{PTX, container, elf, entry, ptx, shared_library};
use crate::toolkit::*;

/// The mock compiler cannot decompress.
pub const UNCOMPRESSED_PTX: &str = "-gencode=arch=compute_75,code=compute_75 --no-compress";

fn ptx_library(kernel: &str, ptx_bytes: usize) -> Vec<u8> {
    elf(&[(".nv_fatbin", &container(&[entry(PTX, 75, &ptx(75, kernel, ptx_bytes))]))])
}

/// A machine with one GPU. `a.so` and `b.so` need compiling, and a cache of 600 bytes holds only one.
pub fn machine_with_libraries() -> Folder {
    let files = [
        ("a.so", ptx_library("answer", 300)),
        ("b.so", ptx_library("larger", 450)),
        ("native.so", shared_library(&[80], &[80])),
    ];
    let folder = Folder::on(FakeMachine::with_gpus(1), &files);
    let (cache, log) = (folder.0.text("work/cache"), folder.0.text("log"));
    folder.and("CUDA_CACHE_PATH", &cache).and("FAKE_LOG", &log)
}

impl Folder {
    pub fn cache(&self, arguments: &str) -> Run {
        self.run(&format!("--json cache {arguments}"))
    }

    pub fn entries(&self) -> Vec<String> {
        self.output("cd cache && find . -path './?/?/*' | sort")
            .lines()
            .map(str::to_owned)
            .collect()
    }

    /// Checks that the index lists exactly the entries. It has a count and a total, and then each entry's hash and length.
    pub fn assert_indexed(&self) {
        let index = self.read("cache/index");
        let word = |at: usize| gpuwhy_fatbin::le_uint(&index, at, 8);
        let row = |at: usize| (format!("{:016x}", word(at)), word(at + 8));
        let mut rows: Vec<_> = (16..index.len()).step_by(16).map(row).collect();
        rows.sort();
        let file = |name: &String| {
            (name.replace(['.', '/'], ""), self.read(&format!("cache/{name}")).len() as u64 - 28)
        };
        assert_eq!(rows, self.entries().iter().map(file).collect::<Vec<_>>());
        assert_eq!(
            [word(0), word(8)],
            [0x41 | (rows.len() as u64) << 32, rows.iter().map(|row| row.1).sum()]
        );
    }

    fn log(&self) -> Vec<String> {
        let text = std::fs::read_to_string(self.0.path("log")).unwrap_or_default();
        text.lines().map(str::to_owned).collect()
    }
}

/// For each file: compiled, already cached, failed.
fn counts(run: &Run) -> Value {
    let files = run.json()["evidence"]["cache"]["warmed"].as_array().cloned().unwrap_or_default();
    files
        .iter()
        .map(|file| json!([file["path"], file["compiled"], file["already_cached"], file["failed"]]))
        .collect()
}

#[test]
fn warm_compiles_what_needs_it_largest_first_and_only_once() {
    let folder = machine_with_libraries();
    let run = folder.cache("warm a.so b.so native.so -j 1");
    assert_eq!((run.status, counts(&run)), (0, json!([["a.so", 1, 0, 0], ["b.so", 1, 0, 0]])));
    let size = |line: &String| line.split(' ').nth(1).unwrap().parse::<u32>().unwrap();
    assert!(
        size(&folder.log()[0]) > size(&folder.log()[2])
            && run.stderr.contains("2 distinct modules")
    );
    folder.assert_indexed();
    assert_eq!(
        counts(&folder.cache("warm a.so b.so")),
        json!([["a.so", 0, 1, 0], ["b.so", 0, 1, 0]])
    );
    assert_eq!(
        (folder.log().len(), folder.output("ls -A cache | grep -c gpuwhy || :")),
        (4, "0\n".to_owned())
    );
}

#[test]
#[ignore = "needs nvcc"]
fn warm_takes_archives_pipes_objects_of_a_link_and_code_that_a_program_loads_itself() {
    let folder = machine_with_libraries();
    folder.0.write("work/p.whl", zip(&[("p/a.so", library(UNCOMPRESSED_PTX))]));
    folder
        .0
        .write("work/rdc", nvcc(&format!("{UNCOMPRESSED_PTX} -DSPLIT -rdc=true main.cu twice.cu")));
    folder.0.write("work/k.ptx", nvcc("-ptx main.cu"));
    folder.0.write(
        "work/code.fatbin",
        nvcc(&format!("{UNCOMPRESSED_PTX} -Danswer=own -fatbin main.cu")),
    );
    folder.shell("echo '.data; .incbin \"code.fatbin\"' | cc -shared -Wl,-z,noexecstack -x assembler - -o own.so");
    let expected = json!([
        ["k.ptx", 1, 0, 0],
        ["own.so", 1, 0, 0],
        ["p.whl!p/a.so", 1, 0, 0],
        ["rdc", 2, 0, 0]
    ]);
    assert_eq!(counts(&folder.cache("warm p.whl rdc k.ptx own.so")), expected);
    assert_eq!(counts(&folder.cache("warm rdc")), json!([["rdc", 0, 2, 0]]));
    let archive = gzip(&tar(&[("a.so", library(UNCOMPRESSED_PTX)), ("b.so", folder.read("b.so"))]));
    let piped = run(&mut folder.command("--json cache warm -"), &archive);
    assert_eq!(
        counts(&piped),
        json!([["standard input!a.so", 0, 1, 0], ["standard input!b.so", 1, 0, 0]])
    );
}

#[test]
#[ignore = "needs nvcc"]
fn other_options_another_driver_and_each_kind_of_gpu_need_entries_of_their_own() {
    let folder = machine_with_libraries();
    folder.0.write("work/a.so", library(UNCOMPRESSED_PTX));
    folder.0.write("work/c.so", library(&format!("{UNCOMPRESSED_PTX} -maxrregcount=32")));
    folder.cache("warm a.so");
    assert_eq!(counts(&folder.cache("warm c.so")), json!([["c.so", 1, 0, 0]]));
    let folder = folder
        .and("FAKE_COMPILER", "Nov 30 202409:00:00")
        .and("FAKE_GPUS", "2")
        .and("FAKE_SECOND_ARCH", "120");
    assert_eq!(counts(&folder.cache("warm a.so")), json!([["a.so", 2, 0, 0]]));

    // The driver is asked, since after a downgrade the newest entries are the stale ones.
    let status = folder.cache("status");
    let builds = status.json()["evidence"]["host"]["jit_cache"]["builds"].clone();
    let builds: Vec<_> = builds
        .as_array()
        .unwrap()
        .iter()
        .map(|build| json!([build["target"], build["entries"], build["stale"]]))
        .collect();
    assert_eq!(
        json!(builds),
        json!([["sm_89", 1, false], ["sm_120", 1, false], ["sm_89", 2, true]])
    );
    assert_eq!(status.notes(), ["jit-cache-stale"]);
}

#[test]
fn status_says_whether_the_cache_outlives_the_container() {
    let folder = machine_with_libraries();
    let lasts = || folder.cache("status").json()["evidence"]["cache"]["outlives_container"].clone();
    folder.cache("warm a.so");
    assert_eq!(lasts(), Value::Null);
    folder.0.write(".dockerenv", "");
    assert!(lasts() == false && folder.cache("status").notes() == ["jit-cache-ephemeral"]);
    // Entries from before the container's first process came with the image.
    folder.0.write("proc/1/stat", proc_stat(1, "sh", "S", 19_990_000));
    folder.shell("touch -d yesterday cache/?/?/*");
    assert!(
        folder.cache("status").notes().is_empty()
            && folder.run("cache").stdout.contains("came with the image")
    );
    folder.0.write(
        "proc/self/mountinfo",
        format!("2 1 0:9 / {} rw - xfs /dev/sdb rw\n", folder.0.text("work")),
    );
    assert_eq!(lasts(), true);
}

#[test]
fn a_cache_without_its_index_is_reported_and_repaired() {
    let folder = machine_with_libraries();
    folder.cache("warm a.so b.so");
    folder.shell("rm cache/index");
    assert!(folder.run("cache status").stdout.contains("will delete all"));
    folder.cache("warm a.so");
    folder.assert_indexed();
}

#[test]
fn what_will_not_fit_is_refused_beforehand_and_nothing_is_evicted_unasked() {
    let folder = machine_with_libraries();
    folder.cache("warm a.so");
    let before = folder.tree("cache");
    let folder = folder.and("CUDA_CACHE_MAXSIZE", "600");
    let run = folder.cache("warm b.so");
    assert!(
        run.status == 2
            && run.stderr.contains("will not fit")
            && run.stderr.contains("export CUDA_CACHE_MAXSIZE=")
    );
    assert!(folder.tree("cache") == before && folder.log().len() == 2);
    let run = folder.cache("warm b.so --evict");
    assert!(
        run.stderr.contains("may not fit")
            && run.json()["evidence"]["cache"]["entries_evicted"] == 1
    );
    folder.assert_indexed();
    assert_eq!(counts(&folder.cache("warm b.so")), json!([["b.so", 0, 1, 0]]));
}

#[test]
fn a_module_that_fails_does_not_stop_the_others() {
    for (fault, reason, attempts) in
        [("refuse", "error 218", 2), ("crash", "crashed", 2), ("kill", "lack of memory", 3)]
    {
        let folder =
            machine_with_libraries().and("FAKE_COMPILER_FAULT", &format!("{fault} larger"));
        let run = folder.cache("warm a.so b.so -j 1");
        assert_eq!((run.status, counts(&run)), (2, json!([["a.so", 1, 0, 0], ["b.so", 0, 0, 1]])));
        assert!(
            run.stdout.contains(reason) && folder.log().len() == 2 * attempts,
            "{}",
            run.stdout
        );
        folder.assert_indexed();
    }
}

#[test]
fn a_killed_warm_leaves_a_valid_cache_and_is_resumed() {
    let folder = machine_with_libraries();
    let mut command = folder.command("cache warm a.so b.so -j 1");
    let mut child =
        command.env("FAKE_COMPILER_FAULT", "hang answer").stderr(Stdio::null()).spawn().unwrap();
    eventually(|| folder.log().len() == 4);
    child.kill().and_then(|()| child.wait()).unwrap();
    eventually(|| !folder.output("ls -A cache").contains("gpuwhy"));
    folder.assert_indexed();
    assert_eq!(
        counts(&folder.cache("warm a.so b.so")),
        json!([["a.so", 1, 0, 0], ["b.so", 0, 1, 0]])
    );
}

#[test]
fn several_warms_at_once_leave_one_index_of_all() {
    let folder = machine_with_libraries().and("FAKE_MICROSECONDS", "200000");
    let warm = |files: &str| folder.cache(&format!("warm {files}")).status;
    let statuses = std::thread::scope(|scope| {
        ["a.so b.so", "b.so", "a.so"]
            .map(|files| scope.spawn(|| warm(files)))
            .map(|thread| thread.join().unwrap())
    });
    assert_eq!((statuses, folder.entries().len()), ([0; 3], 2));
    folder.assert_indexed();
}

#[test]
fn workers_are_fewer_under_a_tight_memory_limit() {
    let folder = machine_with_libraries().and("FAKE_MICROSECONDS", "300000");
    folder.0.write("proc/self/cgroup", "4:memory:/job\n");
    folder.0.write("sys/fs/cgroup/memory/job/memory.limit_in_bytes", (500 << 20).to_string());
    folder.cache("warm a.so b.so -j 2");
    assert_eq!(folder.log().iter().map(|line| &line[..1]).collect::<String>(), "sese");
}

#[test]
fn a_driver_with_an_unknown_format_fills_the_cache_itself() {
    let folder = machine_with_libraries().and("FAKE_FORMAT", "BBBB");
    assert_eq!(counts(&folder.cache("warm a.so")), json!([["a.so", 1, 0, 0]]));
    assert!(folder.entries().len() == 1 && !folder.path("cache/index").exists());
    assert!(folder.run("cache status").stdout.contains("1 of an unknown format"));
}

#[test]
fn without_a_driver_that_answers_warm_says_so_and_status_goes_on() {
    let run = Folder::with(&[("a.so", shared_library(&[], &[75]))]).cache("warm a.so");
    assert!(
        run.status == 2
            && run.stderr.contains("no NVIDIA driver")
            && run.stderr.contains("gpuwhy bake")
    );
    let folder = machine_with_libraries();
    folder.cache("warm a.so");
    let status =
        folder.and("FAKE_HANG", "cuInit").and("GPUWHY_TEST_DEADLINE_MS", "1000").cache("status");
    assert!(status.status == 0 && status.skips("jit-cache-stale"));
}

#[test]
fn a_saved_report_of_the_cache_hides_nothing_that_is_explained_with_it() {
    let folder = machine_with_libraries();
    folder
        .0
        .write("work/log", "[ 12.5] NVRM: Xid (PCI:0000:04:00): 79, GPU has fallen off the bus.\n");
    folder.run("cache warm a.so --report saved.json");
    assert!(folder.run("explain saved.json").stdout.contains("1 module compiled"));
    for inputs in ["saved.json log", "log saved.json"] {
        assert!(
            folder.run(&format!("--json explain {inputs}")).alarms().contains(&"xid-error".into())
        );
    }
}

#[test]
fn a_program_that_cannot_run_on_this_gpu_is_not_called_ready() {
    let run = machine_with_libraries().and("FAKE_ARCH", "70").cache("warm a.so");
    assert!(run.status == 2 && run.stdout.contains("neither machine code nor PTX for sm_70"));
}

#[test]
fn a_cache_that_cannot_be_read_is_not_called_empty() {
    let run = machine_with_libraries().and("CUDA_CACHE_PATH", "a.so").cache("status");
    assert!(run.status == 2 && run.stderr.contains("cannot read the JIT cache"));
}
