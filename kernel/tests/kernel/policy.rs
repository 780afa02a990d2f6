use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use tokio::sync::Semaphore;
use troupe_kernel::{Ctx, Error, Fault, Kernel, Row, Serial, State};

use crate::support::{Outcome, kernel, policy_row, row};

struct MayRun;

impl Serial for MayRun {
    const NAME: &'static str = "may-run";
    const POLICY: bool = true;
    type Bail = &'static str;
}

fn deny_all(ctx: &Ctx) -> Outcome {
    ctx.on_serial(|_: Arc<MayRun>| async { Ok(Some("denied")) });
    Ok(())
}

fn impatient() -> Result<Kernel, Fault> {
    Ok(Kernel::builder().policy_deadline(Duration::from_millis(30)).start()?)
}

async fn refusal(kernel: &Kernel) -> Option<Error> {
    kernel.root().serial(MayRun).await.err()?.downcast().ok().map(|error| *error)
}

#[tokio::test]
async fn dispatch_waits_for_a_policy_that_has_not_started_yet() -> Outcome {
    let (kernel, gate) = (kernel()?, Arc::new(Semaphore::new(0)));
    let held = gate.clone();
    let slow = policy_row("guard", move |ctx| held.clone().acquire_owned().map(move |_| deny_all(&ctx)));
    kernel.root().mount([Row::group("group", [slow])]);

    let mut asked = std::pin::pin!(kernel.root().serial(MayRun));
    assert!((&mut asked).now_or_never().is_none());
    gate.add_permits(1);
    assert_eq!(asked.await?, Some("denied"));
    Ok(())
}

#[tokio::test]
async fn nothing_gets_past_a_guard_that_keeps_crashing() -> Outcome {
    let kernel = kernel()?;
    let guard = policy_row("guard", |ctx| async move { deny_all(&ctx) });
    let quick = guard.supervise(|spec| spec.backoff(Duration::ZERO, Duration::ZERO));
    let guard = kernel.root().mount_all([quick]).await?.remove(0);
    while guard.cell().status().restarts < 100 {
        guard.cell().crash("test");
        for _ in 0..10 {
            assert!(!matches!(kernel.root().serial(MayRun).await, Ok(None)));
        }
    }
    guard.cell().wait_for(|status| status.state == State::Running).await;
    // The last crash may still be on its way.
    let answers = [kernel.root().serial(MayRun).await.ok(), kernel.root().serial(MayRun).await.ok()];
    assert!(answers.contains(&Some(Some("denied"))), "its supervisor gave up");
    Ok(())
}

#[tokio::test]
async fn a_policy_that_is_down_denies_until_it_is_unloaded_on_purpose() -> Outcome {
    let kernel = impatient()?;
    let guard = kernel.root().mount_all([row("undeclared", deny_all)]).await?.remove(0);
    guard.cell().stop().await;
    assert_eq!(guard.cell().status().state, State::Stopped);
    assert_eq!(refusal(&kernel).await, Some(Error::PolicyDown { row: "undeclared".into() }));

    guard.unload().await;
    assert_eq!(kernel.root().serial(MayRun).await?, None);
    assert_eq!(kernel.root().scope().registrations(), 0);
    Ok(())
}

#[tokio::test]
async fn a_slow_policy_denies() -> Outcome {
    let kernel = impatient()?;
    kernel.root().on_serial(|_: Arc<MayRun>| std::future::pending());
    assert!(matches!(refusal(&kernel).await, Some(Error::TimedOut { .. })));
    Ok(())
}
