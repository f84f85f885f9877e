//! `bake --in-place` on a package that pip or uv has installed.

use crate::toolkit::*;

const UV: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/.test-tools/uv/bin/uv");
/// Prints each row of a RECORD that is wrong, and each file of the package that has no row.
const CHECK: &str = r#"
import base64, csv, glob, hashlib, os, sys
site = glob.glob(sys.argv[1] + "/lib/python*/site-packages")[0]
rows = list(csv.reader(open(site + "/kk-1.0.dist-info/RECORD")))
for path, digest, size in rows:
    data = open(os.path.join(site, path), "rb").read()
    actual = "sha256=" + base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
    if digest and (digest, size) != (actual, str(len(data))):
        print("wrong", path)
for name in os.listdir(site + "/kk"):
    if ["kk/" + name] not in [row[:1] for row in rows]:
        print("unlisted", name)
"#;

fn with_wheel() -> Folder {
    let record = "kk/libk.so,,\nkk-1.0.data/scripts/tool,,\nkk-1.0.dist-info/METADATA,,\nkk-1.0.dist-info/WHEEL,,\nkk-1.0.dist-info/RECORD,,\n";
    let wheel = zip(&[
        ("kk/libk.so", library(PTX_ONLY)),
        ("kk-1.0.data/scripts/tool", library(PTX_ONLY)),
        ("kk-1.0.dist-info/METADATA", b"Metadata-Version: 2.1\nName: kk\nVersion: 1.0\n".to_vec()),
        ("kk-1.0.dist-info/WHEEL", b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\n".to_vec()),
        ("kk-1.0.dist-info/RECORD", record.into()),
    ]);
    let folder = Folder::baking(&[("kk-1.0-py3-none-any.whl", wheel), ("check.py", CHECK.into())]);
    folder.shell("python3 -m venv --without-pip e");
    folder
}

#[test]
#[ignore = "needs nvcc, python3 and uv"]
fn pip_and_uv_uninstall_a_baked_package_completely() {
    let uv = format!("{UV} -q --cache-dir cache --offline pip");
    let pip = "python3 -m pip -q --python e/bin/python";
    for (install, uninstall) in [
        (format!("{pip} install --no-index"), format!("{pip} uninstall -y")),
        (format!("{uv} install -p e"), format!("{uv} uninstall -p e")),
        (format!("{uv} install -p e --link-mode symlink"), format!("{uv} uninstall -p e")),
    ] {
        let output = with_wheel().output(&format!(
            "{install} kk-*.whl; gpuwhy bake e --gpu 90 --in-place > /dev/null; python3 check.py e
             grep -c gpuwhy-original e/lib/*/*/kk-*/RECORD; {uninstall} kk
             find e/bin e/lib -name '*kk*' -o -name '*tool*'"
        ));
        assert_eq!(output, "4\n", "{install}");
    }
}

#[test]
#[ignore = "needs nvcc, python3 and uv"]
fn the_record_stays_correct_in_a_copy_without_a_backup_and_after_restoring() {
    let output = with_wheel().output(&format!(
        "{UV} -q --cache-dir cache --offline pip install -p e kk-*.whl; cp e/lib/*/*/kk-*/RECORD first
         bake() {{ gpuwhy bake e \"$@\" > /dev/null; python3 check.py e; }}
         bake --gpu 90 -o copy; python3 check.py copy
         bake --gpu 90 --in-place; cp first e/lib/*/*/kk-*/RECORD; bake --gpu 90 --in-place
         bake --restore; cut -d, -f1 first > names; cut -d, -f1 e/lib/*/*/kk-*/RECORD | diff names -
         bake --gpu 90 --in-place --no-backup"
    ));
    assert_eq!(output, "");
}
