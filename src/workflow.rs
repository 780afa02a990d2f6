//! Running a workflow script under an agent.

use troupe_messages::records::Ending;
use troupe_messages::workflow::{Report, RunStart, Workflow, Workflows};

use crate::{AgentRef, Error, Result};

impl AgentRef {
    /// Runs a workflow script whose agents are this one's children, within its budget, and waits for the end.
    /// A run that fails, or all of whose agents do, is an [`Error::Workflow`].
    pub async fn run_workflow(&self, workflow: Workflow) -> Result<Report> {
        let engine = self.troupe.service::<dyn Workflows>().await?;
        let agent = self.load().await?;
        let _loaded = agent.pin();
        let run = engine.start(&agent, workflow).await?;
        self.settled(|state| verdict(Report::of(state, &run))).await?
    }

    /// Waits likewise for its latest run, as after [`continue_from`](crate::AgentBuilder::continue_from).
    pub async fn workflow_report(&self) -> Result<Report> {
        self.settled(|state| match state.own::<RunStart>().next_back() {
            Some(start) => verdict(Report::of(state, &start.run_id)),
            None => Err(Error::NoResult("it has run no workflow".to_owned())),
        })
        .await?
    }
}

fn verdict(report: Option<Report>) -> Result<Report> {
    match report {
        Some(report) if report.succeeded() => Ok(report),
        Some(report) => Err(Error::Workflow(Box::new(report))),
        None => Err(Error::Unfinished { ending: Ending::Interrupted, text: String::new() }),
    }
}
