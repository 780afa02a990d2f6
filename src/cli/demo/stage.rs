//! One act of the demo: the headless front end, cut off from the user's own home and keys.

use std::path::PathBuf;

use anyhow::Context;
use troupe::Troupe;
use troupe::kernel::Cell;
use troupe::messages::agent::Agents;

use super::super::{Launch, boot, print};
use super::model::{Model, Traps};

/// What an act prints when it is ready to be killed.
pub(super) const CUE: &str = "kill me now";
/// How many agents work at once.
const AT_ONCE: usize = 16;

/// The demo's temporary folder.
#[derive(Clone)]
pub(super) struct Set(pub(super) PathBuf);

impl Set {
    pub(super) fn project(&self) -> PathBuf {
        self.0.join("project")
    }

    pub(super) fn home(&self) -> PathBuf {
        self.0.join("home")
    }

    /// The model's record of each reply that it began or finished.
    pub(super) fn replies(&self) -> PathBuf {
        self.0.join("replies")
    }
}

pub(super) async fn play(launch: &Launch, set: Set, arguments: Vec<String>) -> anyhow::Result<u8> {
    let traps = arguments.first().is_some_and(|word| word == "--workflow").then(Traps::default);
    let inherited = ["PATH", "TERM"].into_iter().filter_map(|name| Some((name, std::env::var(name).ok()?)));
    let troupe = inherited
        .fold(Troupe::builder().env_clear(), |builder, (name, value)| builder.env(name, value))
        .profile("headless")
        .home(set.home())
        .workspace(set.project())
        .patch(format!("- {{id: workflow-ptc, config: {{maxConcurrentAgents: {AT_ONCE}}}}}"))
        .adapter("scripted", Model::new(&set, traps.clone())?)
        .model("scripted/demo")
        .start()
        .await?;
    let code = tokio::select! {
        code = boot::serve(launch, &troupe, arguments) => code,
        Err(error) = sabotage(&troupe, traps) => Err(error),
    };
    troupe.shutdown().await;
    code
}

async fn sabotage(troupe: &Troupe, traps: Option<Traps>) -> anyhow::Result<()> {
    let Some(traps) = traps else { return Ok(()) };
    traps.crash.holding(1).await;
    let id = traps.victim.get().context("no agent was caught")?;
    let victim = troupe.service::<dyn Agents>().await?.get(id).context("the caught agent is gone")?;
    let siblings = victim.ctx().cell().parent().iter().flat_map(Cell::children).collect::<Vec<_>>();
    let driver = siblings.iter().find(|cell| cell.name() == "driver").context("the agent has no driver")?;
    driver.crash("the demo crashed it on purpose");
    driver.wait_for(|status| status.restarts > 0).await;
    traps.crash.release();

    traps.kill.holding(AT_ONCE).await;
    print(format_args!("{CUE}\n"))
}
