//! The `lsp` tool.

use std::num::{NonZeroU64, NonZeroUsize};
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Fault, Plugin};
use troupe_messages::lsp::{Diagnostic, Findings, Location, Lsp, Position, Query};
use troupe_messages::tools::{Call, Effects, Tool, ToolError};

use crate::{clip, unless_cancelled};

/// Gives the model `lsp`.
#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub(crate) struct ToolLsp {
    /// The most places or problems in one result.
    max_locations: NonZeroUsize,
    /// The most characters in one result.
    max_result_chars: NonZeroUsize,
    /// How long a question may take, with its wait and the server's start.
    timeout_ms: NonZeroU64,
}

impl Default for ToolLsp {
    fn default() -> Self {
        Self { max_locations: nonzero!(100), max_result_chars: nonzero!(16_000), timeout_ms: nonzero!(60_000) }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
enum Operation {
    GoToDefinition,
    FindReferences,
    GoToImplementation,
    Hover,
    Diagnostics,
}

#[derive(Deserialize, JsonSchema)]
struct Arguments {
    operation: Operation,
    file_path: String,
    /// From 1. Required except for diagnostics.
    line: Option<u32>,
    /// From 1, in UTF-16 code units. Required except for diagnostics.
    character: Option<u32>,
}

impl Plugin for ToolLsp {
    const NAME: &'static str = "tool-lsp";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let about =
            "Ask a language server about the symbol at a place in a file, or for the file's errors and warnings.";
        let tool = Tool::new("lsp", about, move |arguments, call| self.ask(arguments, call));
        Ok(ctx.register(tool.effects(Effects::None).parallel().timeout(Duration::from_millis(self.timeout_ms.get())))?)
    }
}

impl ToolLsp {
    async fn ask(self, arguments: Arguments, call: Call) -> Result<String, ToolError> {
        let at = arguments.line.zip(arguments.character).map(|(line, character)| Position::new(line, character));
        let at = at.ok_or_else(|| ToolError::invalid("this operation needs `line` and `character`"));
        let query = match arguments.operation {
            Operation::GoToDefinition => Query::Definition(at?),
            Operation::FindReferences => Query::References(at?),
            Operation::GoToImplementation => Query::Implementation(at?),
            Operation::Hover => Query::Hover(at?),
            Operation::Diagnostics => Query::Diagnostics,
        };
        let missing =
            |_| ToolError::new("LSP_UNAVAILABLE", "no language server is set up; the user must enable lsp-stdio");
        let lsp = call.ctx.await_service::<dyn Lsp>().await.map_err(missing)?;
        let findings = unless_cancelled(&call.cancel, lsp.query(&call, arguments.file_path.into(), query)).await?;

        let cwd = call.agent.cwd();
        let place = |Location { path, position: at, .. }| {
            format!("{}:{}:{}", path.strip_prefix(&cwd).unwrap_or(&path).display(), at.line, at.character)
        };
        let problem = |Diagnostic { position: at, severity, message, .. }| {
            format!("{}:{} {severity}: {message}", at.line, at.character)
        };
        let mut text = match findings {
            Findings::Locations(places) if !places.is_empty() => self.list(places.into_iter().map(place)),
            Findings::Diagnostics(problems) if problems.is_empty() => "The server found no problems.".to_owned(),
            Findings::Diagnostics(problems) => self.list(problems.into_iter().map(problem)),
            Findings::Text(text) if !text.is_empty() => text,
            _ => "The server found nothing there. Is the position on a symbol?".to_owned(),
        };
        if clip(&mut text, self.max_result_chars.get()) {
            text += "\n[The rest is left out]";
        }
        Ok(text)
    }

    fn list(self, lines: impl ExactSizeIterator<Item = String>) -> String {
        let more = lines.len().saturating_sub(self.max_locations.get());
        let note = (more > 0).then(|| format!("[{more} more are left out]"));
        lines.take(self.max_locations.get()).chain(note).collect::<Vec<_>>().join("\n")
    }
}
