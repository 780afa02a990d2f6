//! What a person types after a slash: a [`Command`] such as `/compact`, which never becomes a model
//! message, or one of their [`Prompts`], which does.

use std::path::{Path, PathBuf};

use derive_new::new;
use futures::FutureExt;
use futures::future::BoxFuture;
use serde::{Deserialize, Serialize};
use troupe_kernel::{Ctx, Entry, Fault, Service};

use crate::agent::Agent;
use crate::content::Message;
use crate::ids::MessageId;
use crate::log::Record;

/// A slash command starts.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, new)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct CommandRun {
    /// Its [`CommandDone`] repeats this.
    pub command_id: MessageId,
    /// Without the slash.
    pub name: String,
    /// The rest of the line.
    #[serde(default)]
    pub args: String,
}

impl Record for CommandRun {
    const TYPE: &'static str = "command/run";
}

/// A slash command has ended, with this text.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, new)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct CommandDone {
    /// As in its [`CommandRun`].
    pub command_id: MessageId,
    /// Whether it worked.
    pub kind: CommandOutcome,
    /// What the person is shown.
    #[serde(default)]
    pub text: String,
}

impl Record for CommandDone {
    const TYPE: &'static str = "command/done";
}

/// How a slash command ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CommandOutcome {
    /// It did what was asked.
    Success,
    /// It failed.
    Error,
}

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

/// A line in a list of commands.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, new)]
#[non_exhaustive]
pub struct Listed {
    /// Without the slash.
    #[new(into)]
    pub name: String,
    /// One line.
    #[new(into)]
    pub description: String,
}

type Lister = Box<dyn Fn(Ctx, PathBuf) -> BoxFuture<'static, Vec<Listed>> + Send + Sync>;

/// Stored prompts, such as skills. A front end sends `/name` as it was typed, and the plugin that
/// registered this adds the prompt's text.
pub struct Prompts {
    name: String,
    list: Lister,
}

impl Prompts {
    /// Put before a prompt's name, this reaches it when a command has that name too.
    pub const PREFIX: &'static str = "project:";

    /// `list` gives the prompts that a scope has in a workspace.
    pub fn new<F>(name: &str, list: impl Fn(Ctx, PathBuf) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Vec<Listed>> + Send + 'static,
    {
        Self { name: name.to_owned(), list: Box::new(move |ctx, workspace| list(ctx, workspace).boxed()) }
    }
}

impl Entry for Prompts {
    fn name(&self) -> &str {
        &self.name
    }
}

/// The commands and prompts that a scope has in a workspace, by name. It may read files.
pub async fn list(ctx: &Ctx, workspace: &Path) -> Vec<Listed> {
    let commands = ctx.entries::<Command>();
    let mut listed: Vec<_> = commands.iter().map(|command| Listed::new(&command.name, &command.description)).collect();
    for prompts in ctx.entries::<Prompts>().iter() {
        for mut prompt in (prompts.list)(ctx.clone(), workspace.to_owned()).await {
            if commands.named(&prompt.name).is_some() {
                prompt.name.insert_str(0, Prompts::PREFIX);
            }
            listed.push(prompt);
        }
    }
    listed.sort_by(|one, other| one.name.cmp(&other.name));
    listed
}

/// The detail of a message's source that holds the person's own words, if the message has more, such as piped input.
pub const TYPED: &str = "typed";

/// What a person typed of a message. Only there does a slash name a prompt.
pub fn typed(message: &Message) -> String {
    message.source.detail(TYPED).map_or_else(|| message.text(), str::to_owned)
}

/// Runs what people type.
#[async_trait::async_trait]
pub trait Commands: Send + Sync {
    /// Runs `line` if it names a command that the agent's scope sees, and sends it as a follow-up if it
    /// names a prompt. Otherwise it is plain text.
    async fn run(&self, agent: &Agent, line: &str) -> Option<Result<String, Fault>>;
}

impl Service for dyn Commands {
    const KEY: &'static str = "commands";
}
