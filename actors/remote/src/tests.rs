//! Both ends in one process, joined by a pipe that a test can cut or clog. `tests/remote` goes through sshd.

#![allow(clippy::disallowed_types, reason = "test rigs are not actors")]

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Output};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use troupe_kernel::{Ctx, Fault, Kernel, Plugin, Row, describe};
use troupe_messages::fs::{Access, Change, Expect, Fs, Walk};
use troupe_messages::host::{Host, Loader};
use troupe_messages::machine::{Machine, UNREACHABLE};
use troupe_messages::policy::{Confinement, Mode};
use troupe_messages::subprocess::{Child, Command, ProcessError, ProcessTree, Subprocess};

use crate::protocol::VERSION;

const LONG: Duration = Duration::from_secs(120);

fn host(root: &Path) -> Host {
    let env = [("PATH", std::env::var("PATH").unwrap()), ("TMPDIR", root.display().to_string())];
    Host::new(root.join("home"), root.into(), "test".into(), env.map(|(name, value)| (name.into(), value)).into())
}

/// Stands in for `ssh`: whatever it is asked to run, it starts a server.
#[derive(Clone)]
struct Cable {
    root: PathBuf,
    ends: Arc<Mutex<Vec<ServerEnd>>>,
}

#[derive(Clone, Default)]
struct ServerEnd {
    cut: CancellationToken,
    clogged: CancellationToken,
    ended: CancellationToken,
}

impl Plugin for Cable {
    const NAME: &'static str = "cable";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        Ok(ctx.provide::<dyn Subprocess>(Arc::new(self))?)
    }
}

#[async_trait]
impl Subprocess for Cable {
    async fn spawn(&self, _: Command) -> Result<Child, ProcessError> {
        let ((client, mut left), (mut right, server)) = (tokio::io::duplex(64 << 10), tokio::io::duplex(64 << 10));
        let (end, host) = (ServerEnd::default(), host(&self.root));
        self.ends.lock().push(end.clone());
        let ServerEnd { cut, clogged, ended } = end.clone();
        tokio::spawn(cut.run_until_cancelled_owned(async move {
            if clogged.run_until_cancelled(tokio::io::copy_bidirectional(&mut left, &mut right)).await.is_none() {
                std::future::pending().await
            }
        }));
        tokio::spawn(async move {
            let ((input, output), _ended) = (tokio::io::split(server), ended.drop_guard());
            let _ = crate::serve(
                troupe_machine::local(host.into()),
                &[troupe_exec::plugins(), troupe_files::plugins()].concat(),
                input,
                output,
            )
            .await;
        });
        let (stdout, stdin) = tokio::io::split(client);
        Ok(Child::new(Some(Box::new(stdin)), Box::new(stdout), Box::new(tokio::io::empty()), Box::new(end)))
    }

    async fn output(&self, _: Command, _: Duration) -> Result<Output, ProcessError> {
        unreachable!("a link is spawned")
    }
}

#[async_trait]
impl ProcessTree for ServerEnd {
    async fn exit(&self) -> ExitStatus {
        self.gone().await;
        ExitStatus::from_raw(255 << 8)
    }

    async fn gone(&self) {
        self.ended.cancelled().await;
    }

    async fn terminate(&self, _: Duration) {}
}

/// Gives this row in place of `subprocess-local`.
struct Catalogue(Row);

#[async_trait]
impl Loader for Catalogue {
    fn row(&self, _: &str, _: Value) -> Result<Row, Fault> {
        Ok(self.0.clone())
    }

    fn preset(&self, _: &str) -> Result<Vec<Row>, Fault> {
        Ok(Vec::new())
    }

    fn sources(&self) -> watch::Receiver<BTreeSet<PathBuf>> {
        watch::channel(BTreeSet::new()).1
    }

    async fn reload(&self) -> Result<Vec<String>, Fault> {
        Ok(Vec::new())
    }
}

