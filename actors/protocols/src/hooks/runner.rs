//! Running the hooks that an event matches.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::Value;
use troupe_kernel::{Fault, describe};
use troupe_messages::agent::Agent;
use troupe_messages::ids::MessageId;
use troupe_messages::policy::{Mode, SandboxPolicy};
use troupe_messages::subagent::Specialty;
use troupe_messages::subprocess::Command;
use troupe_text::plain;

use super::answer::Answer;
use super::records::{HookInvoked, HookResult, HookRun};
use super::settings::{Hook, Point, Settings};
use super::source::Source;
use super::{Shared, process};
use crate::project::shorten;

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

    /// The hooks that it matches, each with the name that matched.
    fn matches(&self, settings: &Settings) -> Vec<(Hook, &'a str)> {
        let hooks = settings.hooks.iter().filter(|hook| hook.point == self.point && !settings.disabled);
        hooks.filter_map(|hook| hook.matching(self.names, self.detail).map(|name| (hook.clone(), name))).collect()
    }
}

/// The hooks of one tree of agents.
pub(super) struct Hooks {
    pub(super) shared: Arc<Shared>,
    pub(super) sources: Vec<Source>,
}

impl Hooks {
    /// Runs the matching hooks side by side. `fields` gives the event's own input, from the name that matched.
    pub(super) async fn fire(&self, agent: &Agent, event: Event<'_>, fields: impl Fn(&str) -> Value) -> Answer {
        let mut answer = Answer::default();
        let mut seen = HashSet::new();
        let mut running = Vec::new();
        let is_due = |known: Arc<Settings>| !event.matches(&known).is_empty();
        for source in self.sources.iter().filter(|source| source.settings(&self.shared).is_some_and(is_due)) {
            let settings = match source.refresh(&self.shared).await {
                Ok(settings) => settings,
                // Or else an agent could switch a guard off by touching its file.
                Err(why) => {
                    answer.merge(Answer::unanswered(event.point, &format!("was not run: {why}")));
                    continue;
                }
            };
            for (hook, name) in event.matches(&settings) {
                if !seen.insert((hook.command.clone(), hook.args.clone())) {
                    continue;
                }
                let run = Run {
                    shared: self.shared.clone(),
                    agent: agent.clone(),
                    command: self.command(&hook, agent, source.folder()),
                    input: input(agent, event.point, fields(name)),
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

    fn command(&self, hook: &Hook, agent: &Agent, project: Option<&Path>) -> Command {
        let config = &self.shared.config;
        let workspace = crate::project::workspace(agent.root());
        let mut variables =
            vec![("CLAUDE_PROJECT_DIR", project.or(config.project_dir.as_deref()).unwrap_or(&workspace))];
        variables.extend(config.plugin_root.as_deref().map(|root| ("CLAUDE_PLUGIN_ROOT", root)));
        // A project's relative paths must lead to the files that were trusted, wherever the agent has gone.
        let cwd = project.map_or_else(|| crate::project::workspace(agent), Path::to_owned);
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

/// The name of a subagent's kind, or else that of Claude Code's default one.
pub(super) fn agent_type(agent: &Agent) -> String {
    Specialty::of(agent).and_then(|specialty| specialty.kind).unwrap_or_else(|| "general-purpose".to_owned())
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
        fields["agent_type"] = agent_type(agent).into();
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
        let session = agent.session();
        let point = hook.point;
        let run = HookRun { turn: session.state().at.turn, point, handler_id: MessageId::random() };
        drop(session.append(HookInvoked { dialect: "claude-code".into(), matcher: hook.matcher, run: run.clone() }));
        let began = Instant::now();
        let exit = async {
            let ctx = agent.ctx();
            let config = &shared.config;
            if config.sandbox {
                let limits = ctx.await_service::<dyn SandboxPolicy>().await?.limits(&agent).await;
                command = command.confined(limits.map_err(|error| error.message)?);
            }
            let limit = hook.timeout.unwrap_or(Duration::from_millis(config.default_timeout_ms.unwrap_or(600_000)));
            process::run(&ctx, command, input, limit).await
        };
        let exit: Result<_, Fault> = exit.await;
        let answer = match &exit {
            Ok(exit) => Answer::of(point, exit),
            Err(fault) => Answer::unanswered(point, &format!("gave no answer: {}", describe(&**fault))),
        };
        let stderr = exit.as_ref().ok().map(|exit| exit.stderr.trim()).filter(|stderr| !stderr.is_empty());
        drop(session.append(HookResult {
            decision: answer.decision().to_owned(),
            exit_code: exit.as_ref().ok().map(|exit| exit.code),
            stderr_summary: stderr.map(|text| shorten(text, shared.config.stderr_summary_max_chars.unwrap_or(500))),
            duration_ms: began.elapsed().as_millis() as u64,
            run,
        }));
        answer
    }
}
