//! The plugins that a profile can name.

use troupe_kernel::Definition;

/// Whether no family was left out by a cargo feature.
pub(crate) const COMPLETE: bool = cfg!(all(
    feature = "acp",
    feature = "extension",
    feature = "frontend",
    feature = "protocols",
    feature = "telemetry",
    feature = "terminal",
    feature = "toolbox",
    feature = "web",
    feature = "workflow",
));

/// The plugins that a user may name, and that a default build leaves out.
pub(crate) const CLUSTER_ONLY: [&str; 2] = ["remote", "session-persistence-postgres"];

pub(crate) fn plugins() -> Vec<Definition> {
    [
        troupe_session::plugins(),
        troupe_llm::plugins(),
        troupe_agent::plugins(),
        troupe_context::plugins(),
        #[cfg(feature = "exec")]
        troupe_exec::plugins(),
        #[cfg(feature = "files")]
        troupe_files::plugins(),
        #[cfg(feature = "orchestration")]
        troupe_orchestration::plugins(),
        #[cfg(feature = "workflow")]
        troupe_workflow::plugins(),
        #[cfg(feature = "frontend")]
        troupe_frontend::plugins(),
        #[cfg(feature = "acp")]
        troupe_acp::plugins(),
        #[cfg(feature = "extension")]
        troupe_extension::plugins(),
        #[cfg(feature = "protocols")]
        troupe_protocols::plugins(),
        #[cfg(feature = "telemetry")]
        troupe_telemetry::plugins(),
        #[cfg(feature = "terminal")]
        troupe_terminal::plugins(),
        #[cfg(feature = "toolbox")]
        troupe_toolbox::plugins(),
        #[cfg(feature = "web")]
        troupe_web::plugins(),
        #[cfg(feature = "postgres")]
        troupe_postgres::plugins(),
        #[cfg(feature = "remote")]
        troupe_remote::plugins(),
        #[cfg(feature = "cluster")]
        troupe_cluster::plugins(),
    ]
    .concat()
}