async fn boot(root: &Path, local: Row, config: Value) -> Result<Kernel, String> {
    let kernel = Kernel::builder().start().unwrap();
    kernel.root().provide(Arc::new(host(root))).unwrap();
    kernel.root().register(troupe_machine::local(host(root).into())).unwrap();
    kernel.root().provide::<dyn Loader>(Arc::new(Catalogue(local))).unwrap();
    kernel.root().mount_all([crate::plugins()[0].row(config).unwrap()]).await.map_err(|error| describe(&error))?;
    Ok(kernel)
}

struct Pair {
    kernel: Kernel,
    cable: Cable,
    fs: Arc<dyn Fs>,
    subprocess: Arc<dyn Subprocess>,
    access: Access,
    _scratch: tempfile::TempDir,
}

impl Pair {
    async fn new(ping_timeout: Duration) -> Self {
        let scratch = tempfile::tempdir().unwrap();
        let cable = Cable { root: scratch.path().canonicalize().unwrap(), ends: Arc::default() };
        let config = json!({"command": ["cable"], "timeoutMs": ping_timeout.as_millis() as u64});
        let kernel = boot(&cable.root, Row::new(cable.clone()), config).await.unwrap();
        let access = Access::new(cable.root.clone(), Confinement::new(Mode::DangerFullAccess), Default::default());
        let (fs, subprocess) = (kernel.root().service().unwrap(), kernel.root().service().unwrap());
        Self { kernel, cable, fs, subprocess, access, _scratch: scratch }
    }

    fn bash(&self, script: &str) -> Command {
        Command::new("bash", &self.cable.root).args(["-c", script])
    }

    async fn printed(&self, script: &str) -> String {
        String::from_utf8(self.subprocess.output(self.bash(script), LONG).await.unwrap().stdout).unwrap()
    }

    /// Starts a script, and gives the first line that it prints.
    async fn started(&self, script: &str) -> (Child, String) {
        let mut child = self.subprocess.spawn(self.bash(script)).await.unwrap();
        let line = BufReader::new(&mut child.stdout).lines().next_line().await.unwrap().unwrap();
        (child, line)
    }

    fn server(&self) -> ServerEnd {
        self.cable.ends.lock().last().unwrap().clone()
    }
}

fn is_alive(id: &str) -> bool {
    rustix::process::test_kill_process(rustix::process::Pid::from_raw(id.parse().unwrap()).unwrap()).is_ok()
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}

#[tokio::test]
async fn a_failed_handshake_names_its_cause() {
    let local = troupe_exec::plugins().into_iter().find(|plugin| plugin.name() == "subprocess-local").unwrap();
    for (script, cause) in [
        ("echo troupe-remote 0.0.1; cat", &*format!("it has troupe 0.0.1, and this is {VERSION}")),
        ("echo 'Welcome to build'; cat", "printed \"Welcome to build\" before troupe could answer"),
        ("printf 'Hi \\033[2J'; echo troupe-remote 1; cat", "printed \"Hi \\u{1b}[2J\" before"),
        ("yes | tr -d '\\n'", "If that is a login banner"),
        (&format!("printf 'troupe-remote {VERSION}\\r\\n'; cat"), "opens a terminal"),
        ("exec \"$0\"", "(exit status: 127)"),
        ("exec \"$0\"", "no-such-troupe: not found"),
        ("exec \"$0\"", "set `binary`"),
        ("yes | head -c 1000000 >&2; echo Permission denied >&2; exit 255", "y Permission denied"),
    ] {
        let config = json!({"command": ["sh", "-c", script], "binary": "no-such-troupe"});
        assert_has(&boot(Path::new("/"), local.row(Value::Null).unwrap(), config).await.err().unwrap(), cause);
    }
}

#[tokio::test]
async fn bytes_of_any_kind_cross_whole_in_both_directions() {
    let pair = Pair::new(LONG).await;
    let sent: Vec<u8> = (0..3_000_000_u32).map(|number| (number % 251) as u8).collect();
    let command = pair.bash("tee copy; echo done >&2; exit 3").interactive();
    let Child { stdin, mut stdout, mut stderr, tree, .. } = pair.subprocess.spawn(command).await.unwrap();

    let (mut echoed, mut errors) = (Vec::new(), String::new());
    tokio::try_join!(async { stdin.unwrap().write_all(&sent).await }, stdout.read_to_end(&mut echoed)).unwrap();
    stderr.read_to_string(&mut errors).await.unwrap();

    assert!(echoed == sent);
    assert_eq!((tree.exit().await.code(), &*errors, tree.lost()), (Some(3), "done\n", None));
    assert!(pair.fs.bytes(&pair.access, "copy".as_ref(), usize::MAX >> 1).await.unwrap() == sent);
    assert_eq!(pair.fs.bytes(&pair.access, "copy".as_ref(), 9).await.unwrap_err().code, "FS_TOO_LARGE");
}

