//! One settings file's hooks, and running those that an event matches.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde_json::{Value, json};
use troupe_kernel::{Fault, describe};
use troupe_messages::agent::Agent;
use troupe_messages::ids::MessageId;
use troupe_messages::log::Draft;
use troupe_messages::policy::{Mode, SandboxPolicy};
use troupe_messages::subprocess::Command;
use troupe_text::plain;

use super::answer::Answer;
use super::settings::{Hook, Point, Settings};
use super::{Shared, process};
use crate::project::shorten;
use crate::trust;

/// A hook starts.
pub(super) const INVOKED: &str = "hook/invoked";
/// A hook has ended, with this decision and exit code.
const RESULT: &str = "hook/result";

/// A settings file.
pub(super) struct Source {
    pub(super) file: PathBuf,
    /// The project that it comes with, which must be trusted whenever one of its hooks runs.
    pub(super) project: Option<PathBuf>,
    /// For a project's file, what it said when it was last found trusted.
    pub(super) settings: Mutex<Arc<Settings>>,
}

impl Source {
    /// Takes up what a project's file says now, if it is trusted.
    pub(super) async fn refresh(&self, shared: &Shared) -> Result<(), Fault> {
        let Some(folder) = &self.project else { return Ok(()) };
        let bytes = match trust::read(&shared.ctx, folder, &self.file).await {
            // The user has removed the file, and trusted what is left.
            Err(_) if !self.file.exists() && trust::check(&shared.ctx, folder).await.is_ok() => Vec::new(),
            read => read?,
        };
        let settings = shared.parse(&self.file, &bytes)?;
        *self.settings.lock() = Arc::new(settings);
        Ok(())
    }

    fn matching(&self, event: &Event<'_>) -> Vec<(Hook, String)> {
        let settings = self.settings.lock().clone();
        let hooks = settings.hooks.iter().filter(|hook| hook.point == event.point && !settings.disabled);
        hooks.filter_map(|hook| Some((hook.clone(), hook.matching(event.names, event.detail)?.to_owned()))).collect()
    }
}

/// Something that hooks may be waiting for.
pub(super) struct Event<'a> {
    pub(super) point: Point,
    /// What matchers are held against: a tool's names, say, with Claude Code's first.
    pub(super) names: &'a [&'a str],
    /// What a condition is held against.
    pub(super) detail: Option<&'a str>,
}

impl<'a> Event<'a> {
    pub(super) fn new(point: Point, names: &'a [&'a str]) -> Self {
        Self { point, names, detail: None }
    }
}

/// The hooks of one tree of agents.
pub(super) struct Hooks {
    pub(super) shared: Arc<Shared>,
    pub(super) sources: Vec<Source>,
    /// `CLAUDE_PROJECT_DIR` for hooks that come with no project.
    pub(super) project_dir: PathBuf,
}

impl Hooks {
    /// Runs the matching hooks side by side. `fields` gives the event's own input, from the name that matched.
    pub(super) async fn fire(&self, agent: &Agent, event: Event<'_>, fields: impl Fn(&str) -> Value) -> Answer {
        let (mut answer, mut seen, mut running) = (Answer::default(), HashSet::new(), Vec::new());
        for source in self.sources.iter().filter(|source| !source.matching(&event).is_empty()) {
            if let Err(why) = source.refresh(&self.shared).await {
                // Or else an agent could switch a guard off by touching its file.
                answer.merge(Answer::unanswered(event.point, &format!("was not run: {why}")));
                continue;
            }
            for (hook, name) in source.matching(&event) {
                if !seen.insert((hook.command.clone(), hook.args.clone())) {
                    continue;
                }
                let folder = source.project.as_deref().unwrap_or(&self.project_dir);
                let run = Run {
                    shared: self.shared.clone(),
                    agent: agent.clone(),
                    command: self.command(&hook, agent, folder, source),
                    input: input(agent, event.point, fields(&name)),
                    hook,
                };
                if run.hook.background {
                    agent.ctx().detach(run.in_background());
                } else {
                    running.push(run.logged());
                }
            }
        }
        futures::future::join_all(running).await.into_iter().for_each(|other| answer.merge(other));
        warn(&answer);
        answer
    }

