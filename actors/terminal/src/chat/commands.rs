//! What an entered line does: the terminal's own slash commands, the plugins', and plain text.

use tokio::sync::oneshot;
use troupe_client::Member;
use troupe_kernel::{Fault, describe};
use troupe_messages::agent::Delivery;
use troupe_messages::command::{self, Command, Commands, Listed};
use troupe_messages::session::SessionError;
use troupe_text::glimpse;

use super::Chat;
use crate::style::{Line, Tone};
use crate::tree::{self, Numbered};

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

/// A plugin's command, which runs beside the loop, since one such as `/compact` takes long. Dropping this stops it.
pub(super) struct RunningCommand {
    pub(super) name: String,
    result: oneshot::Receiver<Result<String, Fault>>,
}

impl RunningCommand {
    /// Waits for the command, if one runs.
    pub(super) async fn finished(command: &mut Option<Self>) -> Option<Result<String, Fault>> {
        let result = (&mut command.as_mut()?.result).await;
        Some(result.unwrap_or_else(|_| Err("the command crashed".into())))
    }
}

impl Chat {
    pub(super) async fn list_commands(&mut self) {
        let mut commands = Vec::from(OWN.map(|(name, description)| Listed::new(name, description)));
        let registered = command::list(&self.root.ctx(), &self.root.header().cwd).await;
        commands.extend(registered.iter().map(|command| Listed::new(&command.name, glimpse(&command.description))));
        commands.sort_by(|one, other| one.name.cmp(&other.name));
        commands.dedup_by(|later, first| later.name == first.name);
        self.commands = commands.into();
    }

    pub(super) async fn enter(&mut self, line: String) -> Result<(), Fault> {
        self.list_commands().await;
        let (word, rest) = first_word(line.trim());
        if word.is_empty() {
            return Ok(());
        }
        // A line may begin with a path.
        let Some(name) = word.strip_prefix('/').filter(|name| !name.contains(['/', '.'])) else {
            return self.send(self.watched.clone(), Delivery::Steer, &line).await;
        };
        let name = name.to_lowercase();
        match name.as_str() {
            "exit" | "quit" => self.quitting = true,
            "help" | "" => self.help(),
            "agents" => {
                let root = self.root.clone();
                self.show_tree(move |members| tree::agents(&root, members));
            }
            "cost" => self.show_tree(tree::cost),
            "new" => self.start_over().await?,
            "queue" if rest.is_empty() => return Err("usage: /queue TEXT".into()),
            "queue" => self.send(self.watched.clone(), Delivery::Followup, rest).await?,
            "steer" => self.steer(rest).await?,
            "stop" => self.stop(rest).await?,
            "watch" => {
                let Numbered { number, id, label, .. } = self.agent(if rest.is_empty() { "0" } else { rest })?;
                self.say(Tone::Strong, &format!("Watching #{number} ({})", glimpse(&label)));
                self.watch(number, id).await?;
            }
            _ => self.run_command(name, line).await?,
        }
        Ok(())
    }

    fn help(&self) {
        let line = |command: &Listed| {
            Line::new(Tone::Accent, format!("/{:<11} ", command.name)).and(Tone::Plain, &command.description)
        };
        self.print(self.commands.iter().map(line).chain(Line::each(Tone::Faint, "", KEYS)));
    }

    /// Reads the tree beside the loop, since it may have a thousand logs.
    fn show_tree(&self, render: impl FnOnce(&[Member]) -> Vec<Line> + Send + 'static) {
        let client = self.client.clone();
        let root = self.root.id().clone();
        let scrollback = self.editor.scrollback.clone();
        self.client.ctx().detach(async move {
            match client.tree(&root).await {
                Ok(members) => scrollback.print(render(&members)),
                Err(error) => scrollback.say(Tone::Bad, &describe(&error)),
            }
        });
    }

    fn agent(&self, number: &str) -> Result<Numbered, Fault> {
        let number = number.trim_start_matches('#').parse().ok();
        let found = number.and_then(|number| tree::numbered(&self.root).into_iter().nth(number));
        found.ok_or_else(|| "name an agent by its number, which /agents shows".into())
    }

    async fn steer(&mut self, rest: &str) -> Result<(), Fault> {
        let (number, text) = first_word(rest);
        let Numbered { number, id, .. } = self.agent(number)?;
        if text.is_empty() {
            return Err("usage: /steer NUMBER TEXT".into());
        }
        if self.client.loaded(&id).is_none()
            && let Err(SessionError::NotFound(_)) = self.client.sessions().await?.header(&id).await
        {
            return Err(format!("agent #{number} has not started, so it cannot be steered yet").into());
        }
        self.send(id, Delivery::Steer, text).await?;
        self.say(Tone::Faint, &format!("· sent to #{number}"));
        Ok(())
    }

    async fn stop(&self, rest: &str) -> Result<(), Fault> {
        let Numbered { number, id, .. } = self.agent(rest)?;
        self.client.interrupt(&self.client.header(&id).await?).await?;
        self.say(Tone::Faint, &format!("· told #{number} to stop"));
        Ok(())
    }

    async fn run_command(&mut self, name: String, line: String) -> Result<(), Fault> {
        if !self.commands.iter().any(|command| command.name == name) {
            self.say(Tone::Faint, &format!("· /{name} is none of /help's commands, so it is sent as it is"));
        }
        if self.root.ctx().entries::<Command>().named(&name).is_none() {
            return self.send(self.watched.clone(), Delivery::Steer, &line).await;
        }
        if let Some(running) = &self.command {
            return Err(format!("/{} is still running; wait for it, or press Ctrl-C", running.name).into());
        }
        let commands = self.client.ctx().await_service::<dyn Commands>().await?;
        let agent = self.client.agents().await?.wake(&self.watched).await?;
        let (reply, result) = oneshot::channel();
        self.client.ctx().reply_with(reply, async move {
            commands.run(&agent, &line).await.unwrap_or_else(|| Err("this agent does not have that command".into()))
        });
        self.command = Some(RunningCommand { name, result });
        Ok(())
    }

    pub(super) fn on_command_finished(&mut self, result: Result<String, Fault>) {
        self.command = None;
        match result {
            Ok(text) => self.say(Tone::Plain, &text),
            Err(fault) => self.say(Tone::Bad, &describe(&*fault)),
        }
        // It may have given the agent work.
        self.mark_busy();
    }
}
