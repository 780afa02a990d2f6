//! The headless runner and the SDK server: the apps that own a process's standard streams.

mod headless;
mod outbox;
mod sdk;
mod terminal;
mod work;

use std::io::Write;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use troupe_kernel::{Ctx, Definition, Fault, describe};
use troupe_messages::host::Host;
use troupe_messages::ids::SessionId;

use crate::terminal::{plain, quoted};

/// The plugins of this family.
pub fn plugins() -> Vec<Definition> {
    vec![Definition::of::<headless::Headless>(), Definition::of::<sdk::SdkServer>()]
}

const FAILED: u8 = 1;
/// How long, after a signal, an app waits for its output to be read.
const LAST_WORDS: Duration = Duration::from_secs(2);

/// Completes with the number of the signal that asks the process to stop.
type Stop = Shared<BoxFuture<'static, i32>>;

/// Runs an app as an actor, so that its listeners and tasks end with it.
async fn run_app<F>(ctx: &Ctx, signal: BoxFuture<'static, i32>, app: impl FnOnce(Ctx, Stop) -> F + Send + 'static) -> u8
where
    F: Future<Output = Result<u8, Fault>> + 'static,
{
    let outcome = ctx.run("app", move |ctx| app(ctx, signal.shared())).await;
    outcome.unwrap_or_else(|error| Err(error.into())).unwrap_or_else(|fault| {
        complain(&describe(&*fault));
        FAILED
    })
}

/// Completes, with the exit code, when a signal has left no more time for output to be read.
async fn impatience(stop: Stop) -> u8 {
    let signal = stop.await;
    tokio::time::sleep(LAST_WORDS).await;
    signalled(signal)
}

/// A line on stderr, which may be closed.
fn complain(line: &str) {
    let _ = writeln!(std::io::stderr(), "troupe: {}", plain(line));
}

/// The exit code that shells give a process ended by `signal`.
fn signalled(signal: i32) -> u8 {
    u8::try_from(128 + signal).unwrap_or(FAILED)
}

/// The command that continues session `id` under the same patches, since those may hold policy.
fn resume_command(host: &Host, id: &SessionId) -> String {
    let patches = host.patches.iter().map(|path| format!(" --patch {}", quoted(&path.to_string_lossy())));
    let separator = if id.as_str().starts_with('-') { " --" } else { "" };
    format!("troupe resume{}{separator} {}", patches.collect::<String>(), quoted(id.as_str()))
}
