//! Recognises commands that only start the real job somewhere else, such as `docker run`, and
//! commands that are profilers themselves.

use gpuwhy_evidence::Launcher;

const GPUWHY: &str = "PATH_TO_GPUWHY";
const IN_CONTAINER: &str =
    "run ... -v PATH_TO_GPUWHY:/usr/local/bin/gpuwhy:ro IMAGE gpuwhy run -- COMMAND";
const IN_POD: &str = "exec POD -- gpuwhy run -- COMMAND";
/// Each launcher, and the arguments with which it runs gpuwhy beside the job.
const LAUNCHERS: [(&str, &str); 8] = [
    ("docker", IN_CONTAINER),
    ("podman", IN_CONTAINER),
    ("nerdctl", IN_CONTAINER),
    ("kubectl", IN_POD),
    ("oc", IN_POD),
    ("srun", "... PATH_TO_GPUWHY run -- COMMAND"),
    ("sbatch", "... --wrap 'PATH_TO_GPUWHY run -- COMMAND'"),
    ("ssh", "HOST gpuwhy run -- COMMAND"),
];
/// They run the command that follows their own options.
const WRAPPERS: [&str; 8] = ["sudo", "env", "time", "timeout", "nice", "nohup", "stdbuf", "setsid"];
/// They inject a library of their own, and need CUPTI for themselves.
const PROFILERS: [&str; 6] =
    ["nsys", "ncu", "nvprof", "compute-sanitizer", "cuda-gdb", "cuda-memcheck"];

/// The file names of the words that may be the program: all wrappers and their options, and one more.
fn programs(command: &[String]) -> impl Iterator<Item = &str> {
    let file_name = |at: usize| command[at].rsplit('/').next().unwrap_or_default();
    let is_wrapping = move |at: usize| {
        WRAPPERS.contains(&file_name(at))
            || command[at].starts_with(|c: char| c == '-' || c.is_ascii_digit())
            || command[at].contains('=')
            || at > 0 && command[at - 1].starts_with('-')
    };
    (0..command.len()).take_while(move |at| *at == 0 || is_wrapping(at - 1)).map(file_name)
}

pub fn profiler(command: &[String]) -> Option<&str> {
    programs(command).find(|name| PROFILERS.contains(name))
}

pub fn find(command: &[String]) -> Option<Launcher> {
    programs(command).find_map(named)
}

pub fn named(name: &str) -> Option<Launcher> {
    let (_, arguments) = LAUNCHERS.iter().find(|(launcher, _)| *launcher == name)?;
    let executable =
        std::env::current_exe().map_or(GPUWHY.into(), |path| path.display().to_string());
    let words = shlex::split(&format!("{name} {arguments}"))?;
    let command = words.iter().map(|word| word.replace(GPUWHY, &executable)).collect();
    Some(Launcher { name: name.to_owned(), command })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn launcher(command: &str) -> Option<String> {
        find(&shlex::split(command).unwrap()).map(|launcher| launcher.name)
    }

    #[test]
    fn a_launcher_is_found_behind_wrappers() {
        assert_eq!(
            launcher("sudo -u ada env A=1 timeout 5 /usr/bin/docker run img").unwrap(),
            "docker"
        );
        assert_eq!(launcher("srun -N2 python a.py").unwrap(), "srun");
    }

    #[test]
    fn an_argument_is_no_launcher() {
        for command in
            ["python a.py --via ssh", "env A=1 python docker", "apptainer exec a.sif b", ""]
        {
            assert_eq!(launcher(command), None);
        }
    }

    #[test]
    fn each_hint_runs_gpuwhy() {
        for (name, _) in LAUNCHERS {
            let hint = named(name).unwrap().command.join(" ");
            assert!(
                hint.starts_with(name)
                    && hint.ends_with(" run -- COMMAND")
                    && !hint.contains(GPUWHY)
            );
        }
    }
}
