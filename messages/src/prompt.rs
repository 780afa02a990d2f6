//! What the model is told besides the conversation. Register each part with `Ctx::register`.

use std::sync::Arc;

use async_trait::async_trait;
use derive_new::new;
use troupe_kernel::{Entry, Fault, Service, Waterfall};

use crate::agent::Agent;
use crate::model::ToolSet;

/// Opens the last part of the runtime context, which tells of the world outside and so differs from run to run.
#[doc(hidden)]
pub const ENVIRONMENT_HEADING: &str = "\n\nToday is ";

type Render = Box<dyn Fn(&Agent) -> Option<String> + Send + Sync>;

/// A part of the system prompt. `{{name}}` in it stands for a [`Variable`].
///
/// It should not change from step to step, since that voids the provider's cache; what does change
/// belongs in a [`Context`].
#[derive(new)]
#[non_exhaustive]
pub struct Section {
    /// A section of the same name further up is shadowed.
    #[new(into)]
    pub name: String,
    /// Lower comes first: -100 is the identity, 0 the persona, 100 and up guidance on tools.
    pub order: i32,
    /// What the model reads.
    #[new(into)]
    pub text: String,
    /// It is the whole prompt, and other sections are left out.
    #[new(default)]
    pub complete: bool,
    /// It is left out for agents that cannot see this tool.
    #[new(default)]
    pub tool: Option<String>,
}

impl Section {
    /// Makes it the whole prompt.
    pub fn complete(self) -> Self {
        Self { complete: true, ..self }
    }

    /// Ties it to a tool.
    pub fn for_tool(self, name: impl Into<String>) -> Self {
        Self { tool: Some(name.into()), ..self }
    }
}

/// A value for `{{name}}` in sections. `provider`, `model` and `cwd` are always there.
pub struct Variable {
    name: String,
    value: Render,
}

impl Variable {
    /// `value` runs at each step, so it must be quick.
    pub fn new(name: impl Into<String>, value: impl Fn(&Agent) -> Option<String> + Send + Sync + 'static) -> Self {
        Self { name: name.into(), value: Box::new(value) }
    }

    /// Its value for this agent.
    pub fn value(&self, agent: &Agent) -> Option<String> {
        (self.value)(agent)
    }
}

/// A fact that may change, such as the working directory. Whenever one does, a snapshot of them all
/// is appended to the conversation.
pub struct Context(Variable);

impl Context {
    /// `text` runs at each step, so it must be quick. The snapshot lists facts by name.
    pub fn new(name: impl Into<String>, text: impl Fn(&Agent) -> Option<String> + Send + Sync + 'static) -> Self {
        Self(Variable::new(name, text))
    }

    /// Its text for this agent, if it applies.
    pub fn text(&self, agent: &Agent) -> Option<String> {
        self.0.value(agent)
    }
}

impl Entry for Section {
    fn name(&self) -> &str {
        &self.name
    }
}

impl Entry for Variable {
    fn name(&self) -> &str {
        &self.name
    }
}

impl Entry for Context {
    fn name(&self) -> &str {
        &self.0.name
    }
}

/// The `system-prompt/assemble` waterfall: the last word on a step's prompt, context and tools.
#[derive(Clone, new)]
#[non_exhaustive]
pub struct Assembly {
    /// Whose step it is.
    pub agent: Agent,
    /// The rendered sections. A complete section is put back after the waterfall.
    pub system: String,
    /// The rendered runtime context; empty for none.
    pub context: String,
    /// What the model is offered.
    pub tools: Arc<ToolSet>,
}

impl Waterfall for Assembly {
    const NAME: &'static str = "system-prompt/assemble";
    type Output = Assembly;
}

/// Assembles what an agent's scope sees.
#[async_trait]
pub trait SystemPrompt: Send + Sync {
    /// The prompt, context and tools of the agent's next step.
    async fn assemble(&self, agent: &Agent) -> Result<Assembly, Fault>;
}

impl Service for dyn SystemPrompt {
    const KEY: &'static str = "systemPrompt";
}
