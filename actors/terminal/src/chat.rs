//! The conversation: one loop over what is typed and what the agents log.

use std::collections::HashSet;
use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::RwLock;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use troupe_kernel::{Ctx, Fault, describe};
use troupe_messages::agent::{Agent, Agents, Delivery, Guard, StatusChanged};
use troupe_messages::content::Message;
use troupe_messages::frontend::{Stop, signalled};
use troupe_messages::host::Host;
use troupe_messages::ids::{MessageId, SessionId};
use troupe_messages::log::Event;
use troupe_messages::policy::SandboxPolicy;
use troupe_messages::records::{Cause, RequestContext};
use troupe_messages::session::Logged;
use troupe_messages::store::Detail;
use troupe_messages::subagent::ChildStarted;
use troupe_messages::workflow::has_open_run;
use troupe_text::{glimpse, plain};

use crate::editor::Editor;
use crate::open::{self, Opening};
use crate::screen::Screen;
use crate::style::{Line, Tone};
use crate::transcript::{TYPED, Transcript};
use crate::{asks, tree, tty};

const TICK: Duration = Duration::from_millis(200);
const SPINNER: [char; 10] = ['⠋', '⠙', '⠹', '⠸', '⠼', '⠴', '⠦', '⠧', '⠇', '⠏'];

pub(crate) enum Input {
    Line(String),
    Interrupt {
        had_draft: bool,
    },
    Quit,
    Logged(SessionId, Arc<[Event]>),
    Status(SessionId, bool),
    ChildStarted {
        parent: SessionId,
        child: SessionId,
    },
    /// A slash command has ended.
    Done,
}

pub(crate) struct Chat {
    pub(crate) ctx: Ctx,
    pub(crate) screen: Arc<Screen>,
    pub(crate) input: UnboundedSender<Input>,
    pub(crate) root: Agent,
    _loaded: Guard,
    /// The agent that is shown, and that typing goes to.
    watched: Arc<RwLock<Option<SessionId>>>,
    transcript: Transcript,
    running: HashSet<SessionId>,
    /// Since when the tree has been at work.
    busy: Option<Instant>,
    /// The slash command that is running, by its name. Dropping the sender stops it.
    pub(crate) command: Option<(String, tokio::sync::oneshot::Sender<()>)>,
    /// The last key was a Ctrl-C with nothing to cancel.
    warned: bool,
}

impl Chat {
    /// Holds the conversation to its end, and gives the exit code.
    pub(crate) async fn hold(
        ctx: Ctx,
        screen: Arc<Screen>,
        opening: Opening,
        history: u16,
        stop: Stop,
    ) -> Result<u8, Fault> {
        let (input, mut inputs) = unbounded_channel();
        let watched = Arc::default();
        listen(&ctx, &input, &watched);
        asks::listen(&ctx, screen.clone());
        let root = opening.open(&ctx).await?;
        let place = root.header().cwd.display();
        screen
            .print([Line::new(Tone::Strong, "troupe")
                .and(Tone::Faint, format!(" in {place} · /help lists commands and keys"))]);
        let (transcript, running, _loaded) = (Transcript::replay(&[], tty::size().0), HashSet::new(), root.pin());
        let busy = Some(Instant::now());
        let mut chat = Self {
            ctx,
            screen,
            input,
            root,
            _loaded,
            watched,
            transcript,
            running,
            busy,
            command: None,
            warned: false,
        };
        chat.watch(0, chat.root.id().clone()).await?;
        chat.draw();

        let editor = Editor::start(&*chat.ctx.service::<Host>()?, history, chat.screen.clone(), chat.input.clone())?;
        let code = tokio::select! {
            () = chat.converse(&mut inputs) => 0,
            signal = stop => signalled(signal),
        };
        chat.screen.print(chat.transcript.partial(usize::MAX));
        let closed = editor.close().await;
        if let Some(command) = open::leave(&chat.ctx, &chat.root).await? {
            let _ = writeln!(std::io::stdout(), "To go on: {}", plain(&command));
        }
        closed.or_else(|error| if code == 0 { Err(format!("the terminal failed: {error}")) } else { Ok(()) })?;
        Ok(code)
    }

