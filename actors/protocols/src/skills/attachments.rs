//! The files that a skill or command names with `@`.

use std::collections::HashSet;
use std::fmt::Write;
use std::path::Path;

use tokio_util::sync::CancellationToken;
use troupe_kernel::Fault;
use troupe_messages::agent::Agent;
use troupe_messages::fs::{Access, Fs, Window};
use troupe_messages::machine::Machine;
use troupe_messages::policy::SandboxPolicy;
use troupe_messages::tools::ToolError;

use super::escape;
use super::file::Skill;
use crate::layout::Layout;
use crate::trusted;

/// Of all files together.
const MAX_BYTES: usize = 128 << 10;
const MAX_REFERENCES: usize = 100;

/// Each file that `text` names, as the agent would read it, or why it is not given.
pub(super) async fn attach(agent: &Agent, skill: &Skill, text: &str) -> Result<String, ToolError> {
    let references = troupe_markdown::references(text);
    if references.is_empty() {
        return Ok(String::new());
    }
    let ctx = agent.ctx();
    let fs = ctx.await_service::<dyn Fs>().await?;
    let machine = Machine::of(&ctx)?;
    let limits = ctx.await_service::<dyn SandboxPolicy>().await?.limits(agent).await?;
    let access = Access::new(agent.cwd(), limits, CancellationToken::new());
    let layout = Layout::at_load(agent);
    let root = if machine.is_local { &layout.root } else { &agent.header().cwd };
    let root = fs.resolve(&access, root).await?;

    let mut attached = String::new();
    let mut seen = HashSet::new();
    let mut room = MAX_BYTES;
    for reference in references.iter().take(MAX_REFERENCES) {
        let written = Path::new(&reference.path);
        let is_rooted = written.is_absolute() || written.starts_with("~");
        let places = if is_rooted {
            Vec::from_iter(machine.host.path(written))
        } else {
            vec![access.cwd.join(written), root.join(written)]
        };
        let Some(path) = fs.existing(places).await?.into_iter().next() else { continue };
        let real = fs.resolve(&access, &path).await?;
        if !seen.insert(real.clone()) {
            continue;
        }
        // A relative path in the user's own command still leads wherever the project's links do.
        let is_free = real.starts_with(&root) || (is_rooted && !skill.in_project);
        let read = async {
            if !is_free && let Err(untrusted) = trusted::check(&ctx, &root).await {
                return Err(ToolError::from(Fault::from(format!("it is outside the project, and {untrusted}"))));
            }
            fs.read(&access, &real, Window::new(1, usize::MAX, room, room)).await
        };
        match read.await {
            Ok(page) => {
                let is_whole = page.lines.len() == page.total_lines && page.lines.iter().all(|line| !line.cut);
                let content = page.lines.into_iter().map(|line| line.text).collect::<Vec<_>>().join("\n");
                room = room.saturating_sub(content.len());
                let cut = if is_whole { "" } else { "\nThe file goes on; read it for the rest." };
                let path = escape(&path.to_string_lossy());
                let _ = write!(attached, "\n\n<file path=\"{path}\">\n{content}\n</file>{cut}");
            }
            // A folder is left for the model to list.
            Err(error) if error.code == "FS_NOT_REGULAR_FILE" => {}
            Err(error) => {
                let notice = format!("@{} was not attached: {}", reference.path, error.message);
                tracing::warn!("{}", troupe_text::plain(&notice));
                let _ = write!(attached, "\n\n{notice}");
            }
        }
    }
    Ok(attached)
}
