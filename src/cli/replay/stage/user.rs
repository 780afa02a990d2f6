//! The user's part: prompts, settings, commands, approvals and answers, each at its recorded place.

use std::sync::Arc;
use std::time::Duration;

use troupe::Fault;
use troupe::messages::agent::{Agent, Agents, NewAgent, Resume};
use troupe::messages::command::Commands;
use troupe::messages::log::Draft;
use troupe::messages::policy::{Answer, ApprovalRequest, Mode, QuestionRequest};
use troupe::messages::workflow::Workflows;

use super::{STALL, Stage};
use crate::cli::replay::progress::Progress;
use crate::cli::replay::script::{Action, Kind};

impl Stage {
    /// Plays the user's part, until the runs differ or both have ended.
    pub(in crate::cli::replay) async fn play(&self, ceiling: Option<Mode>) -> anyhow::Result<()> {
        self.listen(ceiling)?;
        let (agents, mut changed) = (self.0.ctx.service::<dyn Agents>()?, self.0.changed.subscribe());
        let new = self.read(|progress| {
            let mut new = NewAgent::new(progress.scripts[0].header.id.clone(), &self.0.workspace);
            new.options = progress.scripts[0].options.clone();
            new
        });
        let mut root = agents.create(new).await?;
        let (mut _loaded, mut continued) = (root.pin(), None);
        loop {
            changed.mark_unchanged();
            let cut_short = |progress: &Progress| progress.scripts.iter().any(|script| script.cut_short);
            if self.read(|progress| progress.difference.is_some() || (progress.is_complete() && cut_short(progress))) {
                return Ok(());
            }
            if self.act(&root).await.map_err(anyhow::Error::from_boxed)? {
                continue;
            }
            tokio::select! {
                biased;
                _ = changed.changed() => continue,
                () = root.quiet() => self.catch_up(&root).await.map_err(anyhow::Error::from_boxed)?,
            }
            let (horizon, awaits_message) = self.read(|it| (it.scripts[0].horizon(), !it.has_its_input(root.id())));
            if changed.has_changed()?
                || (awaits_message && tokio::time::timeout(STALL, changed.changed()).await.is_ok())
            {
                continue;
            }
            // A step without input: the recorded session was continued after an error or a crash.
            if matches!(self.next(&root), Some(Kind::Step)) && continued.replace(horizon) != Some(horizon) {
                root = agents.resume(root.id(), Resume::Continue, Vec::new()).await?;
                _loaded = root.pin();
                continue;
            }
            self.change(Progress::conclude);
            return Ok(());
        }
    }

    /// Does the next thing that came from outside, if it is due.
    async fn act(&self, root: &Agent) -> Result<bool, Fault> {
        let due = self.read(|progress| {
            let script = &progress.scripts[0];
            let first_arrival = script.arrivals.front().map_or(u64::MAX, |(seq, _)| *seq);
            let due = script.actions.front().filter(|(seq, _)| *seq < script.horizon().min(first_arrival));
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
                self.0.ctx.service::<dyn Commands>()?.run(root, &live(&line)).await;
            }
            Some(Action::Run(mut workflow)) => {
                workflow.args = serde_json::from_str(&live(&workflow.args.to_string()))?;
                workflow.script = live(&workflow.script);
                self.0.ctx.service::<dyn Workflows>()?.start(root, workflow).await?;
            }
        }
        self.change(|progress| drop(progress.scripts[0].actions.pop_front()));
        Ok(true)
    }

    pub(super) fn answer_asks(&self) {
        let ctx = &self.0.ctx;
        let stage = self.clone();
        ctx.on_serial(move |asked: Arc<ApprovalRequest>| {
            let recorded = |it: &Progress| it.script(asked.call.agent.id())?.approvals.get(&asked.call.id).copied();
            std::future::ready(Ok(stage.read(recorded)))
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
