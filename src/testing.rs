//! For your own tests: the real loop, tools and policy, with no key, no network and no logs on disk.
//!
//! ```
//! use troupe::testing::{self, Reply, ScriptedModel};
//!
//! # #[tokio::main]
//! # async fn main() -> Result<(), troupe::Fault> {
//! let scratch = tempfile::tempdir()?;
//! let model = ScriptedModel::new([Reply::say("Hello.")]).recording();
//! let troupe = testing::builder(scratch.path(), model.clone()).start().await?;
//!
//! assert_eq!(troupe.agent().create().await?.ask("Hi").await?, "Hello.");
//! assert_eq!(model.requests()[0].history[0].message.text(), "Hi");
//! troupe.shutdown().await;
//! # Ok(())
//! # }
//! ```

use std::path::Path;

pub use troupe_llm::scripted::{Gate, Reply, ScriptedModel};
pub use troupe_session::MemoryStore;

use crate::{Builder, Troupe};

/// A builder that is cut off from the user's own keys, patches and sessions. It works in `scratch`,
/// keeps logs in memory, and sees no variable but `PATH`.
pub fn builder(scratch: &Path, model: ScriptedModel) -> Builder {
    Troupe::builder()
        .env_clear()
        .env("PATH", std::env::var("PATH").unwrap_or_default())
        .workspace(scratch)
        .home(".troupe")
        .in_memory(MemoryStore::new())
        .scripted(model)
}
