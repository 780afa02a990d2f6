//! Getting a step's reply: log all that the request will hold, send it, and retry as plugins decide.

use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;
use std::time::Instant;

use troupe_kernel::Fault;
use troupe_messages::agent::{ChooseModel, Recovery, RequestError, Turn};
use troupe_messages::content::{Block, Message, Node, Role, Source};
use troupe_messages::llm::{CallConfig, Failure, Llm, ModelInfo, Purpose, Request, ToolSet};
use troupe_messages::log::Draft;
use troupe_messages::prompt::Assembly;
use troupe_messages::records::{At, Ending, RequestContext, RequestHeader, RequestPrefix, SystemMessage, UserMessage};
use troupe_messages::session::{Durability, State};

use super::{CANCELLED, Flow, Running};

const CONTEXT_SOURCE: &str = "runtime-context";
/// Servers join the context to the prompt before it, where a small model would take it for part of the task.
const CONTEXT_TAGS: (&str, &str) = ("<runtime_context>\n", "\n</runtime_context>");

impl Running {
    pub(super) async fn ask_model(&mut self, assembly: &Assembly) -> Flow {
        let Turn { agent, ctx, .. } = self.turn.clone();
        let at = self.at();
        let mut failures = Vec::new();
        let mut since = None;
        loop {
            let proposed = agent.options().model.ok_or("the agent's options name no model")?;
            let choose = ctx
                .waterfall(ChooseModel::new(agent.clone(), at, proposed, failures.clone()), |choice| async {
                    Ok(choice.config)
                });
            let Some(mut config) = self.unless_cancelled(choose).await? else { return CANCELLED };
            let llm = ctx.await_service::<dyn Llm>().await?;
            let failure = match llm.await_resolve(&ctx, &mut config).await {
                Err(failure) => failure,
                Ok(info) => match self.attempt(&*llm, assembly, &config, &info).await? {
                    None => return Ok(Continue(())),
                    Some(failure) => failure,
                },
            };

            let since = *since.get_or_insert_with(Instant::now);
            let error = RequestError::new(agent.clone(), at, config, failure.clone(), failures.clone(), since);
            let give_up = |error: RequestError| async { Ok(Recovery::End(Ending::Error { error: error.failure })) };
            match self.unless_cancelled(ctx.waterfall(error, give_up)).await? {
                None => return CANCELLED,
                Some(Recovery::End(ending)) => return Ok(Break(ending)),
                Some(_) => failures.push(failure),
            }
        }
    }

    /// Gives the failure, if the attempt ended in one.
    async fn attempt(
        &mut self,
        llm: &dyn Llm,
        assembly: &Assembly,
        config: &CallConfig,
        info: &ModelInfo,
    ) -> Result<Option<Failure>, Fault> {
        let mut events: Vec<_> = self.system_prompt_if_changed(assembly, self.at()).into_iter().collect();
        events.extend(context_if_changed(&self.session.state(), &assembly.context));
        events.extend(self.header_if_changed(config, info, &assembly.tools));
        self.session.append_all(Durability::Synced, events).await?;

        let request = {
            let state = self.session.state();
            let mut request = Request::new(Purpose::Step, config.clone(), state.history.clone());
            request.system = state.system.as_ref().map(|node| node.message.clone());
            request.tools = state.prefix.as_ref().map(|prefix| prefix.tools.clone()).unwrap_or_default();
            request.agent = Some(self.turn.agent.clone());
            request
        };
        match self.unless_cancelled(llm.stream(&self.turn.ctx, request)).await? {
            Some(chunks) => self.log_reply(config, chunks).await,
            None => Ok(None),
        }
    }

    pub(super) fn system_prompt_if_changed(&self, assembly: &Assembly, at: At) -> Option<Draft> {
        let state = self.session.state();
        if state.system.as_ref().map_or(assembly.system.is_empty(), |node| only_text(node) == Some(&assembly.system)) {
            return None;
        }
        let message = Message::new(Role::System, vec![Block::text(&assembly.system)], Source::new("system-prompt"));
        let event = Draft::from(SystemMessage::new(at.turn, at.step, message.into()));
        Some(match &state.system {
            Some(old) => event.replacing(old.seq, old.seq),
            None => event,
        })
    }

    fn header_if_changed(&mut self, config: &CallConfig, info: &ModelInfo, tools: &Arc<ToolSet>) -> Vec<Draft> {
        let known = self.logged_tools.replace(tools.clone()).is_some_and(|known| Arc::ptr_eq(&known, tools));
        let state = self.session.state();
        let old = state.prefix.as_ref();
        if old.is_some_and(|old| old.config == *config && (known || old.tools == *tools)) {
            return Vec::new();
        }
        let prefix = RequestPrefix::new(config.clone(), tools.clone());
        let mut events = vec![RequestHeader::new(prefix, if old.is_some() { "change" } else { "initial" }).into()];
        if old.is_none_or(|old| (&old.config.provider, &old.config.model) != (&config.provider, &config.model)) {
            events.push(RequestContext::new(config.provider.clone(), config.model.clone(), info.context_window).into());
        }
        events
    }
}

/// Changed context is appended, never edited, so that the request's prefix stays the same.
fn context_if_changed(state: &State, context: &str) -> Option<Draft> {
    let (open, close) = CONTEXT_TAGS;
    let latest = || state.history.iter().rfind(|node| node.message.source.kind == CONTEXT_SOURCE);
    let logged = || only_text(latest()?)?.strip_prefix(open)?.strip_suffix(close);
    if context.is_empty() || logged() == Some(context) {
        return None;
    }
    let source = Source::new(CONTEXT_SOURCE).with("form", "snapshot");
    Some(UserMessage(Message::notice(source, format!("{open}{context}{close}")).into()).into())
}

fn only_text(node: &Node) -> Option<&str> {
    match &node.message.content[..] {
        [Block::Text { text }] => Some(text),
        _ => None,
    }
}
