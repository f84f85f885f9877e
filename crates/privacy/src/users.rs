//! The names of the people who use this machine.

use std::ops::Range;
use std::path::PathBuf;

use gpuwhy_sys::Machine;

const VARIABLES: [&str; 4] = ["USER", "LOGNAME", "SUDO_USER", "SLURM_JOB_USER"];
/// The user ids of people. Lower ones are system accounts, and 65534 is `nobody`.
const PEOPLE: Range<u32> = 1000..65534;

pub fn users(machine: &Machine) -> Vec<String> {
    let passwd = machine.read("/etc/passwd").unwrap_or_default();
    let accounts = passwd.lines().filter_map(|line| {
        let mut fields = line.split(':');
        let (name, id) = (fields.next()?, fields.nth(1)?.parse().ok()?);
        (PEOPLE.contains(&id) || id > PEOPLE.end).then(|| name.to_owned())
    });
    // An account of a directory service is not in that file, but its home is named after it.
    let is_personal = |home: &PathBuf| home.components().count() > 2 && !home.starts_with("/tmp");
    let home = machine.folder("HOME").filter(is_personal);
    let of_home = home.and_then(|home| Some(home.file_name()?.to_str()?.to_owned()));
    let named = VARIABLES.into_iter().filter_map(|name| machine.variable(name));
    named.chain(of_home).chain(accounts).collect()
}
