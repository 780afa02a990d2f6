//! What an entered line does: the terminal's own slash commands, the plugins', and plain text.

use tokio::sync::oneshot;
use troupe_kernel::{Fault, describe};
use troupe_messages::agent::{Agents, Delivery};
use troupe_messages::command::{self, Command, Commands};
use troupe_messages::records::Cause;
use troupe_messages::session::{SessionError, Sessions};
use troupe_messages::subagent::Subagents;
use troupe_text::glimpse;

use crate::chat::{Chat, Input};
use crate::style::{Line, Tone};
use crate::tree::{Member, Survey, members};

const OWN: [(&str, &str); 9] = [
    ("agents", "Show the tree of agents, with their numbers"),
    ("cost", "Show the tokens and dollars of the whole tree"),
    ("exit", "Leave; work that is running goes on at --resume"),
    ("help", "List the commands and keys"),
    ("new", "Start a new session"),
    ("queue", "Send after this turn, not into it: /queue TEXT"),
    ("steer", "Send to any agent: /steer NUMBER TEXT"),
    ("stop", "Stop an agent and all below it: /stop NUMBER"),
    ("watch", "Follow an agent and talk to it: /watch NUMBER; /watch alone goes back"),
];

const KEYS: &str = "\
Enter sends, and steers an agent at work. Alt-Enter or Ctrl-J starts a new line.
Up, Down and Ctrl-R recall earlier lines. Tab completes a command.
Ctrl-C cancels the turn. Ctrl-D leaves.";

fn first_word(text: &str) -> (&str, &str) {
    text.split_once(char::is_whitespace).map_or((text, ""), |(word, rest)| (word, rest.trim()))
}

impl Chat {
    pub(crate) async fn list_commands(&mut self) {
        let mut commands = Vec::from(OWN.map(|(name, description)| (name.to_owned(), description.to_owned())));
        let registered = command::list(&self.root.ctx(), &self.root.header().cwd).await;
        commands.extend(registered.iter().map(|command| (command.name.clone(), glimpse(&command.description))));
        commands.sort_by(|one, other| one.0.cmp(&other.0));
        commands.dedup_by(|later, first| later.0 == first.0);
        self.screen.frame().commands = commands;
    }

    pub(crate) async fn enter(&mut self, line: String) -> Result<(), Fault> {
        self.list_commands().await;
        let (word, rest) = first_word(line.trim());
        // A line may begin with a path.
        let Some(name) = word.strip_prefix('/').filter(|name| !name.contains(['/', '.'])) else {
            return if word.is_empty() { Ok(()) } else { self.send(&self.watched(), Delivery::Steer, &line).await };
        };
        let name = name.to_lowercase();
        match name.as_str() {
            "exit" | "quit" => drop(self.input.send(Input::Quit)),
            "help" | "" => {
                let commands = self.screen.frame().commands.clone();
                let line = |(name, about)| Line::new(Tone::Accent, format!("/{name:<11} ")).and(Tone::Plain, about);
                self.screen.print(commands.into_iter().map(line).chain(Line::each(Tone::Faint, "", KEYS)));
            }
            "agents" | "cost" => {
                let (ctx, root, screen) = (self.ctx.clone(), self.root.clone(), self.screen.clone());
                self.ctx.detach(async move {
                    match Survey::take(&ctx, &root).await {
                        Ok(survey) if name == "cost" => screen.print(survey.cost()),
                        Ok(survey) => screen.print(survey.agents()),
                        Err(fault) => screen.say(Tone::Bad, &describe(&*fault)),
                    }
                });
            }
            "new" => self.start_over().await?,
            "queue" if rest.is_empty() => return Err("usage: /queue TEXT".into()),
            "queue" => self.send(&self.watched(), Delivery::Followup, rest).await?,
            "steer" => self.steer(rest).await?,
            "stop" => self.stop(rest).await?,
            "watch" => {
                let (number, member) = self.member(if rest.is_empty() { "0" } else { rest })?;
                self.screen.say(Tone::Strong, &format!("Watching #{number} ({})", glimpse(&member.label)));
                self.watch(number, member.child_id).await?;
            }
            _ => self.delegate(name, line).await?,
        }
        Ok(())
    }

    fn member(&self, number: &str) -> Result<(usize, Member), Fault> {
        let found = number
            .trim_start_matches('#')
            .parse()
            .ok()
            .and_then(|number| Some((number, members(&self.root).into_iter().nth(number)?)));
        found.ok_or_else(|| "name an agent by its number, which /agents shows".into())
    }

    async fn steer(&mut self, rest: &str) -> Result<(), Fault> {
        let (number, text) = first_word(rest);
        let (number, Member { child_id, .. }) = self.member(number)?;
        if text.is_empty() {
            return Err("usage: /steer NUMBER TEXT".into());
        }
        if self.ctx.await_service::<dyn Agents>().await?.get(&child_id).is_none()
            && let Err(SessionError::NotFound(_)) = self.ctx.service::<dyn Sessions>()?.header(&child_id).await
        {
            return Err(format!("agent #{number} has not started, so it cannot be steered yet").into());
        }
        self.send(&child_id, Delivery::Steer, text).await?;
        self.screen.say(Tone::Faint, &format!("· sent to #{number}"));
        Ok(())
    }

    async fn stop(&self, rest: &str) -> Result<(), Fault> {
        let (number, Member { child_id, parent_id, .. }) = self.member(rest)?;
        let agents = self.ctx.await_service::<dyn Agents>().await?;
        // Its parent knows of a child that is still in the queue; only the registry of one that a person woke.
        if let Some(parent) = parent_id.and_then(|parent| agents.get(&parent)) {
            self.ctx.await_service::<dyn Subagents>().await?.interrupt(&parent, &child_id, Cause::user());
        }
        agents.get(&child_id).inspect(|agent| agent.cancel(Cause::user()));
        self.screen.say(Tone::Faint, &format!("· told #{number} to stop"));
        Ok(())
    }

    /// Runs a plugin's command beside the loop, since one such as `/compact` takes long.
    async fn delegate(&mut self, name: String, line: String) -> Result<(), Fault> {
        if !self.screen.frame().commands.iter().any(|(known, _)| *known == name) {
            self.screen.say(Tone::Faint, &format!("· /{name} is none of /help's commands, so it is sent as it is"));
        }
        if self.root.ctx().entries::<Command>().named(&name).is_none() {
            return self.send(&self.watched(), Delivery::Steer, &line).await;
        }
        let commands = self.ctx.await_service::<dyn Commands>().await?;
        let agent = self.ctx.await_service::<dyn Agents>().await?.wake(&self.watched()).await?;
        if let Some((running, _)) = self.command.as_ref().filter(|(_, running)| !running.is_closed()) {
            return Err(format!("/{running} is still running; wait for it, or press Ctrl-C").into());
        }
        let ((running, cancelled), screen, input) = (oneshot::channel(), self.screen.clone(), self.input.clone());
        self.command = Some((name, running));
        self.ctx.detach(async move {
            let outcome = tokio::select! {
                outcome = commands.run(&agent, &line) => outcome,
                _ = cancelled => return,
            };
            match outcome.unwrap_or_else(|| Err("this agent does not have that command".into())) {
                Ok(text) => screen.say(Tone::Plain, &text),
                Err(fault) => screen.say(Tone::Bad, &describe(&*fault)),
            }
            let _ = input.send(Input::Done);
        });
        Ok(())
    }
}
