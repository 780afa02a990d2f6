//! What an actor does for itself: timers, monitors and piped work.

use std::time::Duration;

use troupe_kernel::{Actor, ActorCtx, Address, Cell, Ctx, Error, Fault, Kernel, Reply, Spec, State};

use crate::support::{Journal, Outcome, kernel, row, running};

const HOUR: Duration = Duration::from_secs(3600);

struct Clerk {
    ctx: ActorCtx<Self>,
    journal: Journal,
}

type Action = Box<dyn FnOnce(&ActorCtx<Clerk>) + Send>;

enum Message {
    Note(&'static str),
    Do(Action),
    Ping(Reply<()>),
}

impl Actor for Clerk {
    type Message = Message;

    fn handle(&mut self, message: Message) {
        match message {
            Message::Note(line) => self.journal.note(line),
            Message::Do(action) => action(&self.ctx),
            Message::Ping(reply) => drop(reply.send(())),
        }
    }
}

fn start(journal: &Journal) -> impl FnMut(ActorCtx<Clerk>) -> std::future::Ready<Result<Clerk, Fault>> + use<> {
    let journal = journal.clone();
    move |ctx| std::future::ready(Ok(Clerk { ctx, journal: journal.clone() }))
}

/// Runs `action` in a handler, and waits for the reply that it is given.
async fn within(
    clerk: &Address<Clerk>,
    action: impl FnOnce(&ActorCtx<Clerk>, Reply<()>) + Send + 'static,
) -> Result<(), Error> {
    clerk.ask(|reply| Message::Do(Box::new(|ctx| action(ctx, reply)))).await
}

#[tokio::test]
async fn timers_and_piped_work_come_back_as_messages_unless_cancelled() -> Outcome {
    let (kernel, journal) = (kernel()?, Journal::default());
    let clerk = kernel.root().spawn_actor("clerk", start(&journal));
    within(&clerk, |ctx, reply| {
        ctx.pipe(async { Message::Note("cancelled") }).cancel();
        ctx.pipe(async { Message::Note("piped") });
        ctx.notify_later(Message::Note("never"), HOUR);
        ctx.notify_later(Message::Ping(reply), Duration::from_millis(1));
    })
    .await?;
    assert_eq!(journal.take(), ["piped"]);
    Ok(())
}

#[tokio::test]
async fn a_fresh_actor_gets_the_messages_of_others_but_not_those_of_its_last_life() -> Outcome {
    let (kernel, journal) = (kernel()?, Journal::default());
    let clerk = kernel.root().spawn_actor("clerk", start(&journal));
    let crashed = within(&clerk, |ctx, _reply| {
        ctx.notify(Message::Note("stale"));
        ctx.address().tell(Message::Note("kept"));
        panic!("boom");
    });
    assert!(matches!(crashed.await, Err(Error::Gone { .. })));
    clerk.ask(Message::Ping).await?;
    assert_eq!(journal.take(), ["kept"]);
    Ok(())
}

#[tokio::test]
async fn a_panic_in_piped_work_restarts_the_actor() -> Outcome {
    let kernel = kernel()?;
    let clerk = kernel.root().spawn_actor("clerk", start(&Journal::default()));
    clerk.tell(Message::Do(Box::new(|ctx| drop(ctx.pipe(async { panic!("boom") })))));
    running(clerk.cell(), 1).await;
    assert_eq!(clerk.cell().status().fault.as_deref(), Some("panicked: boom"));
    Ok(())
}

#[tokio::test]
async fn a_monitor_tells_how_another_cell_ended() -> Outcome {
    let kernel = kernel()?;
    let clerk = kernel.root().spawn_actor("clerk", start(&Journal::default()));
    let other: Cell = kernel.root().task("other", |_| async { Ok(()) });
    within(&clerk, move |ctx, reply| {
        ctx.monitor(&other, |status| {
            assert_eq!(status.state, State::Stopped);
            Message::Ping(reply)
        });
    })
    .await?;
    Ok(())
}

#[tokio::test]
async fn a_request_fails_if_its_reply_or_the_restart_takes_too_long() -> Outcome {
    let short = Duration::from_millis(10);
    let kernel = Kernel::builder().restart_deadline(short).start()?;
    let clerk = kernel.root().spawn_actor(Spec::new("clerk").backoff(HOUR, HOUR), start(&Journal::default()));
    let never = |reply| Message::Do(Box::new(|ctx| drop(ctx.notify_later(Message::Ping(reply), HOUR))));
    let late = clerk.ask_within(short, never).await;
    assert_eq!(late, Err(Error::TimedOut { what: "a request to `clerk`".into(), limit: short }));

    clerk.cell().crash("test");
    clerk.cell().wait_for(|status| status.restarts > 0).await;
    let down = clerk.ask(Message::Ping).await;
    assert_eq!(down, Err(Error::TimedOut { what: "the restart of `clerk`".into(), limit: short }));
    Ok(())
}

#[tokio::test]
async fn an_actor_that_drains_handles_what_is_queued_when_it_stops() -> Outcome {
    let (kernel, journal) = (kernel()?, Journal::default());
    for spec in [Spec::new("drops"), Spec::new("drains").drain()] {
        let clerk = kernel.root().spawn_actor(spec, start(&journal));
        clerk.ask(Message::Ping).await?;
        let address = clerk.clone();
        // On the actor's own thread, so that it sees both at once.
        kernel.root().detach(async move {
            let note = if address.cell().name() == "drains" { "drained" } else { "dropped" };
            (0..1000).for_each(|_| address.tell(Message::Note(note)));
            address.cell().request_stop();
        });
        clerk.cell().finished().await;
    }
    assert_eq!(journal.take(), ["drained"; 1000]);
    Ok(())
}

#[tokio::test]
async fn a_child_is_started_once_on_first_use_and_stops_with_its_plugin() -> Outcome {
    let (kernel, journal) = (kernel()?, Journal::default());
    let (send_ctx, mut plugin_ctx) = tokio::sync::mpsc::unbounded_channel::<Ctx>();
    let plugin = row("plugin", move |ctx| Ok(send_ctx.send(ctx.clone()).map_err(|_| "closed")?));
    let plugin = kernel.root().mount_all([plugin]).await?.remove(0);
    let plugin_ctx = plugin_ctx.recv().await.unwrap();

    let agent = kernel.root();
    assert!(agent.find::<Clerk>().is_none());
    let first = agent.find_or_spawn("clerk", start(&journal));
    assert_eq!(agent.find_or_spawn("clerk", start(&journal)).cell(), first.cell());
    within(&first, move |ctx, reply| {
        ctx.stop_with(&plugin_ctx);
        reply.send(()).unwrap();
    })
    .await?;

    plugin.unload().await;
    assert_eq!(first.cell().status().state, State::Stopped);
    assert!(agent.find::<Clerk>().is_none());
    assert_ne!(agent.find_or_spawn("clerk", start(&journal)).cell(), first.cell());
    Ok(())
}
