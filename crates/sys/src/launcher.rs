//! Commands that only start the real job somewhere else, and how to run gpuwhy there instead.

use gpuwhy_evidence::Launcher;

pub const NAMES: [&str; 8] =
    ["docker", "podman", "nerdctl", "kubectl", "oc", "srun", "sbatch", "ssh"];
/// They run the command that follows their own options.
const WRAPPERS: [&str; 8] = ["sudo", "env", "time", "timeout", "nice", "nohup", "stdbuf", "setsid"];
/// They inject a library of their own, and need CUPTI for themselves.
const PROFILERS: [&str; 6] =
    ["nsys", "ncu", "nvprof", "compute-sanitizer", "cuda-gdb", "cuda-memcheck"];

/// Which options are followed by a value.
struct Syntax {
    short_with_value: &'static str,
    long_without_value: &'static str,
}

const CONTAINER: Syntax = Syntax {
    short_with_value: "acehlmpuvwH",
    long_without_value: "rm detach interactive tty privileged init read-only publish-all quiet \
        no-healthcheck oom-kill-disable sig-proxy replace debug tls tlsverify no-deps service-ports",
};
const SLURM: Syntax = Syntax {
    short_with_value: "ABCDFGJLMNSTWbcdeimnopqrtwx",
    long_without_value: "pty exclusive label overlap exact unbuffered verbose quiet overcommit \
        oversubscribe contiguous kill-on-bad-exit preserve-env no-kill hold immediate multi-prog \
        container-writable container-remap-root no-container-mount-home container-mount-home",
};
const SSH: Syntax = Syntax { short_with_value: "BDEFIJLOPQRSWbceilmopw", long_without_value: "" };

fn file_name(argument: &str) -> &str {
    argument.rsplit('/').next().unwrap_or_default()
}

/// The position of the program, if it is one of `names`.
fn position(command: &[String], names: &[&str]) -> Option<usize> {
    for (at, argument) in command.iter().enumerate() {
        if names.contains(&file_name(argument)) {
            return Some(at);
        }
        let is_wrappers_own = WRAPPERS.contains(&file_name(argument))
            || argument.starts_with(|c: char| c == '-' || c.is_ascii_digit())
            || argument.contains('=')
            || command[..at].last().is_some_and(|before| before.starts_with('-'));
        is_wrappers_own.then_some(())?;
    }
    None
}

pub fn profiler(command: &[String]) -> Option<&str> {
    Some(file_name(&command[position(command, &PROFILERS)?]))
}

impl Syntax {
    /// The first argument from `at` on that is neither an option nor its value.
    fn operand(&self, command: &[String], mut at: usize) -> usize {
        while let Some(option) = command.get(at).and_then(|argument| argument.strip_prefix('-')) {
            let has_value = match option.strip_prefix('-') {
                Some("") => return at + 1,
                Some(long) => {
                    !long.contains('=')
                        && !self.long_without_value.split_whitespace().any(|name| name == long)
                }
                None => {
                    let letter = option.find(|letter| self.short_with_value.contains(letter));
                    letter.is_some_and(|letter| letter + 1 == option.len())
                }
            };
            at += 1 + usize::from(has_value);
        }
        at.min(command.len())
    }
}

