//! One script in a QuickJS runtime of its own, on a thread that ends with it.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::mpsc;

use rquickjs::{CatchResultExt, Context, Exception, Function};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tokio::sync::mpsc::{Receiver, Sender, channel};
use troupe_quickjs::{STACK, cpu_time, stop_when};

use super::Limits;

/// How far a script may run ahead of whoever takes its events.
const EVENT_BACKLOG: usize = 16;

/// What a script does.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Event {
    Call(InnerCall),
    Printed(String),
    Returned(String),
    Threw(String),
    #[serde(skip)]
    OutOfTime,
}

#[derive(Deserialize)]
pub(super) struct InnerCall {
    pub(super) number: u64,
    pub(super) name: String,
    pub(super) arguments: Map<String, Value>,
}

/// How an [`InnerCall`] ended.
#[derive(Serialize)]
pub(super) struct Answer {
    pub(super) number: u64,
    /// Set if it failed.
    pub(super) code: Option<String>,
    pub(super) text: String,
    pub(super) details: Option<Value>,
}

/// A running script. Dropping it stops the script.
pub(super) struct Script {
    pub(super) events: Receiver<Event>,
    pub(super) answers: mpsc::Sender<Answer>,
}

impl Script {
    pub(super) fn start(code: String, tools: Vec<String>, limits: Limits) -> std::io::Result<Self> {
        let (report, events) = channel(EVENT_BACKLOG);
        let (answers, answered) = mpsc::channel();
        troupe_quickjs::thread("troupe-run-code").spawn(move || {
            let stopped = execute(&code, tools, limits, &report, &answered).err();
            // Nobody listens any more if the script has reported its own end.
            let _ = report.blocking_send(match stopped {
                _ if cpu_time() > limits.computing => Event::OutOfTime,
                Some(cause) => Event::Threw(cause),
                None => Event::Threw("the script awaits something that can never happen".into()),
            });
        })?;
        Ok(Self { events, answers })
    }
}

/// Runs until the script has nothing left to do or to wait for.
fn execute(
    code: &str,
    tools: Vec<String>,
    limits: Limits,
    report: &Sender<Event>,
    answered: &mpsc::Receiver<Answer>,
) -> Result<(), String> {
    let must_stop = {
        let report = report.clone();
        move || report.is_closed() || cpu_time() > limits.computing
    };
    let context = troupe_quickjs::runtime(limits.memory_bytes, STACK).and_then(|runtime| Context::full(&runtime));
    let context = context.map_err(|error| error.to_string())?;
    stop_when(&context, must_stop.clone());

    let unanswered = Rc::new(Cell::new(0_usize));
    let send = {
        let report = report.clone();
        let unanswered = unanswered.clone();
        move |ctx: rquickjs::Ctx<'_>, event: String| -> rquickjs::Result<()> {
            let event: Event =
                serde_json::from_str(&event).map_err(|error| Exception::throw_type(&ctx, &error.to_string()))?;
            unanswered.set(unanswered.get() + usize::from(matches!(event, Event::Call(_))));
            let _ = report.blocking_send(event);
            Ok(())
        }
    };
    context.with(|ctx| {
        let drive = || -> rquickjs::Result<()> {
            let start: Function<'_> = ctx.eval(include_str!("prelude.js"))?;
            let settle: Function<'_> = start.call((Function::new(ctx.clone(), send)?, tools, code))?;
            loop {
                ctx.drain_jobs().map_err(|error| Exception::throw_message(&ctx, &error.to_string()))?;
                let awaited = unanswered.get() > 0 && !must_stop();
                let Some(answer) = awaited.then(|| answered.recv().ok()).flatten() else {
                    return Ok(());
                };
                unanswered.set(unanswered.get() - 1);
                settle.call::<_, ()>((serde_json::json!(answer).to_string(),))?;
            }
        };
        drive().catch(&ctx).map_err(|error| error.to_string())
    })
}
