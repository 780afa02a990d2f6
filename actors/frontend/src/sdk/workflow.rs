//! Running a workflow for the client.

use serde_json::json;
use troupe_messages::ids::SessionId;
use troupe_messages::workflow::{Report, Workflow, Workflows};

use super::error::{Code, Result};
use super::server::{Answer, Server};
use super::sessions::make;
use super::settings::Settings;
use super::turns::once_quiet;
use super::wire::Params;

pub(super) async fn run(server: &Server, mut params: Params) -> Result<Answer> {
    let workflows = server.ctx.service::<dyn Workflows>()?;
    let (id, name): (SessionId, Option<String>) = (params.required("sessionId")?, params.optional("name")?);
    let mut workflow = match params.optional::<String>("script")? {
        Some(script) => Workflow::new(name.as_deref().unwrap_or("workflow"), script),
        None => shipped(&*workflows, name.as_deref())?,
    };
    workflow.args = params.optional("args")?.unwrap_or_default();
    let wait = params.optional("wait")?.unwrap_or(true);
    let settings = Settings::take(server, &mut params).await?;
    params.finish()?;
    let agent = match server.open.contains(&id) {
        true => settings.apply(server, server.agent(&id).await?).await?,
        false => make(server, id, None, settings).await?,
    };
    let run = workflows.start(&agent, workflow).await?;
    if !wait {
        return Answer::of(json!({"runId": run}));
    }
    Ok(once_quiet(server, agent, move |state| Report::of(state, &run).map(|report| json!(report))))
}

fn shipped(workflows: &dyn Workflows, name: Option<&str>) -> Result<Workflow> {
    let shipped = workflows.shipped();
    shipped.iter().find(|workflow| Some(workflow.name.as_str()) == name).cloned().ok_or_else(|| {
        let names: Vec<_> = shipped.iter().map(|workflow| workflow.name.as_str()).collect();
        Code::InvalidParams.because(format!("give a `script`, or as `name` one of: {}", names.join(", ")))
    })
}
