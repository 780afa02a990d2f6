//! A scratch home and workspace to run the binary in.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

use crate::process::{Output, Process};
use crate::provider::Provider;
use crate::sdk::Sdk;
use crate::watched::eventually;

/// A home, a workspace and an environment of its own, removed when dropped.
///
/// Commands see none of the test's environment but `PATH`. Every model route points at the
/// [`Provider`], with the key [`World::KEY`], so nothing can reach a real one.
pub struct World {
    scratch: TempDir,
    binary: PathBuf,
    env: BTreeMap<String, OsString>,
    patches: Vec<PathBuf>,
}

impl World {
    /// The API key of every route.
    pub const KEY: &str = "lab-secret-key";

    /// A world for the troupe binary at `binary`, such as `env!("CARGO_BIN_EXE_troupe")`.
    pub fn new(binary: impl AsRef<Path>, provider: &Provider) -> Self {
        // Sandboxes may leave the system's temporary folder writable, which would hide an escape.
        let base = std::env::home_dir().expect("the user has a home").join(".cache/troupe-lab");
        fs::create_dir_all(&base).expect("the user's cache is writable");
        let base = base.canonicalize().expect("it was just created");
        let scratch = tempfile::Builder::new().prefix("world-").tempdir_in(base).expect("the user's cache is writable");
        let binary = std::path::absolute(binary).expect("the binary has a path");
        let mut world = Self { scratch, binary, env: BTreeMap::new(), patches: Vec::new() };
        fs::create_dir(world.workspace()).expect("the scratch folder is writable");

        let (root, home, url) = (world.root().to_owned(), world.home(), provider.url());
        world.set_env("PATH", std::env::var_os("PATH").unwrap_or_default());
        world.set_env("LANG", "C.UTF-8").set_env("HOME", root).set_env("TROUPE_HOME", home);
        for (vendor, prefix) in
            [("DEEPSEEK", ""), ("ANTHROPIC", ""), ("OPENAI", "/v1"), ("OPENROUTER", "/v1"), ("OLLAMA", "/v1")]
        {
            world.set_env(&format!("{vendor}_API_KEY"), Self::KEY);
            world.set_env(&format!("{vendor}_BASE_URL"), format!("{url}{prefix}"));
        }
        world
    }

    /// The folder that holds everything, and `HOME`. It lies outside the workspace.
    pub fn root(&self) -> &Path {
        self.scratch.path()
    }

    /// `TROUPE_HOME`. It does not exist until something creates it.
    pub fn home(&self) -> PathBuf {
        self.root().join("home")
    }

    /// The working directory of every command.
    pub fn workspace(&self) -> PathBuf {
        self.root().join("workspace")
    }

