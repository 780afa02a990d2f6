//! Keeping one scope's tools in step with what a server offers.

use std::sync::Arc;

use tokio::sync::Mutex;
use troupe_kernel::{Cell, Ctx, Entry, Fault, Restart, Spec, State};
use troupe_messages::agent::Agent;
use troupe_messages::prompt::Section;
use troupe_text::plain;

use super::link::{Known, Line, Link};
use super::resources;
use super::tools::Listing;

/// A server in one scope: a row's, or a single agent's.
pub(super) struct Offer {
    pub(super) link: Arc<Link>,
    /// What is registered now, and the cell that owns that.
    shown: Mutex<Option<(Arc<Listing>, Cell)>>,
}

impl Offer {
    pub(super) fn new(link: Arc<Link>) -> Self {
        Self { link, shown: Mutex::default() }
    }

    /// Registers the latest listing through `ctx`, for a step of `agent` that is about to begin.
    pub(super) async fn renew(&self, ctx: &Ctx, agent: &Agent) {
        self.link.wait_briefly().await;
        let mut shown = self.shown.lock().await;
        let listing = self.link.line.listing();
        if listing.has_resources {
            resources::offer(agent);
        }
        if shown.as_ref().is_none_or(|(old, _)| !Arc::ptr_eq(old, &listing)) {
            if let Some((_, cell)) = &*shown {
                cell.stop().await;
            }
            let (line, tools) = (self.link.line.clone(), listing.clone());
            let spec = Spec::new(format!("mcp-tools:{}", line.name())).restart(Restart::Temporary);
            let owner = ctx.supervisor(spec, move |ctx| std::future::ready(register(&ctx, &line, &tools)));
            *shown = Some((listing, owner.cell().clone()));
        }
        if let Some((_, cell)) = &*shown {
            cell.wait_for(|status| status.state == State::Running).await;
        }
    }

    /// Takes the tools back.
    pub(super) async fn withdraw(&self) {
        let shown = self.shown.lock().await.take();
        if let Some((_, cell)) = shown {
            cell.stop().await;
        }
    }
}

fn register(ctx: &Ctx, line: &Arc<Line>, listing: &Listing) -> Result<(), Fault> {
    let mut first = None;
    // In an agent's own scope, the preset's restrictions would not apply by themselves.
    for tool in listing.tools(line).filter(|tool| ctx.scope().admits(tool)) {
        let name = tool.name().to_owned();
        match ctx.register(tool) {
            Ok(()) => _ = first.get_or_insert(name),
            Err(_) => tracing::warn!("MCP server `{}`: left out {name}, as that name is taken", plain(line.name())),
        }
    }
    if let (Some(text), Some(tool)) = (&listing.instructions, first) {
        let text = format!("The MCP server `{}` says this about its tools:\n{text}", line.name());
        ctx.register(Section::new(format!("mcp:{}", line.name()), 900, text).for_tool(tool))?;
    }
    // A row has made its server known already.
    let _ = ctx.register(Known(line.clone()));
    Ok(())
}
