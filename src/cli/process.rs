//! What belongs to the whole process: signals, limits and diagnostics.

use std::fmt;
use std::io;
use std::sync::{Arc, OnceLock, Weak};

use futures::future::BoxFuture;
use futures::stream::{self, SelectAll};
use futures::{FutureExt, StreamExt};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::termios::{OptionalActions, tcgetattr, tcsetattr};
use tokio::signal::unix::{SignalKind, signal};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::LookupSpan;
use troupe::messages::host::App;

/// Each live stream holds a descriptor. Commands inherit the limit, and some crawl under a huge one.
const DESCRIPTORS: u64 = 65_536;

pub(super) fn raise_descriptor_limit() {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = maximum.unwrap_or(u64::MAX).min(DESCRIPTORS);
    if current.is_some_and(|current| current < wanted)
        && let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum })
    {
        tracing::debug!("cannot raise the limit on open files to {wanted}: {error}");
    }
}

/// A process that takes over the terminal must give it back whichever signal ends it. Any other
/// leaves SIGHUP alone, which `nohup` may have turned off.
pub(super) fn catch_signals(owns_terminal: bool) -> io::Result<BoxFuture<'static, i32>> {
    let more = owns_terminal.then(|| [SignalKind::hangup(), SignalKind::quit()]).into_iter().flatten();
    let listen = |kind: SignalKind| {
        let mut caught = signal(kind)?;
        Ok(stream::poll_fn(move |task| caught.poll_recv(task)).map(move |()| kind.as_raw_value()))
    };
    let kinds = [SignalKind::interrupt(), SignalKind::terminate()].into_iter().chain(more);
    let mut signals = kinds.map(listen).collect::<io::Result<SelectAll<_>>>()?;
    let modes = owns_terminal.then(|| tcgetattr(io::stdin()).ok()).flatten();
    let (first, caught) = tokio::sync::oneshot::channel();
    tokio::spawn(async move {
        if let Some(number) = signals.next().await {
            let _ = first.send(number);
        }
        if let Some(number) = signals.next().await {
            if let Some(modes) = modes {
                let _ = tcsetattr(io::stdin(), OptionalActions::Now, &modes);
            }
            // Leaving at once is safe: the logs are made to survive a kill.
            std::process::exit(128 + number);
        }
    });
    Ok(caught.map(|number| number.unwrap_or(SignalKind::terminate().as_raw_value())).boxed())
}

/// Standard output carries answers and protocols, so diagnostics never go there.
pub(super) fn log_to_stderr(level: LevelFilter) {
    // The MCP library quotes addresses and replies, keys and all. Its failures are reported without them.
    let targets = Targets::new().with_default(level).with_target("rmcp", LevelFilter::OFF);
    let log = tracing_subscriber::fmt()
        .with_ansi(false)
        .log_internal_errors(false)
        .with_max_level(level)
        .with_writer(|| Diagnostics);
    let _ = tracing::subscriber::set_global_default(log.event_format(Terse).finish().with(targets));
}

static APP: OnceLock<Weak<dyn App>> = OnceLock::new();

/// From now on, offers `app` the warnings and the reports of panics.
pub(super) fn offer_diagnostics(app: &Arc<dyn App>) {
    if APP.set(Arc::downgrade(app)).is_ok() {
        let usual = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            if !shown_by_app(&panic.to_string()) {
                usual(panic);
            }
        }));
    }
}

fn shown_by_app(text: &str) -> bool {
    APP.get().and_then(Weak::upgrade).is_some_and(|app| app.show_diagnostic(text))
}

/// The subscriber writes each event whole.
struct Diagnostics;

impl io::Write for Diagnostics {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        if shown_by_app(&String::from_utf8_lossy(event)) { Ok(event.len()) } else { io::stderr().write(event) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Terse;

impl<S, N> FormatEvent<S, N> for Terse
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(&self, context: &FmtContext<'_, S, N>, mut line: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        match *event.metadata().level() {
            Level::ERROR => write!(line, "troupe: error: "),
            Level::WARN => write!(line, "troupe: warning: "),
            _ => write!(line, "troupe: {}: ", event.metadata().target()),
        }?;
        context.format_fields(line.by_ref(), event)?;
        writeln!(line)
    }
}
