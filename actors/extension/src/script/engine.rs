//! QuickJS as the far end of the bridge. `guest.js` speaks the protocol.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;
use std::time::Duration;

use rquickjs::{CaughtError, Context, Function, Module, Object};
use tokio::sync::{mpsc, oneshot};
use troupe_kernel::Ctx;
use troupe_quickjs::{STACK, cpu_time, stop_when};

use crate::bridge::{MAX_LINE, Transport};
use crate::rate_limit::{LOG_BYTES, RateLimit, log_line};

const PORTING: &str =
    "A script plugin is one ES module without Node's libraries; see docs/plugins.md#porting-a-dsh-plugin";

#[derive(Clone)]
pub(crate) struct Script {
    name: String,
    source: String,
    /// CPU time from one message until it next waits.
    pub(crate) cpu: Duration,
    pub(crate) memory_mb: u16,
}

/// What the native functions and the interrupt handler share.
struct Engine {
    script: Script,
    row: String,
    lines: mpsc::Sender<Result<String, String>>,
    woke: Cell<Duration>,
    log: Cell<RateLimit>,
    /// Why it must end.
    abort_cause: OnceCell<String>,
}

impl Script {
    pub(crate) fn new(name: String, source: String) -> Self {
        Self { name, source, cpu: Duration::from_secs(1), memory_mb: 64 }
    }

    /// Runs it for the present life of `ctx`'s cell.
    pub(crate) fn run(self, ctx: &Ctx) -> std::io::Result<Transport> {
        let (outgoing, inbox) = mpsc::unbounded_channel();
        let (lines, incoming) = mpsc::channel(16);
        let (alive, ended) = oneshot::channel::<()>();
        let row = ctx.cell().name().to_owned();
        let thread = troupe_quickjs::thread("script-plugin").spawn(move || {
            let _alive = alive;
            let log = Cell::new(RateLimit::new(LOG_BYTES));
            let engine =
                Rc::new(Engine { script: self, row, lines, woke: Cell::default(), log, abort_cause: OnceCell::new() });
            if let Err(error) = engine.serve(inbox) {
                engine.abort(error.to_string());
            }
            let _ = engine.lines.blocking_send(Err(engine.abort_cause.get().cloned().unwrap_or_default()));
        })?;
        let waker = outgoing.clone();
        ctx.defer(async move {
            let _ = waker.send(String::new()); // It then finds that nobody listens.
            let _ = ended.await;
            let _ = thread.join();
        });
        Ok(Transport { outgoing, incoming })
    }
}

impl Engine {
    fn serve(self: &Rc<Self>, mut inbox: mpsc::UnboundedReceiver<String>) -> rquickjs::Result<()> {
        let runtime = troupe_quickjs::runtime(usize::from(self.script.memory_mb) << 20, STACK)?;
        let context = Context::full(&runtime)?;
        let engine = self.clone();
        stop_when(&context, move || engine.must_stop());
        context.with(|js| {
            let mut run = || {
                let receive = self.load(&js)?;
                while let Some(line) = inbox.blocking_recv().filter(|_| !self.must_stop()) {
                    self.woke.set(cpu_time());
                    receive.call::<_, ()>((line,))?;
                    js.drain_jobs().or_else(|thrown| Err(js.throw(thrown.into_value(&js)?)))?;
                    self.woke.set(cpu_time());
                    if self.must_stop() {
                        break;
                    }
                }
                Ok(())
            };
            if let Err(error) = run() {
                match CaughtError::from_error(&js, error).to_string() {
                    thrown if thrown.starts_with("Error: out of memory") => self.abort_for_memory(),
                    thrown => self.abort(explain(&thrown)),
                }
            }
        });
        Ok(())
    }

    /// Gives the function that takes each line.
    fn load<'js>(self: &Rc<Self>, js: &rquickjs::Ctx<'js>) -> rquickjs::Result<Function<'js>> {
        let engine = self.clone();
        let send = move |line: String| {
            if line.len() > MAX_LINE {
                return engine.abort(format!("it sent a message of more than {} MiB", MAX_LINE >> 20));
            }
            let _ = engine.lines.blocking_send(Ok(line));
        };
        let engine = self.clone();
        let log = move |line: String| {
            let mut limit = engine.log.get();
            if let Err(cause) = log_line(&engine.row, &line, &mut limit) {
                engine.abort(cause);
            }
            engine.log.set(limit);
        };
        let engine = self.clone();
        let out_of_memory = move || engine.abort_for_memory();
        let host = Object::new(js.clone())?;
        host.set("send", Function::new(js.clone(), send)?)?;
        host.set("log", Function::new(js.clone(), log)?)?;
        host.set("outOfMemory", Function::new(js.clone(), out_of_memory)?)?;
        let adopt: Function = js.eval::<Function, _>(include_str!("guest.js"))?.call((host,))?;
        let (module, evaluated) = Module::declare(js.clone(), &*self.script.name, &*self.script.source)?.eval()?;
        evaluated.finish::<()>()?;
        adopt.call((module.namespace()?,))
    }

    fn abort(&self, cause: String) {
        let _ = self.abort_cause.set(cause);
    }

    fn abort_for_memory(&self) {
        self.abort(format!("it needed more than its {} MiB of memory", self.script.memory_mb));
    }

    fn must_stop(&self) -> bool {
        let limit = self.script.cpu;
        if cpu_time().saturating_sub(self.woke.get()) > limit {
            self.abort(format!("it computed for {limit:?} without waiting; look for an endless loop"));
        }
        self.abort_cause.get().is_some() || self.lines.is_closed()
    }
}

fn explain(thrown: &str) -> String {
    let for_node =
        ["could not load module", "require is not defined", "module is not defined", "exports is not defined"];
    let thrown = thrown.trim_end();
    if for_node.iter().any(|sign| thrown.contains(sign)) { format!("{thrown}\n{PORTING}") } else { thrown.to_owned() }
}
