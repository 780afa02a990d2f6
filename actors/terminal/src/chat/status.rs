//! The line above the prompt.

use std::time::Duration;

use troupe_messages::policy::SandboxPolicy;
use troupe_messages::records::RequestContext;

use super::{Chat, TICK};
use crate::style::{Line, Tone};

const SPINNER: [char; 10] = ['⠋', '⠙', '⠹', '⠸', '⠼', '⠴', '⠦', '⠧', '⠇', '⠏'];

impl Chat {
    pub(super) fn status(&self) -> Line {
        if let Some(command) = &self.command {
            return Line::new(Tone::Faint, format!("/{} · Ctrl-C cancels", command.name));
        }
        match self.busy.map(|since| since.elapsed()) {
            Some(elapsed) if !self.running.is_empty() || elapsed > TICK => self.progress(elapsed),
            _ if self.warned => Line::new(Tone::Faint, "Ctrl-C again, or Ctrl-D, leaves"),
            _ => self.settings(),
        }
    }

    fn progress(&self, elapsed: Duration) -> Line {
        let spinner = SPINNER[(elapsed.as_millis() / TICK.as_millis()) as usize % SPINNER.len()];
        let agents = match self.running.iter().filter(|id| *id != self.root.id()).count() {
            0 => String::new(),
            1 => " · 1 subagent running".to_owned(),
            count => format!(" · {count} subagents running"),
        };
        let activity = if self.running.contains(&self.watched) { self.renderer.activity() } else { "waiting" };
        let rest = format!(" · {} s{agents} · type to steer, Ctrl-C cancels", elapsed.as_secs());
        Line::new(Tone::Accent, format!("{spinner} {activity}")).and(Tone::Faint, rest)
    }

    fn settings(&self) -> Line {
        let model = self.root.options().model.map(|model| model.model);
        let policy = self.client.ctx().service::<dyn SandboxPolicy>().ok();
        let mode = policy.map(|policy| policy.mode(&self.root).to_string());
        let context = self.percent_of_context().map(|percent| format!("{percent}% of context"));
        let parts: Vec<_> = [model, mode, context].into_iter().flatten().collect();
        Line::new(Tone::Faint, parts.join(" · "))
    }

    fn percent_of_context(&self) -> Option<u64> {
        let session = self.root.session();
        let state = session.state();
        let (_, usage) = state.last_usage?;
        usage.total_tokens.saturating_mul(100).checked_div(state.latest::<RequestContext>()?.context_window?)
    }
}
