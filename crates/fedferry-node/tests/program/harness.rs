use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use fedferry_tensor::{Dtype, Layout, Model, ModelWriter};
use rustix::process::{Pid, Signal, kill_process, test_kill_process};
use serde_json::{Value as Json, json};

const PROGRAM: &str = env!("CARGO_BIN_EXE_fedferry");
/// Only a broken test waits this long.
pub(crate) const LONG: Duration = Duration::from_secs(120);

/// A folder to work in. Its name has what real folders' names have.
pub(crate) struct Place(tempfile::TempDir);

impl Place {
    pub(crate) fn new() -> Self {
        Self(
            tempfile::Builder::new()
                .prefix("Données du site ")
                .tempdir()
                .unwrap(),
        )
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    pub(crate) fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub(crate) fn edit(&self, name: &str, from: &str, to: &str) {
        assert!(self.read(name).contains(from), "{name} lacks {from}");
        self.write(name, self.read(name).replace(from, to));
    }

    pub(crate) fn copy_golden(&self, name: &str, to: &str) {
        let golden = format!("{}/tests/golden/{name}/.", env!("CARGO_MANIFEST_DIR"));
        xtask::run(Command::new("cp").args(["-R", &golden]).arg(self.path(to))).unwrap();
    }

    pub(crate) fn list(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(folder)).unwrap();
        let mut names: Vec<_> = entries
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect();
        names.sort();
        names
    }

    pub(crate) fn model(&self, name: &str, values: &[f32]) {
        self.tensors(name, &[("w", values)]);
    }

    /// `tensors` are in the order of their names.
    pub(crate) fn tensors(&self, name: &str, tensors: &[(&str, &[f32])]) {
        let shapes = tensors
            .iter()
            .map(|(name, values)| (name.to_string(), Dtype::F32, vec![values.len() as u64]));
        let mut writer =
            ModelWriter::create(&self.path(name), Layout::new(shapes, None).unwrap()).unwrap();
        let values = tensors.iter().flat_map(|(_, values)| *values);
        writer
            .write(
                &values
                    .flat_map(|value| value.to_le_bytes())
                    .collect::<Vec<_>>(),
            )
            .unwrap();
        writer.finish_unsynced().unwrap();
    }

