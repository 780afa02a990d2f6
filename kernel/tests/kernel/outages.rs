//! A restart never looks like an unload to a reader that waits.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures::FutureExt;
use tokio::sync::{Notify, oneshot};
use troupe_kernel::{
    Cell, Ctx, Entry, Error, Fault, Kernel, Next, OnLimit, Parallel, Restart, Row, Service, Spec, State, Stopping,
    Waterfall,
};

use crate::support::{Journal, Outcome, kernel, policy_row, row, running};

const HOUR: Duration = Duration::from_secs(3600);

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
    let kernel = kernel()?;
    let slow = row("slow", |_| Ok(())).supervise(|spec| spec.backoff(HOUR, HOUR));
    let rows = kernel.root().mount_all([says("a"), clock(), says("b").inject("clock"), slow]).await?;
    rows[1].unload().await;
    rows[2].cell().wait_for(|status| status.state == State::Pending).await;
    take_down(rows[3].cell()).await;
    assert_eq!(words(kernel.root()).now_or_never(), Some(vec!["a"]));
    Ok(())
}

#[tokio::test]
async fn lasting_entries_stay_through_a_crash_and_nobody_waits_for_them() -> Outcome {
    let kernel = kernel()?;
    let slow = row("slow", |ctx| Ok(ctx.register_lasting(Word("a"))?)).supervise(|spec| spec.backoff(HOUR, HOUR));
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

/// A result on its way to the model. It is no policy event.
struct Publish(String);

impl Waterfall for Publish {
    const NAME: &'static str = "publish";
    type Output = String;
}

fn redact(ctx: &Ctx) -> Outcome {
    ctx.around(
        |Publish(text), next: Next<Publish>| async move { next.run(Publish(text.replace("secret", "***"))).await },
    );
    Ok(())
}

async fn publish(ctx: &Ctx) -> Result<String, Error> {
    let published = ctx.waterfall(Publish("secret".into()), |Publish(text)| async { Ok(text) }).await;
    published.map_err(|fault| *fault.downcast().expect("a kernel error"))
}

fn impatient() -> Result<Kernel, Fault> {
    Ok(Kernel::builder().restart_deadline(Duration::from_millis(30)).start()?)
}

fn down(row: &str) -> Result<String, Error> {
    Err(Error::PolicyDown { row: row.into() })
}

#[tokio::test]
async fn a_listener_that_stays_down_fails_the_dispatch_until_it_is_unloaded() -> Outcome {
    let slow = row("redactor", redact).supervise(|spec| spec.backoff(HOUR, HOUR));
    let once = row("redactor", redact).supervise(|spec| spec.restart(Restart::Temporary));
    for redactor in [slow, once] {
        let kernel = impatient()?;
        let redactor = kernel.root().mount_all([redactor]).await?.remove(0);
        take_down(redactor.cell()).await;
        assert_eq!(publish(kernel.root()).await, down("redactor"));
        redactor.unload().await;
        assert_eq!(publish(kernel.root()).await?, "secret");
    }
    Ok(())
}

#[tokio::test]
async fn a_listener_whose_service_has_gone_fails_the_dispatch() -> Outcome {
    let kernel = kernel()?;
    let rows = kernel.root().mount_all([clock(), row("redactor", redact).inject("clock")]).await?;
    rows[0].unload().await;
    assert_eq!(publish(kernel.root()).await, down("redactor"));
    Ok(())
}

#[tokio::test]
async fn an_optional_listener_is_skipped_while_it_is_down() -> Outcome {
    let kernel = kernel()?;
    let optional = row("optional", |ctx| redact(&ctx.optional())).supervise(|spec| spec.backoff(HOUR, HOUR));
    take_down(kernel.root().mount_all([optional]).await?[0].cell()).await;
    assert_eq!(publish(kernel.root()).await?, "secret");
    Ok(())
}

#[tokio::test]
async fn any_event_waits_for_a_policy_that_has_not_started_yet() -> Outcome {
    let kernel = impatient()?;
    kernel.root().mount([policy_row("late", |_| std::future::pending())]);
    assert_eq!(publish(kernel.root()).await, down("late"));
    Ok(())
}

#[tokio::test]
async fn a_listener_that_restarts_while_an_outer_one_waits_is_not_skipped() -> Outcome {
    let kernel = kernel()?;
    let (entered, go_on) = (Arc::new(Notify::new()), Arc::new(Notify::new()));
    let signals = (entered.clone(), go_on.clone());
    kernel.root().first().around(move |event, next: Next<Publish>| {
        let (entered, go_on) = signals.clone();
        async move {
            entered.notify_one();
            go_on.notified().await;
            next.run(event).await
        }
    });
    let redactor = kernel.root().mount_all([row("redactor", redact)]).await?.remove(0);
    let meanwhile = async {
        entered.notified().await;
        take_down(redactor.cell()).await;
        go_on.notify_one();
    };
    assert_eq!(tokio::join!(publish(kernel.root()), meanwhile).0?, "***");
    Ok(())
}

#[tokio::test]
async fn nothing_passes_while_an_actor_or_its_parent_is_still_unwinding() -> Outcome {
    for listens_in_child in [false, true] {
        let kernel = impatient()?;
        let (unwinding, has_begun) = oneshot::channel();
        let mut unwinding = Some(unwinding);
        let scope = kernel.root().supervisor("scope", move |ctx| {
            let unwinding = unwinding.take();
            async move {
                ctx.defer(async move {
                    unwinding.map(|begun| begun.send(()));
                    std::future::pending().await
                });
                if !listens_in_child {
                    return redact(&ctx);
                }
                let child = ctx.supervisor("scope", |ctx| async move { redact(&ctx) });
                child.cell().wait_for(|status| status.state == State::Running).await;
                Ok(())
            }
        });
        scope.cell().wait_for(|status| status.state == State::Running).await;
        scope.cell().crash("test");
        has_begun.await?;
        assert_eq!(publish(kernel.root()).await, down("scope"));
    }
    Ok(())
}

#[tokio::test]
async fn a_child_that_is_given_up_on_still_fails_the_dispatch_and_one_that_is_stopped_does_not() -> Outcome {
    let kernel = kernel()?;
    let start = async |name| {
        let spec = Spec::new(name).limit(0, HOUR).on_limit(OnLimit::Fail);
        let child = kernel.root().supervisor(spec, |ctx| async move { redact(&ctx) });
        child.cell().wait_for(|status| status.state == State::Running).await;
        child.cell().clone()
    };
    start("stopped").await.stop().await;
    assert_eq!(publish(kernel.root()).await?, "secret");
    take_down(&start("failed").await).await;
    assert_eq!(publish(kernel.root()).await, down("failed"));
    Ok(())
}

#[tokio::test]
async fn a_row_does_not_wait_for_itself_as_it_starts_again() -> Outcome {
    let kernel = Kernel::builder().restart_deadline(HOUR).start()?;
    let reader = policy_row("reader", |ctx| async move {
        ctx.register(Word("a"))?;
        redact(&ctx)?;
        assert_eq!((words(&ctx).await, publish(&ctx).await?), (vec!["a"], "***".to_owned()));
        Ok(())
    });
    let reader = kernel.root().mount_all([reader]).await?.remove(0);
    take_down(reader.cell()).await;
    assert_eq!(reader.cell().wait_for(|status| status.state == State::Running).await.restarts, 1);
    Ok(())
}

#[tokio::test]
async fn a_registry_that_must_be_whole_is_refused_in_part() -> Outcome {
    let kernel = impatient()?;
    let rows = kernel.root().mount_all([says("a"), says("b").supervise(|spec| spec.backoff(HOUR, HOUR))]).await?;
    take_down(rows[1].cell()).await;
    assert_eq!(words(kernel.root()).await, ["a"]);
    assert_eq!(kernel.root().require_entries::<Word>().await.err(), Some(Error::PolicyDown { row: "b".into() }));
    Ok(())
}

struct Hurry;

impl Parallel for Hurry {
    const NAME: &'static str = "hurry";
    const DEADLINE: Duration = Duration::from_millis(10);
}

#[test]
fn a_listener_that_hangs_is_named_and_holds_up_no_shutdown_under_any_executor() -> Outcome {
    let kernel = Kernel::builder().undo_deadline(Duration::from_millis(10)).start()?;
    let hangs = row("hangs", |ctx| {
        ctx.on_parallel(|_: Arc<Hurry>| std::future::pending());
        ctx.on_parallel(|_: Arc<Stopping>| std::future::pending());
        Ok(())
    });
    // A runtime without timers.
    tokio::runtime::Builder::new_current_thread().build()?.block_on(async {
        kernel.root().mount_all([hangs]).await?;
        let fault = kernel.root().parallel(Hurry).await.unwrap_err();
        assert_eq!(fault.to_string(), "the `hurry` listener of `hangs` took longer than 10ms");
        kernel.shutdown().await;
        Ok(())
    })
}

#[tokio::test]
async fn a_childs_listener_is_missed_until_the_child_itself_is_back() -> Outcome {
    let (kernel, lives) = (impatient()?, Arc::new(AtomicUsize::new(0)));
    let parent = row("parent", move |ctx| {
        let is_first = lives.fetch_add(1, Ordering::SeqCst) == 0;
        ctx.supervisor("child", move |ctx| async move {
            if is_first { redact(&ctx) } else { std::future::pending().await }
        });
        Ok(())
    });
    let parent = kernel.root().mount_all([parent]).await?.remove(0);
    running(&parent.cell().children()[0], 0).await;
    parent.cell().crash("test");
    running(parent.cell(), 1).await;
    assert_eq!(publish(kernel.root()).await, down("child"));
    Ok(())
}

#[tokio::test]
async fn neither_a_start_nor_a_cleanup_waits_for_a_row_that_waits_for_it() -> Outcome {
    let (kernel, journal) = (Kernel::builder().restart_deadline(HOUR).undo_deadline(HOUR).start()?, Journal::default());
    let notes = journal.clone();
    let provider = policy_row("provider", move |ctx| {
        let (notes, own) = (notes.clone(), ctx.clone());
        async move {
            publish(&ctx).await?;
            ctx.defer(async move { notes.note(format!("{:?}", publish(&own).await)) });
            Ok(ctx.provide(Arc::new(Clock))?)
        }
    });
    let rows = kernel.root().mount_all([provider, row("redactor", redact).inject("clock")]).await?;
    rows[0].cell().crash("test");
    running(rows[0].cell(), 1).await;
    assert_eq!(journal.take(), [format!("{:?}", down("redactor"))]);
    assert_eq!(publish(kernel.root()).await?, "***");
    Ok(())
}

#[tokio::test]
async fn a_lasting_entry_outlasts_a_start_that_replaces_it_and_then_fails() -> Outcome {
    let (kernel, lives) = (kernel()?, AtomicUsize::new(0));
    let failing = row("failing", move |ctx| {
        ctx.register_lasting(Word("a"))?;
        if lives.fetch_add(1, Ordering::SeqCst) == 0 { Ok(()) } else { Err("no".into()) }
    });
    let rows = kernel.root().mount_all([failing.supervise(|spec| spec.limit(1, HOUR).on_limit(OnLimit::Fail))]).await?;
    rows[0].cell().crash("test");
    rows[0].cell().finished().await;
    assert_eq!(words(kernel.root()).await, ["a"]);
    Ok(())
}
