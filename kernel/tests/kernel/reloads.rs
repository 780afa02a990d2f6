use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use troupe_kernel::{Ctx, Error, Fault, Kernel, Next, Roster, Row, Service, Waterfall};

use crate::support::{Journal, Outcome, kernel, policy_row, row};

struct Vote;

impl Waterfall for Vote {
    const NAME: &'static str = "vote";
    const POLICY: bool = true;
    type Output = String;
}

struct Clock;

impl Service for Clock {
    const KEY: &'static str = "clock";
}

/// A policy that is slow to start, and puts its id and version before the answer of the rest.
fn voter(id: &'static str, version: u64) -> Row {
    let start = move |ctx: Ctx| async move {
        tokio::task::yield_now().await;
        ctx.around(move |vote, next: Next<Vote>| async move { Ok(format!("{id}{version}{}", next.run(vote).await?)) });
        Ok(())
    };
    policy_row(id, start).with_version(version)
}

async fn vote(ctx: &Ctx) -> Result<String, Fault> {
    ctx.waterfall(Vote, |_| async { Ok(String::new()) }).await
}

#[tokio::test]
async fn listeners_follow_the_new_list_and_unchanged_rows_stay() -> Outcome {
    let kernel = kernel()?;
    let roster = Arc::new(Roster::mount(kernel.root(), vec![voter("a", 1), voter("b", 1), voter("c", 1)]).await?);
    let c = roster.rows()[2].cell().clone();

    assert_eq!(roster.replace(vec![voter("a", 2), voter("x", 1), voter("c", 1)], &[]).await?, ["a", "b", "x"]);
    assert_eq!(vote(kernel.root()).await?, "a2x1c1");
    let rows = vec![voter("z", 1), voter("a", 2), voter("y", 1), voter("x", 1), voter("c", 1)];
    assert_eq!(roster.replace(rows, &[]).await?, ["y", "z"]);
    assert_eq!(vote(kernel.root()).await?, "z1a2y1x1c1");
    roster.replace(vec![voter("c", 1), voter("a", 2)], &[]).await?;
    assert_eq!(vote(kernel.root()).await?, "c1a2");
    assert_eq!(*roster.rows()[0].cell(), c);
    Ok(())
}

#[tokio::test]
async fn a_change_that_fails_is_undone_whole() -> Outcome {
    let (kernel, journal) = (kernel()?, Journal::default());
    let clock = || row("clock", |ctx| Ok(ctx.provide(Arc::new(Clock))?));
    let user = row("user", {
        let journal = journal.clone();
        move |ctx| {
            journal.track(ctx, "user");
            Ok(())
        }
    })
    .inject("clock");
    let roster = Arc::new(Roster::mount(kernel.root(), vec![voter("a", 1), clock(), user.clone()]).await?);

    let broken = vec![voter("a", 2), clock(), user.clone(), row("new", |_| Err("no".into()))];
    assert_eq!(roster.replace(broken, &[]).await, Err(Error::Crashed { actor: "new".into(), cause: "no".into() }));
    assert_eq!((vote(kernel.root()).await?, journal.take()), ("a1".into(), vec!["+user".to_owned()]));

    let stranded = roster.replace(vec![voter("a", 2), user.clone()], &[]).await;
    assert!(matches!(stranded, Err(Error::NeverActivated { .. })), "{stranded:?}");
    assert_eq!((vote(kernel.root()).await?, journal.take()), ("a1".into(), vec!["-user".into(), "+user".to_owned()]));

    let pinned = roster.replace(vec![voter("a", 1), clock().with_version(2), user], &["clock"]).await;
    assert_eq!(pinned, Err(Error::Pinned { row: "clock".into(), key: "clock".into() }));
    Ok(())
}

#[tokio::test]
async fn a_policy_is_never_absent_even_as_it_moves_to_another_row() -> Outcome {
    let kernel = kernel()?;
    let roster = Arc::new(Roster::mount(kernel.root(), vec![voter("a", 0)]).await?);
    let registrations = kernel.root().scope().registrations();
    let changes = async {
        for version in 1..=200 {
            roster.replace(vec![voter(if version % 3 == 0 { "b" } else { "a" }, version)], &[]).await?;
        }
        Ok::<_, Fault>(())
    };
    let votes = async {
        loop {
            match vote(kernel.root()).await {
                Ok(votes) => assert_ne!(votes, ""),
                // Only a vote that a listener has in hand as it stops may be lost.
                Err(fault) => assert!(matches!(fault.downcast_ref(), Some(Error::Gone { .. })), "{fault}"),
            }
            tokio::task::yield_now().await;
        }
    };
    tokio::select! {
        changed = changes => changed?,
        () = votes => {}
    }
    assert_eq!(kernel.root().scope().registrations(), registrations);
    assert_eq!(kernel.root().cell().children().len(), 1);
    Ok(())
}

#[tokio::test]
async fn a_guard_that_cannot_be_put_back_still_denies() -> Outcome {
    let kernel = Kernel::builder().policy_deadline(std::time::Duration::from_millis(30)).start()?;
    let has_run = AtomicBool::new(false);
    let guard = row("guard", move |ctx| {
        if has_run.swap(true, Ordering::SeqCst) {
            return Err("its files have changed".into());
        }
        ctx.around(|_, _: Next<Vote>| async { Ok("no".into()) });
        Ok(())
    });
    let guard = guard.supervise(|spec| spec.on_limit(troupe_kernel::OnLimit::Persist));
    let roster = Arc::new(Roster::mount(kernel.root(), vec![guard.clone()]).await?);
    assert!(roster.replace(vec![guard.with_version(2)], &[]).await.is_err());
    let refusal = vote(kernel.root()).await.unwrap_err();
    assert_eq!(refusal.downcast_ref(), Some(&Error::PolicyDown { row: "guard".into() }));
    Ok(())
}
