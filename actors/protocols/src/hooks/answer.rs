//! What a hook's exit code and output mean.

use serde_json::Value;
use troupe_text::saved;

use super::settings::Point;
use crate::project::shorten;

/// The most that one hook may add to the conversation at a time.
const MAX_TEXT_CHARS: usize = 10_000;

/// How a hook's process ended.
pub(super) struct Exit {
    pub(super) code: i32,
    pub(super) stdout: String,
    pub(super) stderr: String,
}

/// What one hook said, or several together.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Answer {
    /// Why the thing must not happen.
    pub(super) blocks: Vec<String>,
    /// Why a person must decide.
    pub(super) asks: Vec<String>,
    /// For the model.
    pub(super) context: Vec<String>,
    /// For the user.
    pub(super) warnings: Vec<String>,
    /// `continue: false`: the turn ends.
    pub(super) halts: bool,
    /// `updatedInput`.
    pub(super) input: Option<Value>,
}

impl Answer {
    pub(super) fn of(point: Point, exit: &Exit) -> Self {
        // A script may print a file that was saved with a byte order mark.
        let stdout = saved::text(exit.stdout.as_bytes()).unwrap_or(&exit.stdout).trim();
        let stderr = shorten(exit.stderr.trim(), MAX_TEXT_CHARS);
        match exit.code {
            0 if stdout.starts_with('{') => match serde_json::from_str(stdout) {
                Ok(output) => Self::decode(point, &output),
                Err(error) => Self::unanswered(point, &format!("printed JSON that cannot be read: {error}")),
            },
            0 if matches!(point, Point::SessionStart | Point::UserPromptSubmit) && !stdout.is_empty() => {
                Self { context: vec![shorten(stdout, MAX_TEXT_CHARS)], ..Self::default() }
            }
            0 => Self::default(),
            2 if stderr.is_empty() => Self { blocks: vec![format!("blocked by a {point:?} hook")], ..Self::default() },
            2 => Self { blocks: vec![stderr], ..Self::default() },
            // The shell's codes for a command that it could not run, or that a signal killed.
            126.. => Self::unanswered(point, &format!("could not run to its end (exit code {}): {stderr}", exit.code)),
            code => Self {
                warnings: vec![format!("a {point:?} hook failed with exit code {code}: {stderr}")],
                ..Self::default()
            },
        }
    }

    /// A hook that gave no answer. At a gate, that is a no.
    pub(super) fn unanswered(point: Point, what: &str) -> Self {
        let text = format!("a {point:?} hook {what}");
        Self { blocks: Vec::from_iter(point.is_gate().then(|| text.clone())), warnings: vec![text], ..Self::default() }
    }

    fn decode(point: Point, output: &Value) -> Self {
        let text =
            |value: &Value| value.as_str().filter(|text| !text.is_empty()).map(|text| shorten(text, MAX_TEXT_CHARS));
        let specific = &output["hookSpecificOutput"];
        let mut answer = Self {
            context: Vec::from_iter(text(&specific["additionalContext"])),
            warnings: Vec::from_iter(text(&output["systemMessage"])),
            halts: output["continue"] == false,
            input: specific.get("updatedInput").filter(|input| input.is_object()).cloned(),
            ..Self::default()
        };
        if answer.halts {
            let reason = text(&output["stopReason"]).unwrap_or_else(|| format!("a {point:?} hook ended the turn"));
            answer.warnings.push(reason);
        }
        let (decision, reason) = match text(&specific["permissionDecision"]).filter(|_| point == Point::PreToolUse) {
            Some(decision) => (Some(decision), text(&specific["permissionDecisionReason"])),
            None => (text(&output["decision"]), text(&output["reason"])),
        };
        match decision.map(|decision| decision.to_lowercase()).as_deref() {
            None | Some("allow" | "approve") => {}
            Some("ask" | "defer") => answer.asks.push(reason.unwrap_or_else(|| "a hook asks for it".to_owned())),
            Some("deny" | "block") => {
                answer.blocks.push(reason.unwrap_or_else(|| format!("blocked by a {point:?} hook")))
            }
            Some(other) => answer.merge(Self::unanswered(point, &format!("gave the unknown decision `{other}`"))),
        }
        answer
    }

    pub(super) fn merge(&mut self, other: Self) {
        self.blocks.extend(other.blocks);
        self.asks.extend(other.asks);
        self.context.extend(other.context);
        self.warnings.extend(other.warnings);
        self.halts |= other.halts;
        self.input = other.input.or(self.input.take());
    }

    /// One word for the log.
    pub(super) fn decision(&self) -> &'static str {
        match self {
            Self { blocks, .. } if !blocks.is_empty() => "block",
            Self { halts: true, .. } => "stop",
            Self { asks, .. } if !asks.is_empty() => "ask",
            _ => "pass",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gate_opens_only_on_an_answer() {
        for (code, stdout, gate, other) in [
            (0, "", "pass", "pass"),
            (0, "some words", "pass", "pass"),
            (1, "", "pass", "pass"),
            (2, r#"{"decision": "approve"}"#, "block", "block"),
            (127, "", "block", "pass"),
            (137, "", "block", "pass"),
            (0, r#"{"decision": "blo"#, "block", "pass"),
            (0, r#"{"decision": "maybe"}"#, "block", "pass"),
            (0, "\u{feff}{\"decision\": \"Block\"}\r\n", "block", "block"),
            (0, r#"{"continue": false}"#, "stop", "stop"),
            (0, r#"{"decision": "approve", "hookSpecificOutput": {"permissionDecision": "deny"}}"#, "block", "pass"),
            (0, r#"{"hookSpecificOutput": {"permissionDecision": "ask"}}"#, "ask", "pass"),
        ] {
            let exit = Exit { code, stdout: stdout.to_owned(), stderr: String::new() };
            let decisions = [Point::PreToolUse, Point::Stop].map(|point| Answer::of(point, &exit).decision());
            assert_eq!(decisions, [gate, other], "{code} {stdout}");
        }
    }
}
