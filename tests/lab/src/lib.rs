//! Rigs for testing troupe from outside: a scripted model on a loopback socket, a scratch world
//! to run the binary in, and a client of the SDK protocol.
//!
//! Everything here blocks, and panics with a readable message when it cannot do what was asked,
//! so a test reads as a list of steps. Waits sleep on a condition and give up after [`PATIENCE`].
//!
//! ```no_run
//! use serde_json::json;
//! use troupe_lab::{Provider, Reply, World, script};
//!
//! let provider = Provider::start();
//! let world = World::new("target/debug/troupe", &provider);
//! world.write("notes.txt", "hello");
//!
//! let task = script("reader", [
//!     Reply::call("read", json!({"file_path": "notes.txt"})),
//!     Reply::text("It says: $RESULT"),
//! ]);
//! let output = world.headless([task]).success();
//!
//! assert!(output.stdout.contains("hello"));
//! assert_eq!(provider.attempts("reader", 1), 1);
//! ```

#![allow(clippy::disallowed_types, reason = "test rigs are not actors")]

pub mod outcomes;
mod process;
mod provider;
mod script;
mod sdk;
mod watched;
mod world;

pub use process::{Output, Process, Signal};
pub use provider::{Message, Provider, Request, Role, ToolCall, ToolResult, Traffic, Wire};
pub use script::{Call, Fault, Reply, Usage, script};
pub use sdk::{Heard, RpcError, Sdk};
pub use watched::{PATIENCE, eventually};
pub use world::{Log, World};
