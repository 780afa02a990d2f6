//! Supervision, plugins, services, scopes and events on actix. The kernel knows nothing of models.
//!
//! Every actor runs in a [`Cell`], which restarts it and owns what it registered. Code acts through
//! a [`Ctx`]: a cell that owns its effects, and a [`Scope`] that decides who sees them.
//!
//! ```
//! use troupe_kernel::{Ctx, Fault, Kernel, Next, Plugin, Row, Waterfall};
//!
//! struct Greet(String);
//!
//! impl Waterfall for Greet {
//!     const NAME: &'static str = "greet";
//!     type Output = String;
//! }
//!
//! #[derive(Clone)]
//! struct Shout;
//!
//! impl Plugin for Shout {
//!     const NAME: &'static str = "shout";
//!
//!     async fn start(self, ctx: Ctx) -> Result<(), Fault> {
//!         // The cell owns the listener and removes it on unload.
//!         ctx.around(|greet, next: Next<Greet>| async move { Ok(next.run(greet).await?.to_uppercase()) });
//!         Ok(())
//!     }
//! }
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Fault> {
//! let kernel = Kernel::builder().start()?;
//! kernel.root().mount_all([Row::new(Shout)]).await?;
//! let hello = |Greet(name)| async move { Ok(format!("hello {name}")) };
//! assert_eq!(kernel.root().waterfall(Greet("ada".into()), hello).await?, "HELLO ADA");
//! kernel.shutdown().await;
//! # Ok(())
//! # }
//! ```

mod actor;
mod cell;
mod ctx;
mod effects;
mod errands;
mod error;
mod events;
mod kernel;
mod lasting;
mod listener;
mod mount;
mod outage;
mod plugin;
mod policy;
mod roster;
mod scope;
mod service;
mod spec;
mod supervise;
mod workers;

pub use actor::{Actor, Address, Reply};
pub use cell::{Cell, State, Status, Tree};
pub use ctx::Ctx;
pub use errands::Errands;
pub use error::{Error, Fault, describe, panic_text};
pub use events::{Emit, Next, Parallel, Serial, Waterfall};
pub use kernel::{Kernel, KernelBuilder, Stopping};
pub use mount::Mounted;
pub use plugin::{ConfigError, Definition, Plugin, Row};
pub use roster::Roster;
pub use scope::{Entries, Entry, Scope};
pub use service::Service;
pub use spec::{OnLimit, Restart, Spec, Strategy};
pub use supervise::Restarted;
