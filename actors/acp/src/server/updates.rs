//! Log events as `session/update`s.

use std::path::{Path, PathBuf};

use agent_client_protocol::v1::schema::{
    AvailableCommand, AvailableCommandInput, AvailableCommandsUpdate, ContentChunk, Diff, Plan, PlanEntry,
    PlanEntryPriority, PlanEntryStatus, SessionInfoUpdate, SessionUpdate, ToolCall, ToolCallContent, ToolCallLocation,
    ToolCallStatus, ToolCallUpdate, ToolCallUpdateFields, ToolKind, UnstructuredCommandInput, UsageUpdate,
};
use serde_json::Value;
use troupe_client::transcript::{Entry, Part, Reply, Topic, Transcript, edits, headline};
use troupe_messages::agent::{Agent, WorkingDirectory};
use troupe_messages::command;
use troupe_messages::content::Block;
use troupe_messages::ids::{CallId, Seq, SessionId};
use troupe_messages::log::Event;
use troupe_messages::records::{AssistantChunk, RequestContext, ToolResult};
use troupe_messages::store::Title;
use troupe_messages::todo::{Todo, TodoStatus};
use troupe_text::glimpse;

/// What it takes to turn one agent's events into updates.
pub(super) struct View {
    /// The session that the client knows.
    pub(super) root: SessionId,
    /// The id and label of a subagent, whose calls are shown in its root's session.
    child: Option<(SessionId, String)>,
    cwd: PathBuf,
    window: Option<u64>,
    transcript: Transcript,
    /// Whether prompts are sent too. A client knows them already, unless it is loading the session.
    replaying: bool,
}

impl View {
    pub(super) fn of(agent: &Agent) -> Self {
        let label = || glimpse(&agent.options().label.unwrap_or_else(|| agent.id().to_string()));
        let window = agent.session().state().latest::<RequestContext>().and_then(|context| context.context_window);
        Self {
            root: agent.root().id().clone(),
            child: agent.parent().map(|_| (agent.id().clone(), label())),
            cwd: agent.cwd(),
            window,
            transcript: Transcript::default(),
            replaying: false,
        }
    }

    pub(super) fn is_root(&self) -> bool {
        self.child.is_none()
    }

    /// Call ids are unique only within a session.
    fn call_id(&self, id: &CallId) -> String {
        self.child.as_ref().map_or_else(|| id.to_string(), |(child, _)| format!("{child}/{id}"))
    }

    pub(super) fn call(&self, id: &CallId, tool: &str, arguments: &Value) -> ToolCall {
        let asker = self.child.as_ref().map(|(_, label)| format!("[{label}] ")).unwrap_or_default();
        let locations = arguments["file_path"].as_str().map(|path| ToolCallLocation::new(self.cwd.join(path)));
        let call = ToolCall::new(self.call_id(id), asker + &headline(tool, arguments)).kind(kind(tool));
        call.status(ToolCallStatus::InProgress).locations(locations.into_iter().collect()).raw_input(arguments.clone())
    }

    /// The change that a call to `edit` or `write` would make.
    pub(super) fn proposal(&self, arguments: &Value) -> Option<ToolCallContent> {
        let path = arguments["file_path"].as_str()?;
        let new = arguments["new_string"].as_str().or(arguments["content"].as_str())?;
        Some(diff(&self.cwd.join(path), arguments["old_string"].as_str(), new))
    }

    /// The updates that show a stored conversation.
    pub(super) fn replay(mut self, events: &[Event]) -> impl Iterator<Item = SessionUpdate> {
        self.replaying = true;
        events.iter().filter(|event| !event.is::<AssistantChunk>()).flat_map(move |event| self.updates(event))
    }

    pub(super) fn updates(&mut self, event: &Event) -> Vec<SessionUpdate> {
        if let Some(WorkingDirectory { cwd, .. }) = event.parse() {
            self.cwd = cwd;
        } else if let Some(RequestContext { context_window, .. }) = event.parse() {
            self.window = context_window;
        } else if let Some(Title { title, .. }) = event.parse().filter(|_| self.is_root()) {
            return vec![SessionUpdate::SessionInfoUpdate(SessionInfoUpdate::new().title(title))];
        }
        let update = match self.transcript.apply(event) {
            Some(Entry::Call(call)) => SessionUpdate::ToolCall(self.call(&call.id, &call.name, &call.arguments)),
            Some(Entry::Result { result, .. }) => return Vec::from_iter(self.result(&result)),
            // Of a subagent, only the calls are shown.
            _ if !self.is_root() => return Vec::new(),
            Some(Entry::Input(message)) if self.replaying && message.source.kind == "user" => {
                SessionUpdate::UserMessageChunk(
                    ContentChunk::new(message.text().into()).message_id(message.id.as_str()),
                )
            }
            Some(Entry::Delta { reply, part, text }) => chunk(reply, part, text),
            Some(Entry::Reply(reply)) => return self.reply(&reply),
            Some(Entry::Todos(todos)) => SessionUpdate::Plan(Plan::new(todos.into_iter().map(entry).collect())),
            Some(Entry::Note(note)) if note.topic != Topic::History => {
                chunk(event.seq, Part::Reasoning, note.text + "\n")
            }
            _ => return Vec::new(),
        };
        vec![update]
    }

    fn reply(&self, reply: &Reply) -> Vec<SessionUpdate> {
        let unsent = reply.message.content.iter().filter(|_| !reply.streamed).filter_map(|block| match block {
            Block::Text { text } => Some(chunk(reply.id, Part::Text, text.clone())),
            Block::Reasoning { text } => Some(chunk(reply.id, Part::Reasoning, text.clone())),
            _ => None,
        });
        let usage = reply.usage.zip(self.window).map(|(usage, window)| UsageUpdate::new(usage.total_tokens, window));
        unsent.chain(usage.map(SessionUpdate::UsageUpdate)).collect()
    }

    fn result(&self, result: &ToolResult) -> Option<SessionUpdate> {
        let message = &result.message;
        let status = if message.is_error == Some(true) { ToolCallStatus::Failed } else { ToolCallStatus::Completed };
        let edits = edits(result);
        let diffs = edits.iter().map(|edit| diff(&edit.path, edit.old_text.as_deref(), &edit.new_text));
        let content: Vec<_> = diffs.chain(edits.is_empty().then(|| message.text().into())).collect();
        let fields = ToolCallUpdateFields::new().status(status).content(content);
        Some(SessionUpdate::ToolCallUpdate(ToolCallUpdate::new(self.call_id(message.tool_call_id.as_ref()?), fields)))
    }
}

/// A piece of the message that began at event `first`.
fn chunk(first: Seq, part: Part, text: String) -> SessionUpdate {
    let chunk = ContentChunk::new(text.into()).message_id(format!("event-{first}").as_str());
    match part {
        Part::Text => SessionUpdate::AgentMessageChunk(chunk),
        Part::Reasoning => SessionUpdate::AgentThoughtChunk(chunk),
    }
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
    let status = match todo.status {
        TodoStatus::Pending => PlanEntryStatus::Pending,
        TodoStatus::InProgress => PlanEntryStatus::InProgress,
        TodoStatus::Completed => PlanEntryStatus::Completed,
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
