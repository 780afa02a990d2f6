//! Commands that a person types, such as `/compact`. They never become model messages.

use futures::FutureExt;
use futures::future::BoxFuture;
use troupe_kernel::{Entry, Fault, Service};

use crate::agent::Agent;

type Body = Box<dyn Fn(Agent, String) -> BoxFuture<'static, Result<String, Fault>> + Send + Sync>;

/// A slash command. Register it with `Ctx::register`.
#[non_exhaustive]
pub struct Command {
    /// Without the slash.
    pub name: String,
    /// One line, for help and completion.
    pub description: String,
    body: Body,
}

impl Command {
    /// `body` gets the agent and the rest of the line, and gives what to show the person.
    pub fn new<F>(name: &str, description: &str, body: impl Fn(Agent, String) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<String, Fault>> + Send + 'static,
    {
        let body: Body = Box::new(move |agent, rest| body(agent, rest).boxed());
        Self { name: name.to_owned(), description: description.to_owned(), body }
    }

    /// Runs it.
    pub fn run(&self, agent: Agent, rest: String) -> BoxFuture<'static, Result<String, Fault>> {
        (self.body)(agent, rest)
    }
}

impl Entry for Command {
    fn name(&self) -> &str {
        &self.name
    }
}

/// Runs what people type.
#[async_trait::async_trait]
pub trait Commands: Send + Sync {
    /// Runs `line` if it names a command that the agent's scope sees. Otherwise it is plain text.
    async fn run(&self, agent: &Agent, line: &str) -> Option<Result<String, Fault>>;
}

impl Service for dyn Commands {
    const KEY: &'static str = "commands";
}