#[tokio::test]
async fn floods_that_nobody_reads_stop_at_their_source_and_stall_no_other_call() {
    let pair = Pair::new(LONG).await;
    // Each notes how many blocks of 64 KiB it has got rid of.
    let flood = "echo $$; while head -c 65536 /dev/zero; do echo >>sent.$$; done";
    let floods = futures::future::join_all([flood; 8].map(|script| pair.started(script))).await;

    for _ in 0..20 {
        assert_eq!(pair.printed("head -c 1000000 /dev/zero | tr '\\0' x").await.len(), 1_000_000);
    }

    for (_, id) in &floods {
        let blocks = std::fs::read(pair.cable.root.join(format!("sent.{id}"))).unwrap_or_default().len();
        assert!(is_alive(id) && blocks <= 8, "{blocks} blocks were taken from a flood");
    }
}

#[tokio::test]
async fn many_calls_that_are_abandoned_leave_the_link_standing() {
    let pair = Pair::new(LONG).await;
    for round in 0..8 {
        let mut calls: futures::stream::FuturesUnordered<_> =
            (0..300).map(|_| pair.fs.existing(vec![pair.cable.root.clone()])).collect();
        for _ in 0..=round {
            assert_eq!(futures::StreamExt::next(&mut calls).await.unwrap().unwrap().len(), 1);
        }
    }
    assert_eq!(pair.printed("echo up").await, "up\n");
    assert_eq!(pair.cable.ends.lock().len(), 1);
}

#[tokio::test]
async fn dropping_or_terminating_a_tree_ends_its_processes() {
    let pair = Pair::new(LONG).await;
    let (stubborn, id) = pair.started("trap '' TERM; echo $$; sleep 600").await;
    stubborn.tree.terminate(Duration::from_millis(50)).await;
    assert_eq!((stubborn.tree.exit().await.signal(), stubborn.tree.lost(), is_alive(&id)), (Some(9), None, false));

    let (Child { mut stdout, tree, .. }, _) = pair.started("echo; sleep 600").await;
    drop(tree);
    assert_eq!(stdout.read(&mut [0]).await.unwrap(), 0);
}

#[tokio::test]
async fn a_cut_link_fails_its_calls_kills_its_programs_and_repeats_nothing() {
    let pair = Pair::new(LONG).await;
    let temp = Machine::of(pair.kernel.root()).unwrap().temp.clone().unwrap();
    std::fs::write(temp.join("kept"), "").unwrap();
    let (child, id) = pair.started("mkfifo begun; setsid sleep 600 & echo $!; wait").await;
    let server = pair.server();

    let deploying = pair.subprocess.output(pair.bash("echo once >>deploys; echo >begun; sleep 600"), LONG);
    let (deployed, ()) = tokio::join!(deploying, async {
        tokio::fs::read(pair.cable.root.join("begun")).await.unwrap();
        server.cut.cancel();
    });

    assert_has(&deployed.unwrap_err().to_string(), "may have taken effect");
    assert_eq!(child.tree.exit().await.signal(), Some(9));
    assert_has(&child.tree.lost().unwrap(), "the link to the remote host was lost");
    server.gone().await;
    assert!(!is_alive(&id));
    assert_eq!(pair.printed("cat deploys").await, "once\n");
    assert!(temp.join("kept").exists());
    pair.kernel.shutdown().await;
    assert!(!temp.exists());
}

