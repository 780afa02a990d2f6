//! `todo_write`: a list that the model keeps for itself and the user, and that outlives a summary.

use std::collections::HashSet;

use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Fault, Plugin};
use troupe_messages::agent::Agent;
use troupe_messages::compaction::Restore;
use troupe_messages::todo::{Todo, TodoStatus, Todos};
use troupe_messages::tools::{Call, Effects, Tool, ToolError};

/// The list comes back whole after each summary, so it must stay small beside any window.
const MAX_BYTES: usize = 64 << 10;

/// Gives the model `todo_write`.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct ToolTodo {
    /// Whether several items may be in progress at once. Default: true.
    allow_parallel_in_progress: Option<bool>,
}

impl Plugin for ToolTodo {
    const NAME: &'static str = "tool-todo";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let most_in_progress = if self.allow_parallel_in_progress == Some(false) { 1 } else { usize::MAX };
        let about = "Replace your todo list. Keep one for work of several steps, and update it as you go.";
        let tool = Tool::new("todo_write", about, move |list, call| write(list, call, most_in_progress));
        ctx.register(tool.effects(Effects::Repeatable))?;
        Ok(ctx.register(Restore::text("todos", recall))?)
    }
}

async fn write(list: Todos, call: Call, most_in_progress: usize) -> Result<String, ToolError> {
    let count = |status| list.todos.iter().filter(|todo| todo.status == status).count();
    let [pending, in_progress, completed] =
        [TodoStatus::Pending, TodoStatus::InProgress, TodoStatus::Completed].map(count);
    let contents = || list.todos.iter().map(|todo| todo.content.trim());
    let problem = if contents().any(str::is_empty) {
        "an item has no content"
    } else if contents().collect::<HashSet<_>>().len() < list.todos.len() {
        "two items have the same content"
    } else if in_progress > most_in_progress {
        "only one item may be in_progress"
    } else if contents().map(str::len).sum::<usize>() > MAX_BYTES {
        "the list is larger than 64 KiB; keep details in a file"
    } else {
        call.agent.session().append(list).await?;
        return Ok(format!("Updated todo list: {pending} pending, {in_progress} in progress, {completed} completed."));
    };
    Err(ToolError::invalid(problem))
}

fn recall(agent: &Agent) -> Option<String> {
    let Todos { todos, .. } = agent.session().state().latest()?;
    let line = |todo: &Todo| match todo.status {
        TodoStatus::Pending => format!("\n- [pending] {}", todo.content),
        TodoStatus::InProgress => format!("\n- [in_progress] {}", todo.content),
        TodoStatus::Completed => format!("\n- [completed] {}", todo.content),
    };
    (!todos.is_empty()).then(|| format!("Your todo list now:{}", todos.iter().map(line).collect::<String>()))
}