    pub(crate) fn lines(&self, name: &str) -> Vec<Json> {
        self.read(name)
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    /// Those of its tensor `w`, or else of all its tensors in the order of their names.
    pub(crate) fn values(&self, name: &str) -> Vec<f32> {
        let model = Model::open(&self.path(name)).unwrap();
        let has_w = model.layout().tensor("w").is_some();
        let model = model.select(|tensor| !has_w || tensor.name == "w").unwrap();
        let mut bytes = vec![0; model.layout().data_len() as usize];
        model.read_at(0, &mut bytes).unwrap();
        bytes
            .as_chunks()
            .0
            .iter()
            .map(|bytes| f32::from_le_bytes(*bytes))
            .collect()
    }

    /// A job for `site-1` and `site-3`, whose trainer is `script`. The example trainer is `$ADD` there, and with it each
    /// round adds (1 × 1 + 3 × 3) / 4 = 2.5.
    pub(crate) fn job(&self, rounds: u32, script: &str, more: &str) {
        self.model("start.safetensors", &[0.0, 1.0]);
        let trainer = json!(["sh", "-c", script]);
        let job = "name = 'test'\nmodel = 'start.safetensors'\nsites = ['site-1', 'site-3']\n";
        self.write(
            "job.toml",
            format!("{job}rounds = {rounds}\ntrainer = {trainer}\n{more}"),
        );
    }

    /// As [`job`](Self::job), without `site-3`.
    pub(crate) fn job_at_site_1(&self, rounds: u32, script: &str, more: &str) {
        self.job(rounds, script, more);
        self.edit("job.toml", ", 'site-3'", "");
    }

    /// A job whose trainer is the example `$STUDY`. `keys` go above its tables and `tables` below. Each round adds 2.5, as
    /// the sites add 1 and 3 at those weights.
    pub(crate) fn study(&self, rounds: u32, keys: &str, tables: &str) {
        let settings = "[config]\nadd = 1\ntarget = 5.5\n[site_config.site-3]\nadd = 3\nweight = 3";
        self.job(
            rounds,
            r#"exec "$STUDY""#,
            &format!("{keys}\n{settings}\n{tables}"),
        );
    }

    /// Checks that the command succeeds and logs all of `words`, and returns its result.
    pub(crate) fn says(&self, arguments: &str, words: &[&str]) -> Json {
        let mut running = self.start(arguments);
        let result = running.ends_with(0);
        assert!(
            words.iter().all(|word| running.log.contains(word)),
            "{words:?}"
        );
        result
    }

    /// The folder of a site's latest job.
    pub(crate) fn job_folder(&self, site: &str) -> String {
        let attempts = self
            .list(&format!("kits/{site}"))
            .into_iter()
            .filter_map(|name| Some((name.rsplit_once('-')?.1.parse::<u32>().ok()?, name)));
        format!("kits/{site}/{}", attempts.max().unwrap().1)
    }

    /// The id by which sites know the study in an output folder.
    pub(crate) fn study_id(&self, out: &str) -> String {
        let state: Json =
            serde_json::from_str(&self.read(&format!("{out}/checkpoint/state.json"))).unwrap();
        state["job_id"].as_str().unwrap().into()
    }

    /// Kits whose sites ask for no approval.
    pub(crate) fn provision(&self, scheme: &str) -> u16 {
        let port = xtask::free_port();
        self.ok(&format!(
            "provision kits --server 127.0.0.1:{port} --sites site-1,site-3 --scheme {scheme} --no-approval"
        ));
        port
    }

    /// Kits that a site takes for NVFlare's, since their root is not from `fedferry provision`. They have no policy.
    pub(crate) fn provision_as_nvflare(&self, scheme: &str) -> u16 {
        let port = self.provision(scheme);
        let script = r#"
            cd kits && rm site-*/local/policy.toml
            openssl req -x509 -newkey rsa:2048 -nodes -keyout ../root.key -subj /CN=consortium -out ../root.pem
            echo basicConstraints=CA:FALSE > ../v3
            for file in */startup/*.crt; do
                openssl x509 -in $file -x509toreq -key ${file%.crt}.key -copy_extensions copy -ext subjectAltName -out ../request.pem
                openssl x509 -req -in ../request.pem -copy_extensions copy -extfile ../v3 -CA ../root.pem -CAkey ../root.key -out ../new.crt
                mv ../new.crt $file && cp ../root.pem ${file%/*}/rootCA.pem
            done"#;
        xtask::output(
            Command::new("sh")
                .args(["-ec", script])
                .current_dir(self.path("")),
        )
        .unwrap();
        port
    }

    /// Makes a shared library of a C file beside the tests.
    pub(crate) fn compile(&self, source: &str, library: &str) {
        let source = format!("{}/tests/program/{source}", env!("CARGO_MANIFEST_DIR"));
        let mut compiler = Command::new("cc");
        compiler.args(["-shared", "-fPIC", &source, "-o"]);
        xtask::run(compiler.arg(self.path(library))).unwrap();
    }

    /// A shell script that can be run. Another process writes it, since one that a thread here has open cannot be.
    pub(crate) fn script(&self, name: &str, lines: &str) {
        self.write("script.txt", format!("#!/bin/sh\n{lines}\n"));
        let mut install = Command::new("install");
        xtask::run(
            install
                .arg("-D")
                .args([self.path("script.txt"), self.path(name)]),
        )
        .unwrap();
    }

    /// The last nine bits of its mode.
    pub(crate) fn mode(&self, name: &str) -> u32 {
        self.path(name).metadata().unwrap().permissions().mode() & 0o777
    }

    pub(crate) fn link(&self, name: &str, target: &str) {
        std::os::unix::fs::symlink(target, self.path(name)).unwrap();
    }

    pub(crate) fn command(&self, arguments: &str) -> Command {
        let add = examples().join("add_trainer");
        assert!(
            add.exists(),
            "build the examples first: cargo build --examples"
        );
        let mut command = Command::new(PROGRAM);
        command
            .args(arguments.split(' '))
            .arg("--json")
            .current_dir(self.0.path());
        command
            .env("STUDY", add.with_file_name("study_trainer"))
            .env("ADD", add)
            .env("PLACE", self.0.path());
        for inherited in [
            "CUDA_VISIBLE_DEVICES",
            "HTTPS_PROXY",
            "https_proxy",
            "http_proxy",
            "grpc_proxy",
            "NO_PROXY",
            "no_proxy",
        ] {
            command.env_remove(inherited);
        }
        command
    }

    pub(crate) fn start(&self, arguments: &str) -> Running {
        Running::start(&mut self.command(arguments))
    }

    pub(crate) fn ok(&self, arguments: &str) -> Json {
        self.start(arguments).ends_with(0)
    }

    /// Checks that the command fails, and that its message has all of `words`.
    pub(crate) fn fails(&self, arguments: &str, words: &[&str]) {
        self.start(arguments).fails(words);
    }

    /// The processes that this place's sites have started for their jobs, and that still run.
    pub(crate) fn trainers(&self) -> Vec<Pid> {
        let ours = format!("PLACE={}\0", self.0.path().display());
        let pids = fs::read_dir("/proc")
            .unwrap()
            .flatten()
            .filter_map(|entry| {
                let environment =
                    String::from_utf8_lossy(&fs::read(entry.path().join("environ")).ok()?)
                        .into_owned();
                let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?);
                pid.filter(|_| {
                    environment.contains(&ours) && environment.contains("FEDFERRY_GROUP=")
                })
            });
        pids.collect()
    }

    /// The process ids that a script has written into a file, once there are `count`.
    pub(crate) fn pids(&self, count: usize) -> Vec<Pid> {
        let read = || fs::read_to_string(self.path("pids")).unwrap_or_default();
        until("the trainers have started", || {
            read().matches('\n').count() >= count
        });
        read()
            .lines()
            .map(|pid| Pid::from_raw(pid.parse().unwrap()).unwrap())
            .collect()
    }
}

/// The folder with the example trainers.
pub(crate) fn examples() -> PathBuf {
    Path::new(PROGRAM).with_file_name("examples")
}

/// Waits for something that only another process can bring about.
pub(crate) fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < LONG, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// The same command, started by a shell that first runs `prelude`.
pub(crate) fn after(prelude: &str, program: &Command) -> Command {
    let script = format!(r#"{prelude}; exec "$@""#);
    started_by("sh", &["-c", &script, "sh"], program)
}

/// The same command, as the last arguments of `starter`.
pub(crate) fn started_by(starter: &str, arguments: &[&str], program: &Command) -> Command {
    let mut command = Command::new(starter);
    command
        .args(arguments)
        .arg(program.get_program())
        .args(program.get_args());
    command.current_dir(program.get_current_dir().unwrap());
    for (name, value) in program.get_envs() {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    command
}

/// A whole GPU, as a status shows it.
pub(crate) fn gpu_0() -> Json {
    json!([{"kind": "gpu", "unit": "0", "bytes": null}])
}

pub(crate) fn is_alive(pid: &Pid) -> bool {
    test_kill_process(*pid).is_ok()
}

pub(crate) struct Running {
    process: Child,
    lines: Receiver<String>,
    pub(crate) log: String,
}

impl Running {
    pub(crate) fn start(command: &mut Command) -> Self {
        let mut process = command
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let ((heard, lines), stderr) = (channel(), BufReader::new(process.stderr.take().unwrap()));
        std::thread::spawn(move || {
            stderr
                .lines()
                .for_each(|line| _ = heard.send(line.unwrap()))
        });
        Self {
            process,
            lines,
            log: String::new(),
        }
    }

    /// Waits for a log line with `words`, and returns what follows them.
    pub(crate) fn logs(&mut self, words: &str) -> String {
        let deadline = Instant::now() + LONG;
        loop {
            let line = self
                .lines
                .recv_timeout(deadline.saturating_duration_since(Instant::now()));
            let line = line.unwrap_or_else(|_| panic!("{words:?} is not in:\n{}", self.log));
            self.log += &format!("{line}\n");
            if let Some((_, rest)) = line.split_once(words) {
                return rest.into();
            }
        }
    }

    pub(crate) fn has_ended(&mut self) -> bool {
        self.process.try_wait().unwrap().is_some()
    }

    pub(crate) fn kill(&mut self) {
        self.process
            .kill()
            .and_then(|()| self.process.wait())
            .unwrap();
    }

    /// How it has ended, if it has. A panic, even on a thread that the process outlived, fails the test.
    pub(crate) fn exit(&mut self) -> Option<ExitStatus> {
        let exit = self.process.try_wait().unwrap()?;
        self.log.extend(self.lines.iter().map(|line| line + "\n"));
        assert!(!self.log.contains("panicked"));
        Some(exit)
    }

    pub(crate) fn signal(&mut self, signal: Signal) -> &mut Self {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
        self
    }

    pub(crate) fn ends_with(&mut self, status: i32) -> Json {
        let mut stdout = self.process.stdout.take().unwrap();
        let printed = std::thread::spawn(move || {
            let mut text = String::new();
            stdout.read_to_string(&mut text).map(|_| text).unwrap()
        });
        until("the program has ended", || {
            self.process.try_wait().unwrap().is_some()
        });
        assert_eq!(self.exit().unwrap().code(), Some(status), "{}", self.log);
        if status == 2 {
            Json::Null
        } else {
            serde_json::from_str(&printed.join().unwrap()).unwrap()
        }
    }

    pub(crate) fn fails(&mut self, words: &[&str]) {
        let result = self.ends_with(1);
        let message = result["error"].as_str().unwrap();
        assert!(
            result["ok"] == false && words.iter().all(|word| message.contains(word)),
            "{words:?} are not all in: {message}"
        );
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.log
                .extend(self.lines.try_iter().map(|line| line + "\n"));
            eprintln!("--- log of process {}\n{}", self.process.id(), self.log);
        }
        if self.process.try_wait().unwrap().is_none() {
            self.signal(Signal::TERM).process.wait().unwrap();
        }
    }
}
