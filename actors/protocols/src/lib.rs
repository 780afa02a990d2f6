//! MCP servers, Claude Code's hooks, skills, and the trust that a project's own need before they run.

mod hooks;
mod mcp;
mod project;
mod skills;
mod trust;

use troupe_kernel::Definition;

#[doc(hidden)]
pub use self::trust::TrustStore;

/// The plugins of this family, for a profile's catalogue.
pub fn plugins() -> Vec<Definition> {
    vec![
        Definition::of::<trust::FolderTrust>(),
        Definition::of::<mcp::McpServers>(),
        Definition::of::<mcp::McpClient>(),
        Definition::of::<mcp::McpResources>(),
        Definition::of::<hooks::ClaudeCodeHooks>(),
        Definition::of::<skills::SkillRegistry>(),
        Definition::of::<skills::SkillFolders>(),
        Definition::of::<skills::SkillTool>(),
    ]
}
