//! The user's part: prompts, settings, commands, approvals and answers, each at its recorded place.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use troupe::Fault;
use troupe::messages::agent::{Agent, Agents, NewAgent, Resume};
use troupe::messages::command::Commands;
use troupe::messages::log::Draft;
use troupe::messages::policy::{Answer, ApprovalRequest, Mode, QuestionRequest};
use troupe::messages::workflow::Workflows;

use super::{Player, STALL};
use crate::cli::replay::progress::Progress;
use crate::cli::replay::recording::{Action, Kind};
use crate::cli::replay::tracker::Update;

impl Player {
    /// Plays the user's part, until the runs differ or both have ended.
    pub(in crate::cli::replay) async fn play(&self, workspace: &Path, ceiling: Option<Mode>) -> anyhow::Result<()> {
        self.listen(ceiling)?;
        let agents = self.ctx.service::<dyn Agents>()?;
        let mut changed = self.progress.clone();
        let new = self.read(|progress| {
            let mut new = NewAgent::new(progress.recordings[0].header.id.clone(), workspace);
            new.options = progress.recordings[0].options.clone();
            new
        });
        let mut root = agents.create(new).await?;
        let mut _loaded = root.pin();
        let mut continued = None;
        loop {
            changed.mark_unchanged();
            let cut_short = |progress: &Progress| progress.recordings.iter().any(|recording| recording.cut_short);
            if self.read(|progress| progress.difference.is_some() || (progress.is_complete() && cut_short(progress))) {
                return Ok(());
            }
            if self.perform_due_action(&root).await.map_err(anyhow::Error::from_boxed)? {
                continue;
            }
            tokio::select! {
                biased;
                result = changed.changed() => { result.context("the replay has lost its place")?; continue; }
                () = root.quiet() => self.catch_up(&root).await.map_err(anyhow::Error::from_boxed)?,
            }
            let next_point_seq = self.read(|progress| progress.recordings[0].next_point_seq());
            let awaits_message = self.read(|progress| !progress.has_its_input(root.id()));
            if changed.has_changed()?
                || (awaits_message && tokio::time::timeout(STALL, changed.changed()).await.is_ok())
            {
                continue;
            }
            // A step without input: the recorded session was continued after an error or a crash.
            if matches!(self.next(&root), Some(Kind::Step)) && continued.replace(next_point_seq) != Some(next_point_seq)
            {
                root = agents.resume(root.id(), Resume::Continue, Vec::new()).await?;
                _loaded = root.pin();
                continue;
            }
            self.tracker.tell(Update::Conclude);
            return Ok(self.tracker.ask(Update::Flush).await?);
        }
    }

    /// Does the next thing that came from outside, if it is due.
    async fn perform_due_action(&self, root: &Agent) -> Result<bool, Fault> {
        let due = self.read(|progress| {
            let recording = &progress.recordings[0];
            let first_arrival = recording.arrivals.front().map_or(u64::MAX, |(seq, _)| *seq);
            let due = recording.actions.front().filter(|(seq, _)| *seq < recording.next_point_seq().min(first_arrival));
            due.map(|(_, action)| action.clone())
        });
        let live = |text: &str| self.read(|progress| progress.names.to_live(text));
        match due {
            None => return Ok(false),
            Some(Action::Send(delivery, message)) => drop(root.send(delivery, self.to_live(&message)).await?),
            Some(Action::Setting(event)) => {
                let data: serde_json::Value = serde_json::from_str(&live(event.data.get()))?;
                let mut setting = Draft::raw(event.kind, &data);
                setting.ignorable = event.ignorable;
                root.session().append(setting).await?;
            }
            Some(Action::Command(line)) => {
                // A turn's end is in the log a moment before the agent counts as idle, which has no event.
                while root.is_running() && root.session().state().open.is_none() {
                    tokio::time::sleep(Duration::from_millis(1)).await;
                }
                self.ctx.service::<dyn Commands>()?.run(root, &live(&line)).await;
            }
            Some(Action::Run(mut workflow)) => {
                workflow.args = serde_json::from_str(&live(&workflow.args.to_string()))?;
                workflow.script = live(&workflow.script);
                self.ctx.service::<dyn Workflows>()?.start(root, workflow).await?;
            }
        }
        self.tracker.tell(Update::ActionDone);
        self.tracker.ask(Update::Flush).await?;
        Ok(true)
    }

    pub(super) fn answer_asks(&self) {
        let ctx = &self.ctx;
        let player = self.clone();
        ctx.on_serial(move |asked: Arc<ApprovalRequest>| {
            let recorded = |it: &Progress| it.recording(asked.call.agent.id())?.approvals.get(&asked.call.id).copied();
            std::future::ready(Ok(player.read(recorded)))
        });
        // Calls whose question was declined are not run, so what is asked here was agreed to.
        ctx.on_serial(|asked: Arc<QuestionRequest>| async move {
            let agree = asked.questions.iter().map(|question| {
                Answer::new(&question.id, question.options.iter().take(1).map(|choice| choice.label.clone()).collect())
            });
            Ok(Some(agree.collect()))
        });
    }
}