/// `executable` is where gpuwhy is on this machine.
pub fn find(command: &[String], executable: &str) -> Option<Launcher> {
    const INSIDE: &str = "/usr/local/bin/gpuwhy";
    let at = position(command, &NAMES)?;
    let name = file_name(&command[at]);
    let (mut rewritten, mut program) = (command.to_vec(), "gpuwhy");
    let job_at = match name {
        // A cluster's nodes share their file systems.
        "srun" => {
            program = executable;
            SLURM.operand(command, at + 1)
        }
        "ssh" => {
            let job_at = SSH.operand(command, SSH.operand(command, at + 1) + 1);
            // The far shell parses the words again, and all of them are to run under gpuwhy.
            let remote = command[job_at..].join(" ");
            if remote.contains([';', '&', '|', '=', '(', '\n']) {
                let quoted = format!("'{}'", remote.replace('\'', r"'\''"));
                rewritten.splice(job_at.., ["sh".to_owned(), "-c".to_owned(), quoted]);
            }
            job_at
        }
        "kubectl" | "oc" => match command.iter().position(|argument| argument == "--") {
            Some(dashes) => dashes + 1,
            None => return Some(in_general(name)),
        },
        "sbatch" => return Some(in_general(name)),
        _ => {
            let is_verb = |argument: &String| argument == "run" || argument == "exec";
            let Some(verb) = command.iter().position(is_verb) else {
                return Some(in_general(name));
            };
            let image = CONTAINER.operand(command, verb + 1);
            if command[verb] == "run" && image < command.len() {
                rewritten.splice(image..image, ["-v".into(), format!("{executable}:{INSIDE}:ro")]);
                // Without a command, the image's own entry point is the job.
                if command.get(image + 1).is_none_or(|first| first.starts_with('-')) {
                    let own =
                        ["--entrypoint", "gpuwhy", &command[image], "run", "--", "ENTRYPOINT"];
                    rewritten.splice(image + 2..image + 3, own.map(str::to_owned));
                    return Some(Launcher { name: name.to_owned(), command: rewritten });
                }
            }
            (image + 1).min(command.len()) + rewritten.len() - command.len()
        }
    };
    let missing = (job_at == rewritten.len()).then_some("COMMAND");
    let words = [program, "run", "--"].into_iter().chain(missing).map(str::to_owned);
    rewritten.splice(job_at..job_at, words);
    Some(Launcher { name: name.to_owned(), command: rewritten })
}

/// For a launcher whose arguments do not show the job.
pub fn in_general(name: &str) -> Launcher {
    let command = ["gpuwhy", "run", "--", "COMMAND"].map(str::to_owned).into();
    Launcher { name: name.to_owned(), command }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn rewrite(command: &str) -> Option<String> {
        let command: Vec<String> = command.split(' ').map(str::to_owned).collect();
        find(&command, "/opt/gpuwhy").map(|launcher| launcher.command.join(" "))
    }

    #[test]
    fn gpuwhy_moves_to_where_the_job_is() {
        let mount = "-v /opt/gpuwhy:/usr/local/bin/gpuwhy:ro";
        for (given, wanted) in [
            (
                "sudo docker run --rm -it --gpus all -e A=1 img python -u a.py",
                format!(
                    "sudo docker run --rm -it --gpus all -e A=1 {mount} img gpuwhy run -- python -u a.py"
                ),
            ),
            (
                "podman run img --model m",
                format!("podman run {mount} --entrypoint gpuwhy img run -- ENTRYPOINT --model m"),
            ),
            ("ssh box cd it's && a", r"ssh box gpuwhy run -- sh -c 'cd it'\''s && a'".into()),
            ("docker exec -u me box ./a", "docker exec -u me box gpuwhy run -- ./a".into()),
            (
                "srun -N2 -p gpu --gres=gpu:1 --mem 4G --pty a -x",
                "srun -N2 -p gpu --gres=gpu:1 --mem 4G --pty /opt/gpuwhy run -- a -x".into(),
            ),
            ("/usr/bin/ssh -tp 22 box -t a", "/usr/bin/ssh -tp 22 box -t gpuwhy run -- a".into()),
            ("kubectl exec pod -- a", "kubectl exec pod -- gpuwhy run -- a".into()),
            ("sbatch job.sh", "gpuwhy run -- COMMAND".into()),
        ] {
            assert_eq!(rewrite(given), Some(wanted));
        }
    }

    #[test]
    fn an_argument_is_no_launcher() {
        for command in ["python a.py --via ssh", "env A=1 python docker", "apptainer exec a.sif b"]
        {
            assert_eq!(rewrite(command), None);
        }
    }

    proptest! {
        #[test]
        fn any_arguments_give_a_command(
            command in "(env )?(docker|srun|ssh|kubectl)( (run|exec|--|-|-e|-é|--rm|--mem|x)){0,6}"
        ) {
            prop_assert!(rewrite(&command).unwrap().contains(" run -- "));
        }
    }
}
