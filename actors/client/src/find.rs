//! Finding stored sessions.

use std::collections::HashSet;
use std::path::Path;

use troupe_messages::ids::SessionId;
use troupe_messages::log::Header;
use troupe_messages::session::Query;

use crate::{Client, Error, Result};

impl Client {
    /// The session at the top of the tree that `header` is in.
    pub async fn root_of(&self, mut header: Header) -> Result<Header> {
        let sessions = self.sessions().await?;
        // Bounded by the depth, so that damaged headers that name each other cannot loop.
        for _ in 0..header.delegation_depth {
            let Some(owner) = header.owner() else { break };
            header = sessions.header(owner).await?;
        }
        Ok(header)
    }

    /// The newest session of a workspace.
    pub async fn newest(&self, workspace: &Path) -> Result<SessionId> {
        let mut query = Query::default();
        query.cwd = Some(workspace.to_owned());
        query.limit = Some(1);
        let newest = self.sessions().await?.list(query).await?.pop();
        let none = || format!("{} has no session yet; `troupe sessions list` shows the others", workspace.display());
        newest.map(|summary| summary.header.id).ok_or_else(|| Error::refused(none()))
    }

    /// The roots of the trees that have unfinished work anywhere in them, newest first.
    pub async fn unfinished_roots(&self, workspace: Option<&Path>) -> Result<Vec<SessionId>> {
        let mut query = Query::default();
        query.children = true;
        query.unfinished = true;
        let unfinished = self.sessions().await?.list(query).await?;
        let mut roots = Vec::new();
        let mut seen = HashSet::new();
        // dsh may still be running its own sessions. A child's workspace need not be its root's.
        for summary in unfinished.into_iter().filter(|summary| !summary.foreign) {
            let Ok(root) = self.root_of(summary.header).await else { continue };
            if workspace.is_none_or(|workspace| root.cwd == workspace) && seen.insert(root.id.clone()) {
                roots.push(root.id);
            }
        }
        Ok(roots)
    }
}
