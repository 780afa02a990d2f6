//! What front ends have in common, so that each shows the same log in the same words.

mod asks;
mod events;

use std::io::Write;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use troupe_kernel::{Ctx, Fault, describe};
use troupe_text::{plain, quoted};

pub use self::asks::{Respondent, take_asks};
pub use self::events::{Edit, Page, Todo, edits, fresh, headline, remark, retry, todos, workflow_remark};
use crate::host::Host;
use crate::ids::SessionId;

/// Completes with the number of the signal that asks the process to stop.
pub type Stop = Shared<BoxFuture<'static, i32>>;

/// Runs an app as an actor, so that its listeners and tasks end with it. A failure goes to stderr, and gives 1.
pub async fn run_app<F>(
    ctx: &Ctx,
    signal: BoxFuture<'static, i32>,
    app: impl FnOnce(Ctx, Stop) -> F + Send + 'static,
) -> u8
where
    F: Future<Output = Result<u8, Fault>> + 'static,
{
    let outcome = ctx.run("app", move |ctx| app(ctx, signal.shared())).await;
    outcome.unwrap_or_else(|error| Err(error.into())).unwrap_or_else(|fault| {
        complain(&describe(&*fault));
        1
    })
}

/// The id of a session that a person starts, in dsh's form.
pub fn new_session_id() -> SessionId {
    format!("session-{}", SessionId::random()).into()
}

/// A line on stderr, which may be closed.
pub fn complain(line: &str) {
    let _ = writeln!(std::io::stderr(), "troupe: {}", plain(line));
}

/// The exit code that shells give a process ended by `signal`.
pub fn signalled(signal: i32) -> u8 {
    u8::try_from(128 + signal).unwrap_or(1)
}

/// The flags that a command must repeat to run under the same patches, since those may hold policy.
pub fn patch_flags(host: &Host) -> String {
    host.patches.iter().map(|path| format!(" --patch {}", quoted(&path.to_string_lossy()))).collect()
}
