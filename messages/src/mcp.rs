//! Model Context Protocol servers that a front end brings along for one agent.

use std::collections::BTreeMap;
use std::path::PathBuf;

use derive_new::new;
use troupe_kernel::{Fault, Service};

use crate::agent::Agent;

/// How a server is reached.
#[derive(Clone, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// A program that speaks on its standard streams. It runs outside the sandbox.
    Stdio {
        /// A path, or a name to find on `PATH`.
        command: PathBuf,
        /// No shell reads them.
        args: Vec<String>,
        /// Added to its environment. They may hold keys.
        env: BTreeMap<String, String>,
    },
    /// Streamable HTTP.
    Http {
        /// Its endpoint.
        url: String,
        /// Sent with each request. They may hold keys.
        headers: BTreeMap<String, String>,
    },
}

/// A server, whose tools become `mcp__<name>__<tool>`.
#[derive(Clone, PartialEq, Eq, Hash, new)]
#[non_exhaustive]
pub struct Server {
    /// Unique among an agent's servers.
    #[new(into)]
    pub name: String,
    /// How it is reached.
    pub transport: Transport,
}

/// Connects agents to servers.
pub trait Mcp: Send + Sync {
    /// Gives the agent these servers, and the children that it starts from now on. It returns at
    /// once: they connect in the background, and programs start in the agent's workspace.
    ///
    /// Nothing is logged, since the settings may hold keys. They last as long as the agent's scope,
    /// so call this from a `Setup` listener. A server replaces one of its name from a file.
    fn attach(&self, agent: &Agent, servers: Vec<Server>) -> Result<(), Fault>;
}

impl Service for dyn Mcp {
    const KEY: &'static str = "mcp";
}
