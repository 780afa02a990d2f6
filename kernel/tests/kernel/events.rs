use std::sync::Arc;

use tokio::sync::Barrier;
use troupe_kernel::{Ctx, Emit, Fault, Next, Parallel, Row, Serial, Waterfall};

use crate::support::{Journal, Outcome, kernel, row, running};

struct Trail(String);

impl Waterfall for Trail {
    const NAME: &'static str = "trail";
    type Output = String;
}

struct Number(u32);

impl Emit for Number {
    const NAME: &'static str = "number";
}

impl Parallel for Number {
    const NAME: &'static str = "number";
}

impl Serial for Number {
    const NAME: &'static str = "number";
    type Bail = u32;
}

fn wrap(ctx: &Ctx, name: &'static str) {
    ctx.around(move |Trail(trail), next: Next<Trail>| async move { Ok(next.run(Trail(trail + name)).await? + name) });
}

fn wrapper(name: &'static str, rank: fn(&Ctx) -> Ctx) -> Row {
    row(name, move |ctx| {
        wrap(&rank(ctx), name);
        Ok(())
    })
}

async fn trail(ctx: &Ctx, start: &str) -> Result<String, Fault> {
    ctx.waterfall(Trail(start.into()), |Trail(trail)| async { Ok(trail + "|") }).await
}

#[tokio::test]
async fn a_waterfall_nests_in_profile_order_also_after_a_restart() -> Outcome {
    let kernel = kernel()?;
    let rows = [wrapper("z", Ctx::last), wrapper("a", Ctx::clone), wrapper("b", Ctx::clone), wrapper("_", Ctx::first)];
    let rows = kernel.root().mount_all(rows).await?;
    assert_eq!(trail(kernel.root(), "").await?, "_abz|zba_");

    rows[1].cell().crash("test");
    running(rows[1].cell(), 1).await;
    assert_eq!(trail(kernel.root(), "").await?, "_abz|zba_");

    rows[1].unload().await;
    assert_eq!(trail(kernel.root(), "").await?, "_bz|zb_");
    Ok(())
}

#[tokio::test]
async fn a_listener_may_short_circuit_reenter_or_panic_without_harm_to_the_next_event() -> Outcome {
    let kernel = kernel()?;
    let ctx = kernel.root().clone();
    kernel.root().around(move |Trail(word), next: Next<Trail>| {
        let ctx = ctx.clone();
        async move {
            match word.as_str() {
                "stop" => Ok("stopped".into()),
                "again" => trail(&ctx, "inner").await,
                "panic" => panic!("boom"),
                _ => next.run(Trail(word)).await,
            }
        }
    });
    assert_eq!(trail(kernel.root(), "stop").await?, "stopped");
    assert!(trail(kernel.root(), "panic").await.is_err_and(|fault| fault.to_string().contains("boom")));
    assert_eq!(trail(kernel.root(), "again").await?, "inner|");
    let reported = kernel.root().cell().find("listeners").unwrap().status();
    assert_eq!((reported.fault.as_deref(), reported.restarts), (Some("panicked: boom"), 0));
    Ok(())
}

#[tokio::test]
async fn notices_arrive_in_order_despite_a_listener_that_panics() -> Outcome {
    let (kernel, journal) = (kernel()?, Journal::default());
    let notes = journal.clone();
    kernel.root().on(|number: &Number| assert_ne!(number.0, 1));
    kernel.root().on(move |number: &Number| notes.note(number.0.to_string()));
    (0..3).for_each(|number| kernel.root().emit(Number(number)));
    kernel.root().drain().await;
    assert_eq!(journal.take(), ["0", "1", "2"]);
    Ok(())
}

#[tokio::test]
async fn parallel_listeners_run_at_once_and_all_are_awaited() -> Outcome {
    let (kernel, journal) = (kernel()?, Journal::default());
    let all_started = Arc::new(Barrier::new(2));
    for fails in [true, false] {
        let (all_started, journal) = (all_started.clone(), journal.clone());
        kernel.root().on_parallel(move |_: Arc<Number>| {
            let (all_started, journal) = (all_started.clone(), journal.clone());
            async move {
                all_started.wait().await;
                journal.note("ran");
                if fails { Err("no".into()) } else { Ok(()) }
            }
        });
    }
    assert!(kernel.root().parallel(Number(0)).await.is_err());
    assert_eq!(journal.take(), ["ran", "ran"]);
    Ok(())
}

#[tokio::test]
async fn serial_listeners_stop_at_the_first_that_bails() -> Outcome {
    let (kernel, journal) = (kernel()?, Journal::default());
    for own in 0..3 {
        let journal = journal.clone();
        kernel.root().on_serial(move |number: Arc<Number>| {
            journal.note(own.to_string());
            async move { Ok((number.0 == own).then_some(own * 10)) }
        });
    }
    assert_eq!(kernel.root().serial(Number(1)).await?, Some(10));
    assert_eq!(journal.take(), ["0", "1"]);
    Ok(())
}

#[tokio::test]
async fn events_are_heard_upward_but_not_downward_or_sideways() -> Outcome {
    let kernel = kernel()?;
    let below = |ctx: &Ctx| ctx.in_scope(&ctx.scope().child());
    let (preset, sibling) = (below(kernel.root()), below(kernel.root()));
    let agent = below(&preset);
    [(kernel.root(), "g"), (&preset, "p"), (&sibling, "s"), (&agent, "a")]
        .into_iter()
        .for_each(|(ctx, name)| wrap(ctx, name));
    assert_eq!(trail(&agent, "").await?, "gpa|apg");
    assert_eq!(trail(&preset, "").await?, "gp|pg");
    Ok(())
}