#[tokio::test]
async fn both_ends_give_up_a_link_that_falls_silent() {
    let pair = Pair::new(Duration::from_secs(4)).await;
    let (_child, id) = pair.started("echo $$; sleep 600").await;
    let (server, disk) = (pair.server(), Machine::of(pair.kernel.root()).unwrap().disk.clone());

    server.clogged.cancel();

    let error = disk.exists("/".as_ref()).await.unwrap_err();
    assert_eq!(error.kind(), UNREACHABLE);
    assert_has(&error.to_string(), "it was silent for 4s");
    server.gone().await;
    assert!(!is_alive(&id));
    assert!(disk.exists("/".as_ref()).await.unwrap());
}

#[tokio::test]
async fn limits_and_errors_keep_their_meaning() {
    let pair = Pair::new(LONG).await;
    let mut reading = pair.access.clone();
    reading.confinement.mode = Mode::ReadOnly;
    let denied = pair.fs.change(&reading, "new".as_ref(), Change::Write("x".into()), Expect::Anything).await;
    assert_eq!(denied.unwrap_err().code, "FS_SANDBOX_DENIED");

    let run = async |command, limit| pair.subprocess.output(command, limit).await.unwrap_err();
    assert!(matches!(run(Command::new("true", "/no/such"), LONG).await, ProcessError::Directory { .. }));
    assert!(matches!(run(Command::new("no-such", "/"), LONG).await, ProcessError::Program { .. }));
    assert!(matches!(run(pair.bash("sleep 600"), Duration::from_millis(1)).await, ProcessError::TimedOut { .. }));

    let disk = Machine::of(pair.kernel.root()).unwrap().disk.clone();
    assert_eq!(disk.create("/no/such".as_ref()).await.err().unwrap().kind(), std::io::ErrorKind::NotFound);
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn odd_names_and_dates_fail_no_search_and_a_full_disk_fails_an_upload() {
    let pair = Pair::new(LONG).await;
    let odd = Path::new(std::ffi::OsStr::from_bytes(b"caf\xe9"));
    let file = std::fs::File::create(pair.cable.root.join(odd)).unwrap();
    file.set_modified(std::time::UNIX_EPOCH - LONG).unwrap();

    let found = pair.fs.list(&pair.access, Walk::new(".", 1 << 20)).await.unwrap();
    assert!(found.items.iter().any(|entry| entry.path == Path::new("caf\u{fffd}")), "{found:?}");
    assert_has(&pair.fs.resolve(&pair.access, odd).await.unwrap_err().message, "UTF-8");

    let mut full = Machine::of(pair.kernel.root()).unwrap().disk.create("/dev/full".as_ref()).await.unwrap();
    full.write_all(&vec![0; 1 << 20]).await.unwrap();
    assert_has(&full.shutdown().await.unwrap_err().to_string(), "No space left");
}

#[tokio::test]
async fn a_crashed_link_fails_its_calls_kills_its_programs_and_connects_again() {
    let pair = Pair::new(LONG).await;
    let (child, id) = pair.started("mkfifo begun; echo $$; sleep 600").await;
    let server = pair.server();

    let deploying = pair.subprocess.output(pair.bash("echo once >>deploys; echo >begun; sleep 600"), LONG);
    let (deployed, ()) = tokio::join!(deploying, async {
        tokio::fs::read(pair.cable.root.join("begun")).await.unwrap();
        pair.kernel.root().cell().find("remote/link").unwrap().crash("a test did it");
    });

    assert_has(&deployed.unwrap_err().to_string(), "may have taken effect");
    child.tree.gone().await;
    assert_has(&child.tree.lost().unwrap(), "the link to the remote host was lost");
    server.gone().await;
    assert!(!is_alive(&id));
    assert_eq!(pair.printed("cat deploys").await, "once\n");
}

#[tokio::test]
async fn a_row_that_is_down_does_not_give_way_to_the_local_machine() {
    let pair = Pair::new(LONG).await;

    pair.kernel.root().cell().find("remote").unwrap().stop().await;

    let machine = Machine::of(pair.kernel.root()).unwrap();
    assert!(!machine.is_local);
    assert_eq!(machine.disk.exists("/".as_ref()).await.unwrap_err().kind(), UNREACHABLE);
}
