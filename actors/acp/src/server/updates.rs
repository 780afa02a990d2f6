//! Log events as `session/update`s.

use std::path::Path;

use agent_client_protocol::v1::schema::{
    AvailableCommand, AvailableCommandInput, AvailableCommandsUpdate, ContentChunk, Diff, Plan, PlanEntry,
    PlanEntryPriority, PlanEntryStatus, SessionInfoUpdate, SessionUpdate, ToolCall, ToolCallContent, ToolCallLocation,
    ToolCallStatus, ToolCallUpdate, ToolCallUpdateFields, ToolKind, UnstructuredCommandInput, UsageUpdate,
};
use serde_json::Value;
use troupe_messages::agent::{Agent, WorkingDirectory};
use troupe_messages::command;
use troupe_messages::content::Block;
use troupe_messages::frontend::{Todo, edits, fresh, headline, remark, retry, todos, workflow_remark};
use troupe_messages::ids::{CallId, Seq, SessionId};
use troupe_messages::llm::Chunk;
use troupe_messages::log::Event;
use troupe_messages::records::{
    AssistantAttempt, AssistantChunk, AssistantMessage, RequestContext, ToolCalled, ToolResult, UserMessage,
};
use troupe_messages::store::Title;
use troupe_text::glimpse;

/// What it takes to turn one agent's events into updates.
#[derive(Clone)]
pub(super) struct View {
    /// The session that the client knows.
    pub(super) root: SessionId,
    /// The id and label of a subagent, whose calls are shown in its root's session.
    child: Option<(SessionId, String)>,
    cwd: std::path::PathBuf,
    window: Option<u64>,
    /// The first chunk of the reply that is streaming, which names it.
    streaming: Option<Seq>,
}

impl View {
    pub(super) fn of(agent: &Agent) -> Self {
        let label = || glimpse(&agent.options().label.unwrap_or_else(|| agent.id().to_string()));
        let (child, cwd) = (agent.parent().map(|_| (agent.id().clone(), label())), agent.cwd());
        let window = agent.session().state().latest::<RequestContext>().and_then(|context| context.context_window);
        Self { root: agent.root().id().clone(), child, cwd, window, streaming: None }
    }

    pub(super) fn is_root(&self) -> bool {
        self.child.is_none()
    }

    /// Call ids are unique only within a session.
    fn call_id(&self, id: &CallId) -> String {
        self.child.as_ref().map_or_else(|| id.to_string(), |(child, _)| format!("{child}/{id}"))
    }

    pub(super) fn call(&self, id: &CallId, tool: &str, arguments: Value) -> ToolCall {
        let asker = self.child.as_ref().map(|(_, label)| format!("[{label}] ")).unwrap_or_default();
        let locations = arguments["file_path"].as_str().map(|path| ToolCallLocation::new(self.cwd.join(path)));
        let call = ToolCall::new(self.call_id(id), asker + &headline(tool, &arguments)).kind(kind(tool));
        call.status(ToolCallStatus::InProgress).locations(locations.into_iter().collect()).raw_input(arguments)
    }

    /// The change that a call to `edit` or `write` would make.
    pub(super) fn proposal(&self, arguments: &Value) -> Option<ToolCallContent> {
        let (path, new) =
            (arguments["file_path"].as_str()?, arguments["new_string"].as_str().or(arguments["content"].as_str())?);
        Some(diff(&self.cwd.join(path), arguments["old_string"].as_str(), new))
    }

    pub(super) fn hear(&mut self, event: &Event, send: &mut impl FnMut(SessionUpdate)) {
        if let Some(ToolCalled { call_id, name, arguments, .. }) = event.parse() {
            let arguments = serde_json::from_str(&arguments).unwrap_or(Value::String(arguments));
            send(SessionUpdate::ToolCall(self.call(&call_id, &name, arguments)));
        } else if let Some(result) = fresh::<ToolResult>(event) {
            self.result(&result).map(send);
        } else if let Some(WorkingDirectory { cwd, .. }) = event.parse() {
            self.cwd = cwd;
        } else if self.is_root() {
            self.converse(event, send);
        }
    }

