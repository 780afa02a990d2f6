//! What belongs to the whole process: signals, limits, the allocator and diagnostics.

use std::fmt;
use std::io;

use futures::FutureExt;
use futures::future::BoxFuture;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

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

/// glibc keeps freed memory for itself, so a server would stay for ever at the size of its busiest hour.
#[cfg(target_env = "gnu")]
#[allow(unsafe_code)]
pub(super) async fn return_freed_memory() {
    loop {
        tokio::time::sleep(std::time::Duration::from_secs(20)).await;
        // SAFETY: `malloc_trim` takes the allocator's own locks, and releases only pages that are free.
        let _ = tokio::task::spawn_blocking(|| unsafe { libc::malloc_trim(0) }).await;
    }
}

pub(super) fn catch_signals() -> io::Result<BoxFuture<'static, i32>> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let (first, caught) = tokio::sync::oneshot::channel();
    tokio::spawn(async move {
        let mut first = Some(first);
        loop {
            let kind = tokio::select! {
                _ = interrupt.recv() => SignalKind::interrupt(),
                _ = terminate.recv() => SignalKind::terminate(),
            };
            // Leaving at once is safe: the logs are made to survive a kill.
            let Some(first) = first.take() else { std::process::exit(128 + kind.as_raw_value()) };
            let _ = first.send(kind.as_raw_value());
        }
    });
    Ok(caught.map(|number| number.unwrap_or(SignalKind::terminate().as_raw_value())).boxed())
}

/// Standard output carries answers and protocols, so diagnostics never go there.
pub(super) fn log_to_stderr(level: impl Into<tracing::level_filters::LevelFilter>) {
    let log = tracing_subscriber::fmt().log_internal_errors(false).with_max_level(level).with_writer(io::stderr);
    let _ = tracing::subscriber::set_global_default(log.event_format(Terse).finish());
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
