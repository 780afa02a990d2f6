//! The `systemPrompt` service: sections, variables, runtime context and tools, as one agent sees them.

use std::collections::VecDeque;
use std::sync::Arc;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Entries, Fault, Plugin};
use troupe_messages::agent::Agent;
use troupe_messages::host::Host;
use troupe_messages::llm::{Llm, ToolSet};
use troupe_messages::prompt::{Assembly, Context, Section, SystemPrompt, Variable};
use troupe_messages::tools::Tool;

use crate::small_window::Cuts;

const IDENTITY: &str = "You are an AI agent running in troupe.";
const CONTEXT_HEADING: &str = "Runtime context as of now. It replaces any earlier runtime context.";
/// In `toolOrder`, the place of all tools that it does not name.
const OTHER_TOOLS: &str = "<unlisted-tools>";
const CACHED_TOOL_SETS: usize = 16;

/// The profile's part of the system prompt.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct SystemPromptConfig {
    /// Default: true.
    include_harness_identity: Option<bool>,
    /// Default: true.
    include_runtime_context: Option<bool>,
    /// Opens the prompt, after the identity. `{{model}}`, `{{provider}}` and `{{cwd}}` are filled in.
    persona_prefix: Option<String>,
    /// A variable, such as `SYSTEM_PROMPT` for `TROUPE_SYSTEM_PROMPT`, that replaces the prefix if set.
    persona_setting: Option<String>,
    /// Closes the prompt.
    persona_suffix: Option<String>,
    /// The order in which the model is told of tools. Default: by name.
    tool_order: Option<Vec<String>>,
    /// A model whose window has at most this many tokens is offered fewer tools. 0 offers all. Default: 32768.
    small_window: Option<u64>,
}

impl Plugin for SystemPromptConfig {
    const NAME: &'static str = "system-prompt";
    const INJECT: &'static [&'static str] = &["host"];

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        if self.include_harness_identity != Some(false) {
            ctx.register(Section::new("harness:identity", -100, IDENTITY))?;
        }
        let host = ctx.service::<Host>()?;
        let prefix =
            self.persona_setting.and_then(|name| host.setting(&name).map(str::to_owned)).or(self.persona_prefix);
        for section in crate::persona::sections(prefix.unwrap_or_default(), self.persona_suffix.unwrap_or_default()) {
            ctx.register(section)?;
        }
        ctx.register(Variable::new("provider", |agent| Some(agent.options().model?.provider)))?;
        ctx.register(Variable::new("model", |agent| Some(agent.options().model?.model)))?;
        ctx.register(Variable::new("cwd", |agent| Some(agent.header().cwd.display().to_string())))?;
        Ok(ctx.provide::<dyn SystemPrompt>(Arc::new(Assembler {
            runtime_context: self.include_runtime_context != Some(false),
            tool_order: self.tool_order.unwrap_or_default(),
            small_window: self.small_window.unwrap_or(32_768),
            tool_sets: VecDeque::new().into(),
        }))?)
    }
}

struct Assembler {
    runtime_context: bool,
    tool_order: Vec<String>,
    small_window: u64,
    /// Most recently used first. Agents that are offered the same tools share a set, and its wire form.
    #[expect(clippy::disallowed_types, reason = "a cache of immutable values, which every step of every agent reads")]
    tool_sets: parking_lot::Mutex<VecDeque<(Offer, Arc<ToolSet>)>>,
}

/// The tools that an agent sees, less what its model has no room for.
#[derive(Clone)]
struct Offer {
    tools: Entries<Tool>,
    cuts: Cuts,
}

impl Offer {
    fn has(&self, name: &str) -> bool {
        self.tools.named(name).is_some() && !self.cuts.leave_out(name)
    }

    fn same_as(&self, other: &Self) -> bool {
        self.tools.same_as(&other.tools) && self.cuts == other.cuts
    }
}

