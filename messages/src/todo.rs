//! The list of tasks that a model keeps for itself and the user.
#![expect(missing_docs, reason = "a doc comment would become part of the schema that the model is sent")]

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::log::Record;

/// The agent's list of todos, from here on.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Todos {
    /// The whole list.
    pub todos: Vec<Todo>,
}

impl Record for Todos {
    const TYPE: &'static str = "todo/write";
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Todo {
    pub content: String,
    pub status: TodoStatus,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum TodoStatus {
    Pending,
    InProgress,
    Completed,
}
