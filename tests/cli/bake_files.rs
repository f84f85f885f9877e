//! Where `bake` writes, and that no file is lost. These tests use a mock ptxas.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::sync::LazyLock;

use crate::support::*;
use crate::toolkit::gpu_code::{PTX, container, cubin, entry, fatbin, ptx};
use crate::toolkit::*;

/// A shared library from the real linker, with this fat binary in it.
fn linked(fatbin: &[u8]) -> Vec<u8> {
    let folder =
        Folder::with(&[("code.fatbin", fatbin), ("host.s", include_bytes!("../mocks/host.s"))]);
    folder.shell("cc -shared -Wl,-z,noexecstack host.s -o a.so");
    folder.read("a.so")
}

fn ptx_library() -> Vec<u8> {
    static LIBRARY: LazyLock<Vec<u8>> = LazyLock::new(|| linked(&fatbin(&[], &[75])));
    LIBRARY.clone()
}

/// Writes a mock ptxas that runs `script` and then copies a prepared cubin.
fn write_ptxas(folder: &Folder, path: &str, script: &str) {
    let cubins = folder.0.text("cubins");
    let program = format!(
        "#!/bin/sh
         PATH=/usr/bin:/bin
         [ $1 != --version ] || exec echo 'ptxas: release 13.0, V13.0.88'
         {script}
         cp {cubins}/${{1#-arch=}} module.cubin"
    );
    folder.0.write(path, program);
    std::fs::set_permissions(folder.0.path(path), PermissionsExt::from_mode(0o755)).unwrap();
}

/// A folder with these files, on a machine with the mock ptxas in `CUDA_HOME`.
fn baking<B: AsRef<[u8]>>(files: &[(&str, B)]) -> Folder {
    let folder = Folder::with(files);
    for arch in [80, 90, 120] {
        folder.0.write(&format!("cubins/sm_{arch}"), cubin(arch, "answer"));
    }
    write_ptxas(&folder, "cuda/bin/ptxas", "");
    let cuda = folder.0.text("cuda");
    folder.and("CUDA_HOME", &cuda)
}

fn with_library() -> Folder {
    baking(&[("lib/libx.so.1", ptx_library())])
}

/// Returns the flag that selects a ptxas which runs `script` first.
fn with_ptxas(folder: &Folder, script: &str) -> String {
    write_ptxas(folder, "ptxas", script);
    format!("--ptxas {}", folder.0.text("ptxas"))
}

#[test]
fn in_place_keeps_a_backup_that_restore_puts_back() {
    let folder = with_library();
    folder.shell("chmod 550 lib/libx.so.1; ln -s libx.so.1 lib/libx.so");
    let before = folder.tree("");
    for gpu in ["90", "80"] {
        assert_eq!(
            folder.bake(&format!("lib/libx.so --gpu {gpu} --in-place")).verdicts(),
            "native"
        );
    }
    assert_eq!(
        folder.output("find lib -name 'lib*.so*' -printf '%y%m %f\\n' | sort"),
        "f550 libx.so.1\nl777 libx.so\n"
    );
    assert_eq!(folder.scan("lib --gpu 80,90").paths(), ["lib/libx.so.1"]);
    assert_eq!(folder.bake("lib/libx.so --restore").status, 0);
    assert_eq!(folder.tree(""), before);
    assert!(folder.bake("lib/libx.so --restore").stderr.contains("has no backup"));
}

#[test]
fn restore_refuses_a_file_or_a_backup_that_has_changed() {
    for (changed, reason) in [
        ("libx.so.1", "changed since it was baked"),
        (".libx.so.1.gpuwhy-original", "changed since it was made"),
    ] {
        let folder = with_library();
        folder.bake("lib --gpu 90 --in-place");
        folder.shell(&format!("echo >> lib/{changed}"));
        let (before, run) = (folder.tree(""), folder.bake("lib --restore"));
        assert!(run.status == 2 && run.stdout.contains(reason) && folder.tree("") == before);
    }
}

#[test]
fn the_backup_of_a_version_that_was_since_replaced_is_kept_too() {
    let (folder, newer) = (with_library(), linked(&fatbin(&[80], &[80])));
    folder.bake("lib --gpu 90 --in-place");
    folder.shell("rm lib/libx.so.1");
    folder.0.write("work/lib/libx.so.1", &newer);
    assert!(folder.run("bake lib --gpu 90 --in-place").stdout.contains(".libx.so.1.old1."));
    assert_eq!(folder.bake("lib --restore").status, 0);
    assert!(folder.read("lib/libx.so.1") == newer);
    assert!(folder.read("lib/.libx.so.1.old1.gpuwhy-original") == ptx_library());
}

#[test]
fn a_backup_of_format_1_is_restored_and_a_newer_one_refused() {
    let record = include_str!("../fixtures/backup-1.json");
    for (record, status, contents) in
        [(record.to_owned(), 0, "original\n"), (record.replace(": 1,", ": 2,"), 2, "baked\n")]
    {
        let folder = Folder::with(&[
            ("a", "baked\n"),
            (".a.gpuwhy-original", "original\n"),
            (".a.gpuwhy-original.json", &record),
        ]);
        let run = folder.bake("a --restore");
        assert!(run.status == status && folder.read("a") == contents.as_bytes());
        assert_eq!(run.stdout.contains("upgrade gpuwhy"), status == 2);
    }
}

#[test]
fn no_link_is_written_through() {
    let folder = baking(&[
        ("store/a.so", ptx_library()),
        ("store/b.so", ptx_library()),
        ("store/c", Vec::new()),
    ]);
    folder.shell("mkdir env; ln store/a.so env; ln -s ../store/b.so env; ln -s ../store env/all; ln -s store/c soft; ln store/c hard");
    let (store, env) = (folder.tree("store"), folder.tree("env"));
    for arguments in ["env/a.so -o soft", "env/a.so -o hard", "env -o copy", "env --in-place"] {
        folder.bake(&format!("{arguments} --gpu 90"));
        assert_eq!(folder.tree("store"), store, "{arguments}");
    }
    for file in ["soft", "hard", "env/a.so", "env/b.so", "copy/a.so", "copy/b.so"] {
        assert_eq!(folder.scan(&format!("{file} --gpu 90")).verdicts(), "native", "{file}");
    }
    folder.bake("env --restore");
    assert_eq!(folder.tree("env"), env);
}

#[test]
fn a_folder_is_copied_whole_with_its_links_leading_into_the_copy() {
    let folder = with_library();
    folder.shell("ln -s $PWD/lib/libx.so.1 lib/libx.so; mkdir lib/empty; echo text > lib/notes; chmod 555 lib/empty");
    let before = folder.tree("lib");
    assert_eq!(folder.bake("lib --gpu 90 -o out/").paths(), ["out/libx.so.1"]);
    assert_eq!(
        folder.output("cat out/notes; readlink out/libx.so; stat -c %a out/empty"),
        "text\nlibx.so.1\n555\n"
    );
    assert!(
        folder.tree("lib") == before
            && folder.bake("lib --gpu 90 -o out").stderr.contains("exists")
    );
}

#[test]
#[ignore = "needs python3"]
fn a_wheel_gets_a_record_that_matches_and_installs() {
    let record = "\"p/a,b.so\",sha256=old,1\r\np/x.py,,\r\np-1.dist-info/RECORD,,\r\n";
    let folder = baking(&[(
        "p-1-py3-none-any.whl",
        zip(&[
            ("p/a,b.so", ptx_library()),
            ("p/x.py", b"pass".to_vec()),
            ("p-1.dist-info/METADATA", b"Metadata-Version: 2.1\nName: p\nVersion: 1\n".to_vec()),
            ("p-1.dist-info/WHEEL", b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\n".to_vec()),
            ("p-1.dist-info/RECORD", record.into()),
        ]),
    )]);
    assert_eq!(folder.bake("p-1-py3-none-any.whl --gpu 90 -o dist").verdicts(), "native");
    let row = folder.output(
        "python3 -m zipfile -e dist/*.whl x; python3 -m pip install -q --no-index --target site dist/*.whl 2> /dev/null
         python3 -c \"import base64, hashlib; b = open('site/p/a,b.so', 'rb').read()
print(base64.urlsafe_b64encode(hashlib.sha256(b).digest()).decode().rstrip('='), len(b), sep=',', end='')\"",
    );
    assert_eq!(folder.output("cat x/*/RECORD"), record.replace("old,1", &row));
}

#[test]
fn a_failing_ptxas_leaves_all_as_it_was() {
    for (script, reason) in [
        ("echo 'ptxas fatal : no luck' >&2; exit 255", "no luck"),
        ("exit 0", "wrote nothing"),
        ("echo rubbish > module.cubin; exit 0", "not write a complete cubin"),
        ("kill -9 $$", "lack of memory"),
    ] {
        let folder = with_library();
        folder.0.write("work/p.whl", zip(&[("a.so", ptx_library())]));
        let (ptxas, before) = (with_ptxas(&folder, script), folder.tree(""));
        for arguments in
            ["lib --in-place", "lib -o out", "lib/libx.so.1 -o out", "p.whl --in-place"]
        {
            let run = folder.bake(&format!("{arguments} --gpu 90 {ptxas}"));
            assert!(run.status == 2 && run.stdout.contains(reason), "{arguments}: {}", run.stdout);
            assert_eq!(folder.tree(""), before, "{arguments}");
        }
    }
}

#[test]
fn a_kill_or_a_write_that_fails_leaves_nothing_behind() {
    let folder = with_library();
    let before = folder.tree("");
    let ptxas = with_ptxas(&folder, &format!("touch {}; exec sleep 600", folder.0.text("started")));
    // One signal goes to the whole process group, as Ctrl-C does, and the other only to gpuwhy.
    for signal in ["TERM -- -", "KILL "] {
        let mut command = folder.command(&format!("bake lib --gpu 90 -o out {ptxas}"));
        let mut child = command.stdout(Stdio::null()).process_group(0).spawn().unwrap();
        eventually(|| std::fs::remove_file(folder.0.path("started")).is_ok());
        folder.shell(&format!("kill -s {signal}{}", child.id()));
        assert_eq!(child.wait().unwrap().code(), None);
        let is_tmp_empty = || folder.0.path("tmp").read_dir().unwrap().count() == 0;
        eventually(|| folder.tree("") == before && is_tmp_empty());
    }

    let blocks = ptx_library().len() / 512;
    let output = folder
        .output(&format!("ulimit -f {blocks}; gpuwhy bake lib --gpu 90 --in-place || echo $?"));
    assert!(
        output.contains("too large") && output.ends_with("2\n") && folder.tree("") == before,
        "{output}"
    );
}

#[test]
fn compilations_run_one_at_a_time_under_a_tight_memory_limit() {
    let folder = baking(&[("a.so", ptx_library())]);
    folder.0.write("proc/self/cgroup", "0::/job/step\n");
    folder.0.write("sys/fs/cgroup/job/memory.max", (250 << 20).to_string());
    folder.0.write("sys/fs/cgroup/job/memory.current", (200 << 20).to_string());
    let log = folder.0.text("log");
    let ptxas = with_ptxas(&folder, &format!("echo start >> {log}; sleep 0.3; echo end >> {log}"));
    assert_eq!(folder.bake(&format!("a.so --gpu 80,90,120 -j 3 -o b {ptxas}")).status, 0);
    assert_eq!(std::fs::read_to_string(log).unwrap(), "start\nend\n".repeat(3));
}

#[test]
fn a_wrong_request_is_refused_with_its_cause() {
    let folder = with_library();
    folder.shell("echo text > notes; echo text > p.whl; mkfifo pipe");
    let before = folder.tree("");
    for (arguments, cause) in [
        ("lib/libx.so.1 -o out", "--gpu H100"),
        ("lib/libx.so.1 --gpu 90", "--in-place"),
        ("lib/libx.so.1 --gpu 90 -o lib", "is the input"),
        ("lib/libx.so.1 --gpu 90 -o /dev/null", "regular file"),
        ("lib/libx.so.1 --gpu 90 -o notes/out", "Not a directory"),
        ("lib/libx.so.1 --gpu 90 -o out --ptxas /bin/true", "as ptxas does"),
        ("absent --gpu 90 -o out", "cannot read absent"),
        ("notes --gpu 90 -o out", "no program or library with GPU code"),
        ("pipe --gpu 90 -o out", "neither a file nor a folder"),
        ("p.whl --gpu 90 -o out", "not a valid wheel"),
    ] {
        let run = folder.bake(arguments);
        assert!(
            run.status == 2 && (run.stderr.clone() + &run.stdout).contains(cause),
            "{arguments}: {}",
            run.stderr
        );
    }
    assert_eq!(folder.tree(""), before);
}

#[test]
fn concurrent_bakes_keep_the_true_original() {
    let folder = with_library();
    let (ptxas, before) = (with_ptxas(&folder, "sleep 0.3"), folder.tree(""));
    let bake = || folder.bake(&format!("lib/libx.so.1 --gpu 90 --in-place {ptxas}")).status;
    let all = std::thread::scope(|scope| {
        [0; 3].map(|_| scope.spawn(bake)).map(|thread| thread.join().unwrap())
    });
    assert!(all == [0; 3] && folder.bake("lib --restore").status == 0);
    assert_eq!(folder.tree(""), before);
}

#[test]
fn a_file_that_changes_meanwhile_does_not_get_the_old_code() {
    for (name, bytes) in [("a.so", ptx_library()), ("p.whl", zip(&[("a.so", ptx_library())]))] {
        let folder = baking(&[(name, &bytes)]);
        let ptxas =
            with_ptxas(&folder, &format!("touch -d tomorrow {}", folder.path(name).display()));
        let run = folder.bake(&format!("{name} --gpu 90 --in-place --no-backup {ptxas}"));
        assert!(run.status == 2 && run.stdout.contains("changed it") && folder.read(name) == bytes);
    }
}

#[test]
fn restore_also_follows_a_bake_without_a_backup_and_the_loss_of_the_file() {
    for next in ["gpuwhy bake lib --gpu 80 --in-place --no-backup", "rm lib/libx.so.1"] {
        let folder = with_library();
        let before = folder.tree("");
        folder.shell(&format!(
            "gpuwhy bake lib --gpu 90 --in-place; {next}; gpuwhy bake lib/libx.so.1 --restore"
        ));
        assert_eq!(folder.tree(""), before);
    }
}

#[test]
fn a_linked_folder_is_listed_and_a_packages_is_never_entered() {
    let folder = with_library();
    folder.0.write("work/site-packages/native.so", linked(&fatbin(&[90], &[])));
    folder.0.write("work/site-packages/old.tar", tar(&[("a.so", ptx_library())]));
    folder.shell("ln -s ../lib site-packages/linked");
    let (before, run) = (folder.tree("lib"), folder.bake("site-packages --gpu 90 --in-place"));
    assert!(run.stdout.contains("behind a link") && run.stdout.contains("in an archive"));
    for path in ["linked", "linked/", "linked/libx.so.1"] {
        let run = folder.bake(&format!("site-packages/{path} --gpu 90 --in-place"));
        assert!(run.stderr.contains("may share") && folder.tree("lib") == before, "{path}");
    }
}

#[test]
fn the_output_may_be_an_empty_folder_or_in_a_new_one_but_not_the_report() {
    let folder = with_library();
    folder.shell(
        "mkdir here there; ln -s there link; (cd here; gpuwhy bake ../lib --gpu 90 -o .)
         gpuwhy bake lib --gpu 90 -o link; gpuwhy bake lib/libx.so.1 --gpu 90 -o a/b/libx.so.1",
    );
    assert_eq!(folder.bake("lib/libx.so.1 --gpu 90 -o c --report c").status, 2);
    let run = folder.bake("lib/libx.so.1 --gpu 90 -o a --report a/libx.so.1");
    assert!(run.stderr.contains("the report is in a/libx.so.gpuwhy.1"), "{}", run.stderr);
    assert_eq!(folder.output("ls -A here there | grep -c gpuwhy || :"), "0\n");
    for place in ["here", "there", "a/b", "a"] {
        assert_eq!(folder.scan(&format!("{place}/libx.so.1 --gpu 90")).verdicts(), "native");
    }
}

#[test]
fn fail_on_works_in_a_folder_whose_name_is_not_utf8() {
    let unbakeable = [ptx_library(), b"payload".to_vec()].concat();
    let output = baking(&[("d/a.so", ptx_library()), ("d/b.so", unbakeable)]).output(
        "name=$(printf 'd\\377'); mv d $name
         gpuwhy bake $name --gpu 90 --in-place --fail-on warning > /dev/null || echo $?",
    );
    assert_eq!(output, "1\n");
}

#[test]
fn the_output_replaces_only_an_earlier_output() {
    let with_kernel = |name| container(&[entry(PTX, 75, &ptx(75, name, 0))]);
    let folder = baking(&[
        ("a.so", ptx_library()),
        ("a.whl", zip(&[("a.so", ptx_library())])),
        ("a.fatbin", with_kernel("answer")),
        ("train.py", b"precious".to_vec()),
        ("b.so", linked(&fatbin(&[80], &[]))),
        ("b.whl", zip(&[("a.so", linked(&fatbin(&[80], &[])))])),
        ("b.fatbin", with_kernel("twice")),
    ]);
    folder.shell("cp a.so c.so; gpuwhy bake c.so --gpu 90 --in-place");
    let before = folder.tree("");
    for (input, output) in [
        ("so", "train.py"),
        ("so", "b.so"),
        ("so", "c.so"),
        ("whl", "b.whl"),
        ("fatbin", "b.fatbin"),
    ] {
        let run = folder.bake(&format!("a.{input} --gpu 90 -o {output}"));
        assert!(
            run.status == 2 && run.stderr.contains("would overwrite"),
            "{output}: {}",
            run.stderr
        );
    }
    assert_eq!(folder.tree(""), before);
    for (kind, gpu) in
        [("so", 90), ("so", 80), ("whl", 90), ("whl", 80), ("fatbin", 90), ("fatbin", 80)]
    {
        assert_eq!(
            folder.bake(&format!("a.{kind} --gpu {gpu} -o out.{kind}")).verdicts(),
            "native"
        );
    }
    let ptxas =
        with_ptxas(&folder, &format!("echo precious > {}", folder.path("new.so").display()));
    let run = folder.bake(&format!("a.so --gpu 90 -o new.so {ptxas}"));
    assert!(run.stderr.contains("new.gpuwhy.so") && run.paths() == ["new.gpuwhy.so"]);
    assert_eq!(folder.read("new.so"), b"precious\n");
}

#[test]
fn a_backup_is_neither_scanned_nor_baked() {
    let folder = with_library();
    folder
        .shell("mkdir sl; ln -s $PWD/lib/libx.so.1 sl/libx.so; gpuwhy bake sl --gpu 90 --in-place");
    for paths in ["sl", "sl/libx.so sl/.libx.so.gpuwhy-original"] {
        let run = folder.scan(&format!("{paths} --gpu 90 --fail-on warning"));
        assert!(run.status == 0 && run.paths() == ["sl/libx.so"], "{}", run.stdout);
    }
    let run = folder.bake("sl/.libx.so.gpuwhy-original --gpu 90 --in-place");
    assert!(run.status == 2 && run.stderr.contains("is the backup of sl/libx.so"));
}
