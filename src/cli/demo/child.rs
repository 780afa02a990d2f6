//! One child process of the demo: the headless front end, cut off from the user's own home and keys.

use anyhow::Context;
use troupe::Troupe;
use troupe::kernel::Cell;
use troupe::messages::agent::Agents;

use super::super::{Launch, boot, print};
use super::folder::Folder;
use super::model::{Gates, Model};

/// What the child prints when it is ready to be killed.
pub(super) const READY_TO_KILL: &str = "kill me now";
/// How many agents work at once.
const AT_ONCE: usize = 16;

pub(super) async fn run(launch: &Launch, folder: Folder, arguments: Vec<String>) -> anyhow::Result<u8> {
    let gates = arguments.first().is_some_and(|word| word == "--workflow").then(Gates::default);
    let inherited = ["PATH", "TERM"].into_iter().filter_map(|name| Some((name, std::env::var(name).ok()?)));
    let troupe = inherited
        .fold(Troupe::builder().env_clear(), |builder, (name, value)| builder.env(name, value))
        .profile("headless")
        .home(folder.home())
        .workspace(folder.project())
        .patch(format!("- {{id: workflow-ptc, config: {{maxConcurrentAgents: {AT_ONCE}}}}}"))
        .adapter("scripted", Model::new(&folder, gates.clone())?)
        .model("scripted/demo")
        .start()
        .await?;
    let code = tokio::select! {
        code = boot::serve(launch, &troupe, arguments) => code,
        Err(error) = inject_faults(&troupe, gates) => Err(error),
    };
    troupe.shutdown().await;
    code
}

async fn inject_faults(troupe: &Troupe, gates: Option<Gates>) -> anyhow::Result<()> {
    let Some(gates) = gates else { return Ok(()) };
    gates.crash.holding(1).await;
    let id = gates.victim.get().context("no agent was caught")?;
    let victim = troupe.service::<dyn Agents>().await?.get(id).context("the caught agent is gone")?;
    let siblings = victim.ctx().cell().parent().iter().flat_map(Cell::children).collect::<Vec<_>>();
    let driver = siblings.iter().find(|cell| cell.name() == "driver").context("the agent has no driver")?;
    driver.crash("the demo crashed it on purpose");
    driver.wait_for(|status| status.restarts > 0).await;
    gates.crash.release();

    gates.kill.holding(AT_ONCE).await;
    print(format_args!("{READY_TO_KILL}\n"))
}