    async fn converse(&mut self, inputs: &mut UnboundedReceiver<Input>) {
        let mut tick = tokio::time::interval(TICK);
        tick.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Skip);
        loop {
            let input = tokio::select! {
                biased;
                Some(input) = inputs.recv() => Some(input),
                () = self.root.quiet(), if self.busy.is_some() => {
                    self.busy = None;
                    None
                }
                _ = tick.tick(), if self.busy.is_some() || self.command.is_some() => None,
            };
            match input {
                Some(Input::Quit) => return,
                Some(input) => {
                    self.handle(input).await.unwrap_or_else(|fault| self.screen.say(Tone::Bad, &describe(&*fault)))
                }
                None => {}
            }
            if inputs.is_empty() {
                self.draw();
            }
        }
    }

    async fn handle(&mut self, input: Input) -> Result<(), Fault> {
        match input {
            Input::Line(line) => {
                self.warned = false;
                self.enter(line).await?;
            }
            Input::Interrupt { had_draft } => self.interrupt(had_draft),
            Input::Logged(session, events) if session == self.watched() => {
                events.iter().for_each(|event| self.transcript.hear(event));
                self.screen.print(self.transcript.take());
            }
            Input::Status(agent, true) => {
                self.running.insert(agent);
                self.busy.get_or_insert_with(Instant::now);
            }
            Input::Status(agent, false) => drop(self.running.remove(&agent)),
            // A workflow's children are far too many for a line each.
            Input::ChildStarted { parent, child }
                if parent == self.watched() && !has_open_run(&self.root.session().state()) =>
            {
                if let Some((number, member)) =
                    tree::members(&self.root).iter().enumerate().find(|(_, member)| member.child_id == child)
                {
                    self.screen.say(Tone::Faint, &format!("· agent #{number} started: {}", glimpse(&member.label)));
                }
            }
            Input::Done => {
                self.command.take_if(|(_, running)| running.is_closed());
                self.busy.get_or_insert_with(Instant::now);
            }
            _ => {}
        }
        Ok(())
    }

    fn interrupt(&mut self, had_draft: bool) {
        let stopped_command =
            self.command.take().inspect(|(name, _)| self.screen.say(Tone::Warning, &format!("· /{name} cancelled")));
        if self.busy.is_some() {
            self.root.cancel(Cause::user());
            // The watched agent's own turn reports its end itself.
            if !self.running.is_empty() && !self.running.contains(&self.watched()) {
                self.screen.say(Tone::Warning, "· cancelled the other agents");
            }
        }
        let idle = !had_draft && self.busy.is_none() && stopped_command.is_none();
        if std::mem::replace(&mut self.warned, idle) && idle {
            let _ = self.input.send(Input::Quit);
        }
    }

    pub(crate) fn watched(&self) -> SessionId {
        self.watched.read().clone().unwrap_or_else(|| self.root.id().clone())
    }

    /// Shows an agent from its stored log on.
    pub(crate) async fn watch(&mut self, number: usize, id: SessionId) -> Result<(), Fault> {
        // Listening starts before the read, and the transcript skips what comes twice.
        let earlier = self.watched.write().replace(id.clone());
        let events = tree::read(&self.ctx, &id, Detail::All).await.inspect_err(|_| *self.watched.write() = earlier)?;
        self.transcript = tokio::task::spawn_blocking(move || Transcript::replay(&events, tty::size().0)).await?;
        self.screen.print(self.transcript.take());
        self.screen.change(|frame| frame.addressee = Some(number).filter(|number| *number > 0));
        self.list_commands().await;
        Ok(())
    }

    /// Leaves this session for a new one with the same preset.
    pub(crate) async fn start_over(&mut self) -> Result<(), Fault> {
        let new = Opening::New { preset: self.root.options().preset }.open(&self.ctx).await?;
        self._loaded = new.pin();
        let old = std::mem::replace(&mut self.root, new);
        self.screen.say(Tone::Strong, "A new session.");
        if let Some(command) = open::leave(&self.ctx, &old).await? {
            self.screen.say(Tone::Faint, &format!("To go on with the last one: {command}"));
        }
        self.running.clear();
        self.watch(0, self.root.id().clone()).await
    }

    pub(crate) async fn send(&mut self, to: &SessionId, delivery: Delivery, text: &str) -> Result<(), Fault> {
        let message = Message::user(text).with_id(format!("{TYPED}{}", MessageId::random()));
        let agents = self.ctx.await_service::<dyn Agents>().await?;
        // The handle goes stale if a command reloads the agent.
        self.root = agents.wake(self.root.id()).await?;
        self._loaded = self.root.pin();
        agents.send(to, delivery, message).await?;
        self.busy.get_or_insert_with(Instant::now);
        Ok(())
    }

    fn draw(&mut self) {
        let (columns, rows) = tty::size();
        self.transcript.columns = columns;
        let partial = self.transcript.partial(columns * rows.saturating_sub(6).max(2) / 2);
        let status = self.status();
        let changed = {
            let frame = self.screen.frame();
            frame.partial != partial || frame.status != status
        };
        if changed {
            self.screen.change(|frame| (frame.partial, frame.status) = (partial, status));
        }
    }

    fn status(&self) -> Line {
        if let Some((name, _)) = &self.command {
            return Line::new(Tone::Faint, format!("/{name} · Ctrl-C cancels"));
        }
        if let Some(elapsed) =
            self.busy.map(|since| since.elapsed()).filter(|elapsed| !self.running.is_empty() || *elapsed > TICK)
        {
            let spinner = SPINNER[(elapsed.as_millis() / TICK.as_millis()) as usize % SPINNER.len()];
            let agents = match self.running.iter().filter(|id| *id != self.root.id()).count() {
                0 => String::new(),
                1 => " · 1 subagent running".to_owned(),
                count => format!(" · {count} subagents running"),
            };
            let activity = if self.running.contains(&self.watched()) { self.transcript.activity() } else { "waiting" };
            let rest = format!(" · {} s{agents} · type to steer, Ctrl-C cancels", elapsed.as_secs());
            return Line::new(Tone::Accent, format!("{spinner} {activity}")).and(Tone::Faint, rest);
        }
        if self.warned {
            return Line::new(Tone::Faint, "Ctrl-C again, or Ctrl-D, leaves");
        }
        let model = self.root.options().model.map(|model| model.model);
        let mode = self.ctx.service::<dyn SandboxPolicy>().ok().map(|policy| policy.mode(&self.root).to_string());
        let session = self.root.session();
        let state = session.state();
        let window = state.latest::<RequestContext>().and_then(|context| context.context_window);
        let full = state
            .last_usage
            .zip(window)
            .and_then(|((_, usage), window)| usage.total_tokens.saturating_mul(100).checked_div(window));
        let parts: Vec<_> =
            [model, mode, full.map(|full| format!("{full}% of context"))].into_iter().flatten().collect();
        Line::new(Tone::Faint, parts.join(" · "))
    }
}

fn listen(ctx: &Ctx, input: &UnboundedSender<Input>, watched: &Arc<RwLock<Option<SessionId>>>) {
    let ([events, statuses, starts], watched) = ([(); 3].map(|()| input.clone()), watched.clone());
    ctx.on(move |logged: &Logged| {
        if watched.read().as_ref() == Some(&logged.session) {
            let _ = events.send(Input::Logged(logged.session.clone(), logged.events.clone()));
        }
    });
    ctx.on(move |changed: &StatusChanged| {
        drop(statuses.send(Input::Status(changed.agent.id().clone(), changed.running)))
    });
    ctx.on(move |ChildStarted { parent, child, .. }: &ChildStarted| {
        let _ = starts.send(Input::ChildStarted { parent: parent.clone(), child: child.clone() });
    });
}
