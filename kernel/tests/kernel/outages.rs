//! A restart never looks like an unload to a reader that waits.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures::FutureExt;
use troupe_kernel::{Cell, Ctx, Entry, Row, Service, State};

use crate::support::{Outcome, kernel, row};

struct Word(&'static str);

impl Entry for Word {
    fn name(&self) -> &str {
        self.0
    }
}

struct Clock;

impl Service for Clock {
    const KEY: &'static str = "clock";
}

fn says(word: &'static str) -> Row {
    row(word, move |ctx| Ok(ctx.register(Word(word))?))
}

fn clock() -> Row {
    row("clock", |ctx| Ok(ctx.provide(Arc::new(Clock))?))
}

async fn words(ctx: &Ctx) -> Vec<&'static str> {
    ctx.await_entries::<Word>().await.iter().map(|word| word.0).collect()
}

async fn take_down(cell: &Cell) {
    cell.crash("test");
    cell.wait_for(|status| status.restarts > 0).await;
}

#[tokio::test]
async fn entries_are_awaited_through_the_crash_of_their_row_its_provider_or_its_group() -> Outcome {
    let kernel = kernel()?;
    let rows = [says("a"), clock(), says("b").inject("clock"), Row::group("group", vec![says("c")])];
    for row in kernel.root().mount_all(rows).await? {
        take_down(row.cell()).await;
        assert_eq!(words(kernel.root()).await, ["a", "b", "c"], "{:?}", row.cell());
    }
    Ok(())
}

#[tokio::test]
async fn what_a_restarting_row_hides_stays_hidden() -> Outcome {
    let kernel = kernel()?;
    kernel.root().mount_all([says("secret")]).await?;
    let inner = kernel.root().in_scope(&kernel.root().scope().child());
    let hides = row("hides", |ctx| {
        ctx.restrict(|_: &Word| false);
        Ok(())
    });
    take_down(inner.mount_all([hides]).await?[0].cell()).await;
    assert_eq!(words(&inner).await, [""; 0]);
    Ok(())
}

#[tokio::test]
async fn nobody_waits_for_an_unrelated_row_or_for_one_that_was_unloaded() -> Outcome {
    let (kernel, hour) = (kernel()?, std::time::Duration::from_secs(3600));
    let slow = row("slow", |_| Ok(())).supervise(move |spec| spec.backoff(hour, hour));
    let rows = kernel.root().mount_all([says("a"), clock(), says("b").inject("clock"), slow]).await?;
    rows[1].unload().await;
    rows[2].cell().wait_for(|status| status.state == State::Pending).await;
    take_down(rows[3].cell()).await;
    assert_eq!(words(kernel.root()).now_or_never(), Some(vec!["a"]));
    Ok(())
}

#[tokio::test]
async fn lasting_entries_stay_through_a_crash_and_nobody_waits_for_them() -> Outcome {
    let (kernel, hour) = (kernel()?, std::time::Duration::from_secs(3600));
    let slow = row("slow", |ctx| Ok(ctx.register_lasting(Word("a"))?)).supervise(move |spec| spec.backoff(hour, hour));
    let rows = kernel.root().mount_all([slow]).await?;
    take_down(rows[0].cell()).await;
    assert_eq!(words(kernel.root()).now_or_never(), Some(vec!["a"]));
    rows[0].unload().await;
    assert_eq!(words(kernel.root()).await, [""; 0]);
    Ok(())
}

#[tokio::test]
async fn the_next_life_replaces_lasting_entries_and_a_group_restart_is_awaited() -> Outcome {
    let (kernel, lives) = (kernel()?, AtomicUsize::new(0));
    let changing = row("changing", move |ctx| {
        ctx.register_lasting(Word("a"))?;
        assert!(ctx.register_lasting(Word("a")).is_err(), "one life gives a name once");
        Ok(ctx.register_lasting(Word(["first", "later"][lives.fetch_add(1, Ordering::SeqCst).min(1)]))?)
    });
    let member = row("member", |ctx| Ok(ctx.register_lasting(Word("m"))?));
    let rows = kernel.root().mount_all([changing, Row::group("group", vec![member])]).await?;
    take_down(rows[0].cell()).await;
    rows[0].cell().wait_for(|status| status.state == State::Running).await;
    take_down(rows[1].cell()).await;
    assert_eq!(words(kernel.root()).await, ["a", "later", "m"]);
    Ok(())
}