    /// A path within the workspace. An absolute one is returned as it is.
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.workspace().join(path)
    }

    /// The environment of every command, for a harness embedded in the test.
    pub fn env(&self) -> impl Iterator<Item = (String, String)> + '_ {
        self.env.iter().map(|(name, value)| (name.clone(), value.to_string_lossy().into_owned()))
    }

    /// Sets a variable for later commands.
    pub fn set_env(&mut self, name: &str, value: impl Into<OsString>) -> &mut Self {
        self.env.insert(name.to_owned(), value.into());
        self
    }

    /// Removes a variable for later commands.
    pub fn unset_env(&mut self, name: &str) -> &mut Self {
        self.env.remove(name);
        self
    }

    /// Saves a patch file, which [`profile`](Self::profile) and its shortcuts then apply.
    pub fn patch(&mut self, yaml: impl AsRef<[u8]>) -> PathBuf {
        let path = self.write(self.root().join(format!("patch-{}.yml", self.patches.len())), yaml);
        self.patches.push(path.clone());
        path
    }

    /// Writes a file, and any folders above it.
    pub fn write(&self, path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(path);
        let written = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(&path, content));
        written.unwrap_or_else(|error| panic!("cannot write {}: {error}", path.display()));
        path
    }

    /// Reads a text file.
    pub fn read(&self, path: impl AsRef<Path>) -> String {
        let path = self.path(path);
        fs::read_to_string(&path).unwrap_or_else(|error| panic!("cannot read {}: {error}", path.display()))
    }

    /// Waits until a file exists and is not empty, and reads it.
    #[track_caller]
    pub fn wait_file(&self, path: impl AsRef<Path>) -> String {
        let path = self.path(path);
        eventually(&path.to_string_lossy(), || fs::metadata(&path).is_ok_and(|file| file.len() > 0));
        self.read(path)
    }

    /// Runs git in the workspace, requires success, and returns what it printed.
    #[track_caller]
    pub fn git(&self, arguments: &[&str]) -> String {
        Process::spawn(self.program("git").args(arguments)).wait().success().stdout
    }

    /// Makes the workspace a repository, with everything in it committed on `main`.
    #[track_caller]
    pub fn git_init(&self) {
        self.write(self.root().join(".gitconfig"), "[user]\nname = lab\nemail = lab@localhost\n");
        self.git(&["init", "--quiet", "--initial-branch=main"]);
        self.git(&["add", "--all"]);
        self.git(&["commit", "--quiet", "--allow-empty", "--message=Start"]);
    }

    /// Any program, in the workspace, with this world's environment and no input.
    pub fn program(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.workspace()).env_clear().envs(&self.env).stdin(Stdio::null());
        command
    }

    /// The binary, with no arguments yet.
    pub fn command(&self) -> Command {
        self.program(&self.binary)
    }

    /// The binary with `--profile` and this world's patches.
    pub fn profile(&self, name: &str) -> Command {
        let mut command = self.command();
        command.args(["--profile", name]);
        for patch in &self.patches {
            command.arg("--patch").arg(patch);
        }
        command
    }

    /// Starts the binary with exactly these arguments.
    #[track_caller]
    pub fn spawn(&self, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Process {
        Process::spawn(self.command().args(arguments))
    }

    /// Runs the binary to its end with exactly these arguments.
    #[track_caller]
    pub fn run(&self, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Output {
        self.spawn(arguments).wait()
    }

    /// Starts the headless profile.
    #[track_caller]
    pub fn spawn_headless(&self, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Process {
        Process::spawn(self.profile("headless").args(arguments))
    }

    /// Runs the headless profile to its end.
    #[track_caller]
    pub fn headless(&self, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Output {
        self.spawn_headless(arguments).wait()
    }

    /// Starts the SDK server and initializes it for the workspace and the default model.
    #[track_caller]
    pub fn sdk(&self) -> Sdk {
        let sdk = Sdk::spawn(&mut self.profile("sdk"));
        sdk.initialize(&self.workspace());
        sdk
    }

    /// Every session log in the home, oldest first.
    pub fn logs(&self) -> Vec<Log> {
        let inside = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let files = inside(self.home().join("sessions")).flat_map(inside).flat_map(inside);
        let is_log = |path: &PathBuf| path.ends_with("session.v1.jsonl.zstd") || path.ends_with("session.v1.jsonl");
        let mut logs: Vec<Log> = files.filter(is_log).filter_map(Log::read).collect();
        logs.sort_by_key(|log| log.header["createdAt"].as_u64());
        logs
    }

    /// The log of one session.
    #[track_caller]
    pub fn log(&self, session: &str) -> Log {
        let Some(log) = self.logs().into_iter().find(|log| log.id() == session) else {
            panic!("session {session:?} has no log");
        };
        log
    }

    /// The log of the only session that has no parent.
    #[track_caller]
    pub fn root_log(&self) -> Log {
        let mut roots: Vec<Log> = self.logs().into_iter().filter(|log| log.header["parentSession"].is_null()).collect();
        assert_eq!(roots.len(), 1, "expected one session without a parent");
        roots.remove(0)
    }
}

/// A session log as it is stored, read without any of troupe's code.
#[derive(Clone, Debug)]
pub struct Log {
    /// The file.
    pub path: PathBuf,
    /// Its first line.
    pub header: Value,
    /// One value for each line after the header. Packed runs of chunks stay packed.
    pub events: Vec<Value>,
}

impl Log {
    /// Reads up to the first damage, since a live or killed writer may leave a torn tail.
    fn read(path: PathBuf) -> Option<Self> {
        let mut text = fs::read(&path).ok()?;
        if path.extension() == Some("zstd".as_ref()) {
            let frames = std::mem::take(&mut text);
            let _ = zstd::Decoder::new(frames.as_slice()).ok()?.read_to_end(&mut text);
        }
        let mut lines = serde_json::Deserializer::from_slice(&text).into_iter().map_while(Result::ok);
        Some(Self { path, header: lines.next()?, events: lines.collect() })
    }

    /// The session's id.
    pub fn id(&self) -> &str {
        self.header["id"].as_str().unwrap_or_default()
    }

    /// The type of each event, in order.
    pub fn types(&self) -> Vec<&str> {
        self.events.iter().filter_map(|event| event["type"].as_str()).collect()
    }

    /// The `data` of each event of one type, in order.
    pub fn data(&self, kind: &str) -> Vec<&Value> {
        self.events.iter().filter(|event| event["type"] == kind).map(|event| &event["data"]).collect()
    }
}
