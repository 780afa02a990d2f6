use std::time::Duration;

use troupe_kernel::{Kernel, State, Stopping};

use crate::support::{Journal, Outcome, kernel, row, running};

#[tokio::test]
async fn effects_are_undone_in_reverse_even_when_one_panics_and_one_hangs() -> Outcome {
    let kernel = Kernel::builder().undo_deadline(Duration::from_millis(20)).start()?;
    let journal = Journal::default();
    let owner = kernel.root().supervisor("owner", |_| async { Ok(()) });
    journal.track(&owner, "first");
    owner.defer(async { panic!("boom") });
    let child = owner.supervisor("child", |_| async { Ok(()) });
    journal.track(&child, "child");
    owner.defer(std::future::pending());
    journal.track(&owner, "last");
    running(child.cell(), 0).await;
    journal.take();

    owner.cell().stop().await;
    assert_eq!(journal.take(), ["-last", "-child", "-first"]);
    Ok(())
}

#[tokio::test]
async fn what_is_given_to_a_cell_that_has_ended_is_undone_at_once() -> Outcome {
    let kernel = kernel()?;
    let owner = kernel.root().supervisor("owner", |_| async { Ok(()) });
    owner.cell().stop().await;

    let (undone, seen) = tokio::sync::oneshot::channel();
    owner.defer(async { undone.send(()).unwrap() });
    seen.await?;
    assert_eq!(owner.supervisor("late", |_| async { Ok(()) }).cell().finished().await.state, State::Stopped);
    Ok(())
}

#[tokio::test]
async fn shutdown_warns_plugins_and_then_unloads_them_newest_first() -> Outcome {
    let (kernel, journal) = (kernel()?, Journal::default());
    let rows = ["a", "b"].map(|name| {
        let journal = journal.clone();
        row(name, move |ctx| {
            journal.track(ctx, name);
            let journal = journal.clone();
            ctx.on_parallel(move |_: std::sync::Arc<Stopping>| {
                journal.note("warned");
                async { Ok(()) }
            });
            Ok(())
        })
    });
    kernel.root().mount_all(rows).await?;
    kernel.shutdown().await;
    assert_eq!(journal.take(), ["+a", "+b", "warned", "warned", "-b", "-a"]);
    Ok(())
}
