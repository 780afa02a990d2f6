use std::process::Output;
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::Notify;
use troupe_kernel::{Kernel, Restart, Spec};
use troupe_messages::policy::{Confinement, Escalation, Mode, SandboxPolicy};
use troupe_messages::subprocess::{Child, Command, ProcessError, Subprocess};
use troupe_messages::tools::{Call, ToolError};

use super::*;
use crate::worker::tests::idle_proxy;

/// Runs the real git, without a sandbox. It never pushes a file named `hang`.
#[derive(Default)]
struct Host {
    hanging: Notify,
}

#[async_trait]
impl Subprocess for Host {
    async fn spawn(&self, _: Command) -> Result<Child, ProcessError> {
        unimplemented!("a checkout only collects output")
    }

    async fn output(&self, command: Command, _: Duration) -> Result<Output, ProcessError> {
        if command.args.contains(&"push".into()) && command.cwd.join("work/hang").exists() {
            self.hanging.notify_one();
            std::future::pending::<()>().await;
        }
        let mut git = std::process::Command::new(command.program);
        Ok(git.current_dir(command.cwd).args(command.args).envs(command.env).output().unwrap())
    }
}

#[async_trait]
impl SandboxPolicy for Host {
    fn mode(&self, _: &Agent) -> Mode {
        Mode::DangerFullAccess
    }

    async fn limits(&self, agent: &Agent) -> Result<Confinement, ToolError> {
        Ok(Confinement::new(self.mode(agent)))
    }

    async fn confine(&self, call: &Call, _: &Escalation) -> Result<Confinement, ToolError> {
        self.limits(&call.agent).await
    }
}

#[tokio::test]
async fn a_crash_in_mid_push_fails_the_save_and_the_attempt_and_the_next_starts_from_the_branch() -> Result<(), Fault> {
    let folder = tempfile::tempdir()?;
    let init = "git init -q origin && git -C origin -c user.name=a -c user.email=a@b commit -q --allow-empty -m first";
    assert!(std::process::Command::new("sh").args(["-c", init]).current_dir(&folder).status()?.success());
    let url = folder.path().join("origin").display().to_string();
    let source = Source { url, from: "HEAD".into(), base: None, branch: "troupe/task".into() };
    let work = workspace(&folder.path().join("checkouts"), &"task".into());
    let kernel = Kernel::builder().start()?;
    let host = Arc::new(Host::default());
    kernel.root().provide::<dyn Subprocess>(host.clone())?;
    kernel.root().provide::<dyn SandboxPolicy>(host.clone())?;
    let agent = idle_proxy(kernel.root()).await?;
    let attempt = kernel.root().supervisor(Spec::new("attempt").restart(Restart::Temporary), |_| async { Ok(()) });
    let checkout = Checkout::make(&attempt, source.clone(), &work).await?;
    std::fs::write(work.join("saved"), "")?;
    checkout.save(&agent, "write").await?;
    std::fs::write(work.join("hang"), "")?;

    let crash = async {
        host.hanging.notified().await;
        attempt.cell().find("checkout").unwrap().crash("injected");
    };
    let (saved, ()) = tokio::join!(checkout.save(&agent, "write"), crash);

    assert!(saved.is_err());
    assert!(attempt.cell().finished().await.fault.is_some());
    let again = Checkout::make(kernel.root(), source, &work).await?;
    assert!(work.join("saved").exists() && !work.join("hang").exists() && !again.is_busy());
    kernel.shutdown().await;
    Ok(())
}