#[async_trait]
impl SystemPrompt for Assembler {
    async fn assemble(&self, agent: &Agent) -> Result<Assembly, Fault> {
        let ctx = agent.ctx();
        let window = window_of(agent).await.filter(|window| *window <= self.small_window);
        loop {
            // A plugin's restart must not show in a request, where it would also spoil the provider's cache.
            let tools = ctx.await_entries::<Tool>().await;
            let sections = ctx.await_entries::<Section>().await;
            let variables = ctx.await_entries::<Variable>().await;
            let context = self.context(&ctx.await_entries().await, agent);
            let cuts = window.map(|window| Cuts::to_fit(&tools, window, &agent.session().state(), &context));
            let offer = Offer { tools, cuts: cuts.unwrap_or_default() };
            let applies = |section: &&Arc<Section>| section.tool.as_ref().is_none_or(|name| offer.has(name));
            let mut sections: Vec<_> = sections.iter().filter(applies).collect();
            sections.sort_by_key(|section| section.order);
            let render =
                |section: &&Arc<Section>| fill_in(section.text.trim(), |name| variable(&variables, agent, name));
            let complete = sections.iter().find(|section| section.complete).map(render);
            let system = complete.clone().unwrap_or_else(|| paragraphs(sections.iter().map(render)));

            let assembly = Assembly::new(agent.clone(), system, context, self.tool_set(&offer));
            let mut assembly = ctx.waterfall(assembly, |assembly| async { Ok(assembly) }).await?;
            assembly.system = complete.unwrap_or(assembly.system);
            // A listener may have registered a tool for this very step.
            if ctx.entries::<Tool>().same_as(&offer.tools) {
                return Ok(assembly);
            }
        }
    }
}

impl Assembler {
    fn context(&self, entries: &Entries<Context>, agent: &Agent) -> String {
        let facts = paragraphs(entries.iter().filter(|_| self.runtime_context).filter_map(|fact| fact.text(agent)));
        if facts.is_empty() { facts } else { format!("{CONTEXT_HEADING}\n\n{facts}") }
    }

    fn tool_set(&self, offer: &Offer) -> Arc<ToolSet> {
        let mut cache = self.tool_sets.lock();
        let known = cache.iter().position(|(seen, _)| seen.same_as(offer)).and_then(|index| cache.remove(index));
        let (offer, set) = known.unwrap_or_else(|| {
            let place = |name: &str| self.tool_order.iter().position(|listed| listed == name);
            let mut specs: Vec<_> = offer.tools.iter().filter_map(|tool| offer.cuts.apply(&tool.spec)).collect();
            specs.sort_by_key(|spec| place(&spec.name).or_else(|| place(OTHER_TOOLS)).unwrap_or(usize::MAX));
            (offer.clone(), Arc::new(ToolSet::new(specs)))
        });
        cache.truncate(CACHED_TOOL_SETS - 1);
        cache.push_front((offer, set.clone()));
        set
    }
}

/// The window of the agent's model. A model that is refused has none here; the loop reports that.
async fn window_of(agent: &Agent) -> Option<u64> {
    let ctx = agent.ctx();
    let mut config = agent.options().model?;
    let llm = ctx.await_service::<dyn Llm>().await.ok()?;
    llm.await_resolve(&ctx, &mut config).await.ok()?.context_window
}

fn variable(variables: &Entries<Variable>, agent: &Agent, name: &str) -> Option<String> {
    variables.named(name).map(|variable| variable.value(agent).unwrap_or_default())
}

fn paragraphs(parts: impl Iterator<Item = String>) -> String {
    parts.filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n\n")
}

/// Replaces each `{{name}}` that has a value. Values are not searched again, and other braces stay.
fn fill_in(template: &str, value: impl Fn(&str) -> Option<String>) -> String {
    let mut pieces = template.split("{{");
    let mut text = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        match piece.split_once("}}").and_then(|(name, rest)| Some((value(name.trim())?, rest))) {
            Some((value, rest)) => text.extend([&value, rest]),
            None => text.extend(["{{", piece]),
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::fill_in;

    #[test]
    fn only_known_names_are_filled_in_and_values_stay_text() {
        let value = |name: &str| (name == "cwd").then(|| "/{{cwd}}".to_owned());
        assert_eq!(fill_in("in {{ cwd }}, {{other}} {{", value), "in /{{cwd}}, {{other}} {{");
    }
}
