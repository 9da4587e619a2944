//! A real Slurm of one node, on loopback.

use std::fs;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use xtask::{free_port, output};

use crate::harness::until;

pub(crate) struct Cluster {
    folder: tempfile::TempDir,
    controller: Child,
    node: Child,
}

fn daemon(folder: &tempfile::TempDir, name: &str, arguments: &[&str]) -> Child {
    Command::new(format!("/usr/sbin/{name}"))
        .args(arguments)
        .env("SLURM_CONF", folder.path().join("slurm.conf"))
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .expect("the tests need Slurm, which `cargo xtask test` installs")
}

fn stop(daemon: &mut Child) {
    kill_process(Pid::from_child(daemon), Signal::TERM).unwrap();
    daemon.wait().unwrap();
}

impl Cluster {
    pub(crate) fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let at = folder.path().display();
        let said = |program: &str, flag: &str| {
            output(Command::new(program).arg(flag))
                .unwrap()
                .trim()
                .to_owned()
        };
        let user = said("id", "-un");
        let host = said("hostname", "-s");
        let [controller_port, node_port] = [free_port(), free_port()];
        let settings = format!(
            "ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
StateSaveLocation={at}/state
SlurmdSpoolDir={at}/spool
SlurmctldPidFile={at}/controller.pid
SlurmdPidFile={at}/node.pid
SlurmctldLogFile={at}/controller.log
SlurmdLogFile={at}/node.log
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MessageTimeout=5
KillWait=5
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
GresTypes=gpu
NodeName=node NodeAddr=127.0.0.1 NodeHostname=127.0.0.1 CPUs=4 Gres=gpu:v100:1,gpu:a100:1
PartitionName=main Nodes=node Default=YES PriorityTier=1
PartitionName=urgent Nodes=node PriorityTier=2
"
        );
        fs::write(folder.path().join("slurm.conf"), settings).unwrap();
        // Nothing here uses control groups, but under version 2 of those slurmd would not start without systemd.
        fs::write(
            folder.path().join("cgroup.conf"),
            "CgroupPlugin=cgroup/v1\n",
        )
        .unwrap();
        // Any devices will do.
        fs::write(
            folder.path().join("gres.conf"),
            "Name=gpu Type=v100 File=/dev/zero\nName=gpu Type=a100 File=/dev/full\n",
        )
        .unwrap();
        let cluster = Self {
            controller: daemon(&folder, "slurmctld", &["-D"]),
            node: daemon(&folder, "slurmd", &["-D", "-N", "node"]),
            folder,
        };
        until("Slurm's node is up", || {
            cluster
                .try_run("sinfo -h -p main -o %T")
                .is_some_and(|state| state == "idle")
        });
        cluster
    }

    /// Has a command use this cluster.
    pub(crate) fn give_to<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.env("SLURM_CONF", self.folder.path().join("slurm.conf"))
    }

    fn try_run(&self, line: &str) -> Option<String> {
        let mut shell = Command::new("sh");
        let said = self
            .give_to(shell.args(["-c", line]))
            .current_dir(&self.folder)
            .output()
            .unwrap();
        said.status
            .success()
            .then(|| String::from_utf8(said.stdout).unwrap().trim().into())
    }

    pub(crate) fn run(&self, line: &str) -> String {
        self.try_run(line).expect(line)
    }

    /// The ids of the jobs that wait or run.
    pub(crate) fn jobs(&self) -> Vec<String> {
        self.run("squeue -h -o %i")
            .lines()
            .map(String::from)
            .collect()
    }

    pub(crate) fn while_unreachable(&mut self, meanwhile: impl FnOnce()) {
        stop(&mut self.controller);
        meanwhile();
        self.controller = daemon(&self.folder, "slurmctld", &["-D"]);
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for log in ["controller.log", "node.log"] {
                eprintln!(
                    "--- {log}\n{}",
                    fs::read_to_string(self.folder.path().join(log)).unwrap_or_default()
                );
            }
            self.try_run("scancel --me; sleep 6");
        }
        for daemon in [&mut self.node, &mut self.controller] {
            if daemon.try_wait().unwrap().is_none() {
                stop(daemon);
            }
        }
    }
}
