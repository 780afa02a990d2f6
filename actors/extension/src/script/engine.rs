//! QuickJS as the far end of the bridge. `guest.js` speaks the protocol.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use rquickjs::{CaughtError, Context, Function, Module, Object};
use tokio::sync::{mpsc, oneshot};
use troupe_kernel::Ctx;
use troupe_quickjs::{STACK, cpu_time, stop_when};

use crate::bridge::{MAX_LINE, Meter, Wire};
use crate::log::{LOG_BYTES, log_line};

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
struct Warden {
    script: Script,
    row: String,
    lines: mpsc::Sender<Result<String, String>>,
    woke: Cell<Duration>,
    log: RefCell<Meter>,
    /// Why it must end.
    verdict: OnceCell<String>,
}

impl Script {
    pub(crate) fn new(name: String, source: String) -> Self {
        Self { name, source, cpu: Duration::from_secs(1), memory_mb: 64 }
    }

    /// Runs it for the present life of `ctx`'s cell.
    pub(crate) fn run(self, ctx: &Ctx) -> std::io::Result<Wire> {
        let (outgoing, inbox) = mpsc::unbounded_channel();
        let (lines, incoming) = mpsc::channel(16);
        let (alive, ended) = oneshot::channel::<()>();
        let row = ctx.cell().name().to_owned();
        let thread = troupe_quickjs::thread("script-plugin").spawn(move || {
            let _alive = alive;
            let log = RefCell::new(Meter::new(LOG_BYTES));
            let warden =
                Rc::new(Warden { script: self, row, lines, woke: Cell::default(), log, verdict: OnceCell::new() });
            if let Err(error) = warden.serve(inbox) {
                warden.condemn(error.to_string());
            }
            let _ = warden.lines.blocking_send(Err(warden.verdict.get().cloned().unwrap_or_default()));
        })?;
        let waker = outgoing.clone();
        ctx.defer(async move {
            let _ = waker.send(String::new()); // It then finds that nobody listens.
            let _ = ended.await;
            let _ = thread.join();
        });
        Ok(Wire { outgoing, incoming })
    }
}

impl Warden {
    fn serve(self: &Rc<Self>, mut inbox: mpsc::UnboundedReceiver<String>) -> rquickjs::Result<()> {
        let runtime = troupe_quickjs::runtime(usize::from(self.script.memory_mb) << 20, STACK)?;
        let (context, warden) = (Context::full(&runtime)?, self.clone());
        stop_when(&context, move || warden.must_stop());
        context.with(|js| {
            let mut play = || {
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
            if let Err(error) = play() {
                match CaughtError::from_error(&js, error).to_string() {
                    thrown if thrown.starts_with("Error: out of memory") => self.condemn_for_memory(),
                    thrown => self.condemn(explain(&thrown)),
                }
            }
        });
        Ok(())
    }

    /// Gives the function that takes each line.
    fn load<'js>(self: &Rc<Self>, js: &rquickjs::Ctx<'js>) -> rquickjs::Result<Function<'js>> {
        let (host, [sender, logger, starved]) = (Object::new(js.clone())?, [(); 3].map(|()| self.clone()));
        let send = move |line: String| match line.len() > MAX_LINE {
            true => sender.condemn(format!("it sent a message of more than {} MiB", MAX_LINE >> 20)),
            false => drop(sender.lines.blocking_send(Ok(line))),
        };
        let log = move |line: String| {
            let logged = log_line(&logger.row, &line, &mut logger.log.borrow_mut());
            logged.unwrap_or_else(|cause| logger.condemn(cause));
        };
        let starve = move || starved.condemn_for_memory();
        host.set("send", Function::new(js.clone(), send)?)?;
        host.set("log", Function::new(js.clone(), log)?)?;
        host.set("outOfMemory", Function::new(js.clone(), starve)?)?;
        let adopt: Function = js.eval::<Function, _>(include_str!("guest.js"))?.call((host,))?;
        let (module, evaluated) = Module::declare(js.clone(), &*self.script.name, &*self.script.source)?.eval()?;
        evaluated.finish::<()>()?;
        adopt.call((module.namespace()?,))
    }

    fn condemn(&self, cause: String) {
        let _ = self.verdict.set(cause);
    }

    fn condemn_for_memory(&self) {
        self.condemn(format!("it needed more than its {} MiB of memory", self.script.memory_mb));
    }

    fn must_stop(&self) -> bool {
        let limit = self.script.cpu;
        if cpu_time().saturating_sub(self.woke.get()) > limit {
            self.condemn(format!("it computed for {limit:?} without waiting; look for an endless loop"));
        }
        self.verdict.get().is_some() || self.lines.is_closed()
    }
}

fn explain(thrown: &str) -> String {
    let for_node =
        ["could not load module", "require is not defined", "module is not defined", "exports is not defined"];
    let thrown = thrown.trim_end();
    if for_node.iter().any(|sign| thrown.contains(sign)) { format!("{thrown}\n{PORTING}") } else { thrown.to_owned() }
}