    fn converse(&mut self, event: &Event, send: &mut impl FnMut(SessionUpdate)) {
        let piece =
            |text: String, reply: Seq| ContentChunk::new(text.into()).message_id(format!("event-{reply}").as_str());
        if let Some(AssistantChunk { chunk, .. }) = event.parse() {
            let reply = *self.streaming.get_or_insert(event.seq);
            match chunk {
                Chunk::TextDelta { text, .. } => send(SessionUpdate::AgentMessageChunk(piece(text, reply))),
                Chunk::ReasoningDelta { text, .. } => send(SessionUpdate::AgentThoughtChunk(piece(text, reply))),
                _ => {}
            }
        } else if let Some(AssistantMessage { message, usage, .. }) = fresh(event) {
            let (streamed, reply) =
                (self.streaming.take().is_some(), *event.source_event_seqs.first().unwrap_or(&event.seq));
            for block in message.content.iter().filter(|_| !streamed) {
                match block.clone() {
                    Block::Text { text } => send(SessionUpdate::AgentMessageChunk(piece(text, reply))),
                    Block::Reasoning { text } => send(SessionUpdate::AgentThoughtChunk(piece(text, reply))),
                    _ => {}
                }
            }
            if let Some((usage, window)) = usage.zip(self.window) {
                send(SessionUpdate::UsageUpdate(UsageUpdate::new(usage.total_tokens, window)));
            }
        } else if event.is::<AssistantAttempt>() {
            self.streaming = None;
        } else if let Some(RequestContext { context_window, .. }) = event.parse() {
            self.window = context_window;
        } else if let Some(Title { title, .. }) = event.parse() {
            send(SessionUpdate::SessionInfoUpdate(SessionInfoUpdate::new().title(title)));
        } else if let Some(todos) = todos(event) {
            send(SessionUpdate::Plan(Plan::new(todos.into_iter().map(entry).collect())));
        } else if let Some(line) = retry(event).or_else(|| remark(event)).or_else(|| workflow_remark(event)) {
            send(SessionUpdate::AgentThoughtChunk(piece(line + "\n", event.seq)));
        }
    }

    fn result(&self, result: &ToolResult) -> Option<SessionUpdate> {
        let (message, edits) = (&result.message, edits(result));
        let status = if message.is_error == Some(true) { ToolCallStatus::Failed } else { ToolCallStatus::Completed };
        let diffs = edits.iter().map(|edit| diff(&edit.path, edit.old_text.as_deref(), &edit.new_text));
        let content: Vec<_> = diffs.chain(edits.is_empty().then(|| message.text().into())).collect();
        let fields = ToolCallUpdateFields::new().status(status).content(content);
        Some(SessionUpdate::ToolCallUpdate(ToolCallUpdate::new(self.call_id(message.tool_call_id.as_ref()?), fields)))
    }
}

/// What a person said. A client knows that already, unless it is loading the session.
pub(super) fn said(event: &Event) -> Option<SessionUpdate> {
    let UserMessage(message) = fresh(event)?;
    let chunk = || ContentChunk::new(message.text().into()).message_id(message.id.as_str());
    (message.source.kind == "user").then(|| SessionUpdate::UserMessageChunk(chunk()))
}

pub(super) async fn commands(agent: &Agent) -> SessionUpdate {
    let commands = command::list(&agent.ctx(), &agent.header().cwd).await;
    let commands = commands.iter().map(|command| {
        let input = AvailableCommandInput::Unstructured(UnstructuredCommandInput::new("arguments, if any"));
        AvailableCommand::new(&command.name, &command.description).input(input)
    });
    SessionUpdate::AvailableCommandsUpdate(AvailableCommandsUpdate::new(commands.collect()))
}

fn diff(path: &Path, old: Option<&str>, new: &str) -> ToolCallContent {
    Diff::new(path, new).old_text(old.filter(|old| !old.is_empty()).map(str::to_owned)).into()
}

fn entry(todo: Todo) -> PlanEntry {
    let status = match todo.status.as_str() {
        "completed" => PlanEntryStatus::Completed,
        "in_progress" => PlanEntryStatus::InProgress,
        _ => PlanEntryStatus::Pending,
    };
    PlanEntry::new(todo.content, PlanEntryPriority::Medium, status)
}

fn kind(tool: &str) -> ToolKind {
    match tool {
        "read" | "read_image" => ToolKind::Read,
        "edit" | "write" | "str_replace_editor" => ToolKind::Edit,
        "glob" | "grep" | "web_search" => ToolKind::Search,
        "bash" | "run_code" | "workflow" => ToolKind::Execute,
        "web_fetch" => ToolKind::Fetch,
        "todo_write" => ToolKind::Think,
        "exit_plan_mode" => ToolKind::SwitchMode,
        _ => ToolKind::Other,
    }
}
