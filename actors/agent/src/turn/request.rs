//! Getting a step's reply: log all that the request will hold, send it, and retry as plugins decide.

use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;
use std::time::Instant;

use troupe_kernel::Fault;
use troupe_messages::agent::{ChooseModel, Recovery, RequestError};
use troupe_messages::content::{Block, Message, Node, Role, Source};
use troupe_messages::ids::Seq;
use troupe_messages::llm::{CallConfig, Failure, Llm, ModelInfo, Purpose, Request, ToolSet};
use troupe_messages::log::Draft;
use troupe_messages::prompt::Assembly;
use troupe_messages::records::{At, Ending, RequestContext, RequestHeader, RequestPrefix, SystemMessage, UserMessage};
use troupe_messages::session::{Durability, State};

use super::header::Headers;
use super::{CANCELLED, Flow, Running};

const CONTEXT_SOURCE: &str = "runtime-context";

/// What an earlier step found in the log, which spares each later one a search of the history.
pub(super) struct Logged {
    headers: Arc<Headers>,
    /// The position and seq of the latest runtime context.
    context: Option<(usize, Seq)>,
    /// A tool set that equals the one in the latest header.
    tools: Option<Arc<ToolSet>>,
}

impl Running {
    pub(super) async fn ask_model(&mut self, assembly: &Assembly) -> Flow {
        let (agent, ctx, at) = (self.turn.agent.clone(), self.turn.ctx.clone(), self.at());
        let (mut failures, mut since) = (Vec::new(), None);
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
        {
            let state = self.session.state();
            events.extend(self.logged.context_if_changed(&state, &assembly.context));
            events.extend(self.logged.header_if_changed(&state, config, info, &assembly.tools));
        }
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
        if state.system.as_ref().map_or(assembly.system.is_empty(), |node| says(node, &assembly.system)) {
            return None;
        }
        let message = Message::new(Role::System, vec![Block::text(&assembly.system)], Source::new("system-prompt"));
        let event = Draft::from(SystemMessage::new(at.turn, at.step, message.into()));
        Some(match &state.system {
            Some(old) => event.replacing(old.seq, old.seq),
            None => event,
        })
    }
}

impl Logged {
    pub(super) fn new(headers: Arc<Headers>) -> Self {
        Self { headers, context: None, tools: None }
    }

    /// Changed context is appended, never edited, so that the request's prefix stays the same.
    fn context_if_changed(&mut self, state: &State, context: &str) -> Option<Draft> {
        if context.is_empty() {
            return None;
        }
        // Servers join it to the prompt before it, where a small model takes it for part of the task.
        let context = &format!("<runtime_context>\n{context}\n</runtime_context>");
        let history = &state.history;
        let known = self.context.filter(|(index, seq)| history.get(*index).is_some_and(|node| node.seq == *seq));
        let index = known
            .map(|(index, _)| index)
            .or_else(|| history.iter().rposition(|node| node.message.source.kind == CONTEXT_SOURCE));
        self.context = index.filter(|index| says(&history[*index], context)).map(|index| (index, history[index].seq));
        let snapshot = || Message::notice(Source::new(CONTEXT_SOURCE).with("form", "snapshot"), context);
        self.context.is_none().then(|| UserMessage(snapshot().into()).into())
    }

    fn header_if_changed(
        &mut self,
        state: &State,
        config: &CallConfig,
        info: &ModelInfo,
        tools: &Arc<ToolSet>,
    ) -> Vec<Draft> {
        let known = self.tools.replace(tools.clone()).is_some_and(|known| Arc::ptr_eq(&known, tools));
        let old = state.prefix.as_ref();
        if old.is_some_and(|old| old.config == *config && (known || old.tools == *tools)) {
            return Vec::new();
        }
        let prefix = RequestPrefix::new(config.clone(), tools.clone());
        let mut events =
            vec![self.headers.draft(RequestHeader::new(prefix, if old.is_some() { "change" } else { "initial" }))];
        if old.is_none_or(|old| (&old.config.provider, &old.config.model) != (&config.provider, &config.model)) {
            events.push(RequestContext::new(config.provider.clone(), config.model.clone(), info.context_window).into());
        }
        events
    }
}

fn says(node: &Node, expected: &str) -> bool {
    matches!(&node.message.content[..], [Block::Text { text }] if text == expected)
}
