//! The provider against real processes, inside a program that is not troupe.

use std::path::Path;

use tokio::io::{AsyncBufReadExt, BufReader};
use troupe_kernel::{Kernel, Row};
use troupe_messages::policy::Confinement;

use super::*;
use crate::sandbox::SandboxLocal;

const LONG: Duration = Duration::from_secs(60);
/// Prints the ids of three processes that ignore SIGTERM, in another session, orphaned, and in place.
const STUBBORN: &str =
    "trap '' TERM; setsid sleep 600 & echo $!; (setsid sleep 600 & echo $!); echo $$; exec sleep 600";

async fn start() -> (Kernel, Arc<dyn Subprocess>) {
    let kernel = Kernel::builder().start().unwrap();
    let env = [("PATH".to_owned(), std::env::var("PATH").unwrap())].into();
    kernel.root().provide(Arc::new(Host::new("/nonexistent".into(), "/".into(), "test".into(), env))).unwrap();
    kernel.root().mount_all([Row::new(SubprocessLocal::default()), Row::new(SandboxLocal::default())]).await.unwrap();
    let subprocess = kernel.root().service().unwrap();
    (kernel, subprocess)
}

fn bash(script: &str) -> Command {
    Command::new("bash", "/").args(["-c", script])
}

/// Starts [`STUBBORN`], and gives a way to count its survivors.
async fn stubborn(subprocess: &dyn Subprocess) -> (Child, impl Fn() -> usize + use<>) {
    let mut child = subprocess.spawn(bash(STUBBORN)).await.unwrap();
    let mut lines = BufReader::new(&mut child.stdout).lines();
    let mut ids = Vec::new();
    while ids.len() < 3 {
        ids.push(lines.next_line().await.unwrap().unwrap());
    }
    let alive = move || ids.iter().filter(|id| Path::new("/proc").join(id).exists()).count();
    assert_eq!(alive(), 3);
    (child, alive)
}

#[tokio::test]
async fn output_gives_both_streams_and_the_status_confined_or_not() {
    let (kernel, subprocess) = start().await;
    let plain = bash("cat; echo out; echo err >&2; exit 3");
    for command in [plain.clone(), plain.confined(Confinement::new(Mode::ReadOnly))] {
        let output = subprocess.output(command, LONG).await.unwrap();
        assert_eq!(
            (output.status.code(), &output.stdout[..], &output.stderr[..]),
            (Some(3), &b"out\n"[..], &b"err\n"[..])
        );
    }
    kernel.shutdown().await;
}

#[tokio::test]
async fn a_command_inherits_no_descriptor_and_no_signal_setting() {
    let (kernel, subprocess) = start().await;
    let leaked = rustix::io::fcntl_dupfd_cloexec(std::io::stderr(), 500).unwrap();
    rustix::io::fcntl_setfd(&leaked, rustix::io::FdFlags::empty()).unwrap();
    let script = "ls /proc/$$/fd; yes | head -c0; echo ${PIPESTATUS[0]}";

    let output = subprocess.output(bash(script), LONG).await.unwrap();

    assert_eq!(String::from_utf8_lossy(&output.stdout), "0\n1\n2\n141\n");
    kernel.shutdown().await;
}

#[tokio::test]
async fn terminate_ends_processes_that_ignore_term_or_leave_the_group() {
    let (kernel, subprocess) = start().await;
    let (child, alive) = stubborn(&*subprocess).await;

    child.tree.terminate(Duration::from_millis(50)).await;
    child.tree.gone().await;

    assert_eq!(alive(), 0);
    kernel.shutdown().await;
}

#[tokio::test]
async fn shutdown_waits_for_every_tree_to_die() {
    let (kernel, subprocess) = start().await;
    let (_child, alive) = stubborn(&*subprocess).await;

    kernel.shutdown().await;

    assert_eq!(alive(), 0);
}

#[tokio::test]
async fn each_way_of_not_getting_a_result_has_its_own_error() {
    let (kernel, subprocess) = start().await;
    let error = async |command, limit| subprocess.output(command, limit).await.unwrap_err();

    assert!(matches!(error(Command::new("bash", "/no/such/place"), LONG).await, ProcessError::Directory { .. }));
    assert!(matches!(error(Command::new("no-such-program", "/"), LONG).await, ProcessError::Program { .. }));
    assert!(matches!(error(Command::new("/etc/passwd", "/"), LONG).await, ProcessError::Program { .. }));
    assert!(matches!(error(bash("sleep 600"), Duration::from_millis(20)).await, ProcessError::TimedOut { .. }));
    assert!(matches!(error(bash("cat /dev/zero"), LONG).await, ProcessError::TooMuchOutput { .. }));
    kernel.shutdown().await;
}
