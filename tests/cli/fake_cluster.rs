//! A real Slurm on this machine's loopback, each of whose nodes is a fake machine.

use std::collections::BTreeMap;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Command, Stdio};

use crate::fake_machine::FakeMachine;
use crate::support::{eventually, run};

pub struct Cluster {
    pub folder: FakeMachine,
    pub machines: BTreeMap<String, FakeMachine>,
    daemons: Vec<(String, Child)>,
}

fn script(folder: &FakeMachine, name: &str, text: &str) {
    folder.write(name, format!("#!/bin/sh\n{text}\n"));
    std::fs::set_permissions(folder.path(name), PermissionsExt::from_mode(0o755)).unwrap();
}

impl Cluster {
    /// Each of `hooks` is a setting of slurm.conf, and a program to run with the node's variables.
    pub fn start(machines: Vec<(&str, FakeMachine)>, hooks: &[(&str, &str)]) -> Self {
        let folder = FakeMachine::empty();
        let at = |name: &str| folder.text(name);
        let ports: Vec<_> =
            (0..=machines.len()).map(|_| TcpListener::bind("127.0.0.1:0").unwrap()).collect();
        let ports: Vec<u16> =
            ports.into_iter().map(|socket| socket.local_addr().unwrap().port()).collect();
        let user = run(Command::new("id").arg("-un"), b"").stdout.trim().to_owned();
        let host = rustix::system::uname()
            .nodename()
            .to_str()
            .unwrap()
            .split('.')
            .next()
            .unwrap()
            .to_owned();
        let mut settings = format!(
            "ClusterName=test\nSlurmctldHost={host}(127.0.0.1)\nSlurmctldPort={}\nSlurmUser={user}\nSlurmdUser={user}\n\
             CommunicationParameters=NoInAddrAny,NoCtldInAddrAny\nSlurmdParameters=config_overrides\n\
             AuthInfo=socket={}\nStateSaveLocation={}\nSlurmdSpoolDir={}\nSlurmctldPidFile={}\nSlurmdPidFile={}\n\
             ProctrackType=proctrack/pgid\nTaskPlugin=task/none\nMpiDefault=none\nMailProg=/bin/true\nGresTypes=gpu\n\
             SelectType=select/cons_tres\nSelectTypeParameters=CR_Core\nTaskProlog={}\nHealthCheckInterval={}\n",
            ports[0],
            at("munge"),
            at("state"),
            at("spool-%n"),
            at("controller.pid"),
            at("%n.pid"),
            at("task-prolog"),
            if hooks.iter().any(|(name, _)| *name == "HealthCheckProgram") { 3600 } else { 0 },
        );
        for ((name, machine), port) in machines.iter().zip(&ports[1..]) {
            settings += &format!(
                "NodeName={name} NodeHostname={host} NodeAddr=127.0.0.1 Port={port} CPUs=1 Gres=gpu:1\n"
            );
            machine.write("tmp/.empty", "");
            let variables = [
                machine.variables(),
                vec![
                    ("TMPDIR".to_owned(), machine.text("tmp")),
                    ("SLURM_CONF".to_owned(), at("slurm.conf")),
                ],
            ];
            let lines = variables
                .concat()
                .into_iter()
                .map(|(name, value)| format!("export {name}={value}\n"));
            folder.write(&format!("{name}.env"), lines.collect::<String>());
            folder.write(&format!("spool-{name}/.empty"), "");
        }
        let variables = format!("{}/\"$SLURMD_NODENAME\".env", at(""));
        script(&folder, "task-prolog", &format!("/bin/cat {variables}"));
        for (name, program) in hooks {
            script(&folder, name, &format!(". {variables}\n{program}"));
            settings += &format!("{name}={}\n", at(name));
        }
        folder.write("slurm.conf", settings + "PartitionName=gpu Nodes=ALL Default=YES State=UP\n");
        folder.write("gres.conf", "Name=gpu File=/dev/null\n");
        folder.write("state/.empty", "");
        folder.write("munge.key", [7; 128]);

        let machines = machines.into_iter().map(|(name, node)| (name.to_owned(), node)).collect();
        let mut cluster = Self { folder, machines, daemons: Vec::new() };
        let files =
            ["socket=munge", "key-file=munge.key", "pid-file=munge.pid", "seed-file=munge.seed"];
        let files = files.map(|flag| {
            format!("--{}", flag.replace('=', &format!("={}", cluster.folder.text(""))))
        });
        cluster.launch(
            "munge",
            "munged",
            &[&["-F".to_owned(), "--force".to_owned()], &files[..]].concat(),
        );
        eventually(|| cluster.folder.path("munge").exists());
        cluster.launch("controller", "slurmctld", &["-D".into()]);
        for name in cluster.machines.keys().cloned().collect::<Vec<_>>() {
            cluster.launch(&name, "slurmd", &["-D".into(), "-N".into(), name.clone()]);
        }
        eventually(|| {
            let states = cluster.states();
            states.len() == cluster.machines.len()
                && states.iter().all(|state| ["idle", "drained"].contains(&state.as_str()))
        });
        cluster
    }

    fn launch(&mut self, name: &str, program: &str, arguments: &[String]) {
        let log = std::fs::File::create(self.folder.path(&format!("{name}.log"))).unwrap();
        let mut command = self.command(&format!("/usr/sbin/{program}"));
        let child =
            command.args(arguments).stdin(Stdio::null()).stdout(Stdio::null()).stderr(log).spawn();
        self.daemons
            .push((name.to_owned(), child.expect("run scripts/test, which installs Slurm")));
    }

    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command
            .env_clear()
            .env("PATH", "/usr/bin:/bin")
            .env("SLURM_CONF", self.folder.path("slurm.conf"));
        command.current_dir(self.folder.path(""));
        command
    }

    pub fn slurm(&self, line: &str) -> String {
        run(self.command("sh").args(["-c", line]), b"").stdout
    }

    /// In the order of the nodes' names.
    pub fn states(&self) -> Vec<String> {
        self.slurm("sinfo -h -N -o %T").lines().map(str::to_owned).collect()
    }

    pub fn fleet(&self, flags: &str) -> Command {
        let mut command = self.command(env!("CARGO_BIN_EXE_gpuwhy"));
        command.args(["fleet", "--slurm", "--json"]).args(flags.split_whitespace());
        command
    }

    /// Kills a node's daemon. Slurm still lists the node as up.
    pub fn stop(&mut self, node: &str) {
        let (_, daemon) = self.daemons.iter_mut().find(|(name, _)| name == node).unwrap();
        daemon.kill().unwrap();
        daemon.wait().unwrap();
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        for (name, daemon) in self.daemons.iter_mut().rev() {
            drop((daemon.kill(), daemon.wait()));
            if std::thread::panicking() {
                println!(
                    "{name}: {}",
                    std::fs::read_to_string(self.folder.path(&format!("{name}.log")))
                        .unwrap_or_default()
                );
            }
        }
        // The daemons of job steps outlive their slurmd.
        let wanted = format!("SLURM_CONF={}", self.folder.text("slurm.conf"));
        for entry in std::fs::read_dir("/proc").unwrap().flatten() {
            let variables = std::fs::read(entry.path().join("environ")).unwrap_or_default();
            let pid = entry
                .file_name()
                .to_string_lossy()
                .parse()
                .ok()
                .and_then(rustix::process::Pid::from_raw);
            if let Some(pid) = pid.filter(|_| {
                variables.split(|byte| *byte == 0).any(|entry| entry == wanted.as_bytes())
            }) {
                let _ = rustix::process::kill_process(pid, rustix::process::Signal::KILL);
            }
        }
    }
}