    fn command(&self, hook: &Hook, agent: &Agent, folder: &Path, source: &Source) -> Command {
        let mut variables = vec![("CLAUDE_PROJECT_DIR", folder)];
        variables.extend(self.shared.plugin_root.as_deref().map(|root| ("CLAUDE_PLUGIN_ROOT", root)));
        // A project's relative paths must lead to the files that were trusted, wherever the agent has gone.
        let cwd = source.project.clone().unwrap_or_else(|| crate::project::workspace(agent));
        let command = match &hook.args {
            None => Command::new("bash", cwd).args(["-c", &hook.command]),
            Some(args) => {
                let fill = |text: &String| {
                    let put = |text: String, (name, path): &(&str, &Path)| {
                        text.replace(&format!("${{{name}}}"), &path.to_string_lossy())
                    };
                    variables.iter().fold(text.clone(), put)
                };
                Command::new(fill(&hook.command), cwd).args(args.iter().map(fill))
            }
        };
        // Compiled modules beside a trusted script would count as a change to it.
        let command = command.env("PYTHONDONTWRITEBYTECODE", "1");
        variables.iter().fold(command, |command, (name, path)| command.env(*name, path))
    }
}

fn warn(answer: &Answer) {
    answer.warnings.iter().for_each(|warning| tracing::warn!("{}", plain(warning)));
}

fn input(agent: &Agent, point: Point, mut fields: Value) -> String {
    let unconfined =
        agent.ctx().service::<dyn SandboxPolicy>().is_ok_and(|policy| policy.mode(agent) == Mode::DangerFullAccess);
    fields["session_id"] = agent.root().id().as_str().into();
    fields["transcript_path"] = "".into();
    fields["cwd"] = agent.cwd().to_string_lossy().into();
    fields["permission_mode"] = if unconfined { "bypassPermissions" } else { "default" }.into();
    fields["hook_event_name"] = point.name().into();
    if agent.parent().is_some() {
        fields["agent_id"] = agent.id().as_str().into();
        fields["agent_type"] = super::events::agent_type(agent).into();
    }
    format!("{fields}\n")
}

/// One run of one hook.
struct Run {
    shared: Arc<Shared>,
    agent: Agent,
    hook: Hook,
    command: Command,
    input: String,
}

impl Run {
    async fn in_background(self) {
        let _loaded = self.agent.pin();
        warn(&self.logged().await);
    }

    async fn logged(self) -> Answer {
        let Self { shared, agent, hook, mut command, input } = self;
        let (session, id, point, began) = (agent.session(), MessageId::random(), hook.point, Instant::now());
        let turn = session.state().at.turn;
        let log = |kind: &'static str, mut data: Value| {
            (data["turn"], data["point"], data["handlerId"]) = (turn.into(), point.name().into(), id.as_str().into());
            data.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
            drop(session.append(Draft::raw(kind, &data)));
        };
        log(INVOKED, json!({"dialect": "claude-code", "matcher": hook.matcher}));
        let exit = async {
            let (ctx, config) = (agent.ctx(), &shared.config);
            if config.sandbox {
                let limits = ctx.await_service::<dyn SandboxPolicy>().await?.limits(&agent).await;
                command = command.confined(limits.map_err(|error| error.message)?);
            }
            let limit = hook.timeout.unwrap_or(Duration::from_millis(config.default_timeout_ms));
            process::run(&ctx, command, input, limit).await
        };
        let exit: Result<_, Fault> = exit.await;
        let answer = match &exit {
            Ok(exit) => Answer::of(point, exit),
            Err(fault) => Answer::unanswered(point, &format!("gave no answer: {}", describe(&**fault))),
        };
        let stderr = exit.as_ref().ok().map(|exit| exit.stderr.trim()).filter(|stderr| !stderr.is_empty());
        log(
            RESULT,
            json!({
                "decision": answer.decision(),
                "exitCode": exit.as_ref().ok().map(|exit| exit.code),
                "stderrSummary": stderr.map(|text| shorten(text, shared.config.stderr_summary_max_chars)),
                "durationMs": began.elapsed().as_millis(),
            }),
        );
        answer
    }
}
