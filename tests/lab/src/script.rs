//! What the scripted model is told to say. The script travels inside the prompt, so the server
//! keeps no state about agents and serves children, forks and restarted processes alike.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

const MARKER: &str = "@lab";

/// A prompt that makes the [`Provider`](crate::Provider) give `replies`, one for each step, and
/// then `ok` for ever. `name` identifies it in the provider's counts.
///
/// Other text may surround it, and it may be nested in another script's tool arguments. The
/// newest user message that holds a script is the one followed.
pub fn script(name: &str, replies: impl IntoIterator<Item = Reply>) -> String {
    let script = Script { name: name.to_owned(), replies: replies.into_iter().collect() };
    // Escaping `$` hides this script's placeholders from any script that it is nested in.
    format!("{MARKER}{}", json!(script)).replace('$', "\\u0024")
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Script {
    pub(crate) name: String,
    replies: Vec<Reply>,
}

impl Script {
    pub(crate) fn find(text: &str) -> Option<Self> {
        let (_, rest) = text.split_once(MARKER)?;
        serde_json::Deserializer::from_str(rest).into_iter().next()?.ok()
    }

    pub(crate) fn reply(self, step: usize) -> Reply {
        let mut end = 0;
        let reply = self.replies.into_iter().find(|reply| {
            end += reply.times.unwrap_or(1);
            step < end
        });
        reply.unwrap_or_else(|| Reply::text("ok"))
    }
}

/// One answer of the model. It streams reasoning, filler, text and calls, in that order.
///
/// In text, `$RESULT` stands for the newest tool result. In text and arguments, `$STEP` stands
/// for the position in the script, from 0.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[must_use]
pub struct Reply {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) reasoning: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) filler: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) text: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) calls: Vec<Call>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) stop: Option<Stop>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) usage: Option<Usage>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) faults: Vec<Fault>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) gate: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) pace: Option<Duration>,
    #[serde(skip_serializing_if = "Option::is_none")]
    times: Option<usize>,
}

impl Reply {
    /// A reply with no content at all.
    pub fn empty() -> Self {
        Self::default()
    }

    /// Says `text`.
    pub fn text(text: impl Into<String>) -> Self {
        Self::empty().saying(text)
    }

    /// Calls one tool.
    pub fn call(tool: &str, arguments: Value) -> Self {
        Self::calls([Call::new(tool, arguments)])
    }

    /// Runs one shell command.
    pub fn bash(command: &str) -> Self {
        Self::calls([Call::bash(command)])
    }

    /// Calls several tools at once.
    pub fn calls(calls: impl IntoIterator<Item = Call>) -> Self {
        Self { calls: calls.into_iter().collect(), ..Self::default() }
    }

    /// Says `text` as well.
    pub fn saying(self, text: impl Into<String>) -> Self {
        Self { text: Some(text.into()), ..self }
    }

    /// Reasons first. The signature, on wires that have one, is `signed:` and the text.
    pub fn reasoning(self, text: impl Into<String>) -> Self {
        Self { reasoning: Some(text.into()), ..self }
    }

    /// Streams `chunks` words (`f0 `, `f1 `, …) before the text, one delta each.
    pub fn filler(self, chunks: usize) -> Self {
        Self { filler: Some(chunks), ..self }
    }

    /// Ends because the output limit was reached.
    pub fn max_tokens(self) -> Self {
        Self { stop: Some(Stop::MaxTokens), ..self }
    }

    /// Ends with this stop reason, spelt as the wire spells it.
    pub fn stop_reason(self, reason: &str) -> Self {
        Self { stop: Some(Stop::Verbatim(reason.to_owned())), ..self }
    }

    /// Reports these token counts. The default is 100 in and 10 out.
    pub fn usage(self, input: u64, output: u64) -> Self {
        self.full_usage(Usage { input, output, ..Usage::default() })
    }

    /// Reports token counts with cache traffic.
    pub fn full_usage(self, usage: Usage) -> Self {
        Self { usage: Some(usage), ..self }
    }

    /// Fails the first attempts at this step, one fault each.
    pub fn after(self, faults: impl IntoIterator<Item = Fault>) -> Self {
        Self { faults: faults.into_iter().collect(), ..self }
    }

    /// Holds the stream after its content and before its ending, until the gate is
    /// [opened](crate::Provider::open).
    pub fn held(self, gate: &str) -> Self {
        Self { gate: Some(gate.to_owned()), ..self }
    }

    /// Sends one event at a time with this pause after each, as a real model does. For benchmarks and the soak.
    pub fn paced(self, pause: Duration) -> Self {
        Self { pace: Some(pause), ..self }
    }

    /// Gives this reply for `steps` steps in a row.
    pub fn times(self, steps: usize) -> Self {
        Self { times: Some(steps), ..self }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Stop {
    MaxTokens,
    Verbatim(String),
}

/// A tool call in a [`Reply`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[must_use]
pub struct Call {
    pub(crate) tool: String,
    pub(crate) arguments: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) id: Option<String>,
}

impl Call {
    /// A call with a fresh id.
    pub fn new(tool: &str, arguments: Value) -> Self {
        Self::raw(tool, &arguments.to_string())
    }

    /// A call whose arguments are sent as they are, valid JSON or not.
    pub fn raw(tool: &str, arguments: &str) -> Self {
        Self { tool: tool.to_owned(), arguments: arguments.to_owned(), id: None }
    }

    /// A call of `bash`.
    pub fn bash(command: &str) -> Self {
        Self::new("bash", json!({"description": "Run a command", "command": command}))
    }

    /// Uses this id, which may be blank or a duplicate.
    pub fn id(self, id: &str) -> Self {
        Self { id: Some(id.to_owned()), ..self }
    }
}

/// Token counts. `input` leaves out cached tokens; each wire adds them up in its own way.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    /// Input that did not involve the cache.
    pub input: u64,
    /// The reply.
    pub output: u64,
    /// Input that was cached.
    pub cache_read: u64,
    /// Input that was put in the cache.
    pub cache_write: u64,
}

/// A way for an attempt to fail.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Fault {
    /// An HTTP error with this exact body and these extra headers.
    Http {
        /// Such as 429.
        status: u16,
        /// Such as `retry-after`.
        headers: Vec<(String, String)>,
        /// It need not be JSON.
        body: String,
    },
    /// The content is streamed, then the connection is reset.
    Reset,
    /// The content is streamed, then the body ends cleanly with no ending event.
    Truncate,
    /// The content is streamed, then an error event with this message, inside the 200.
    InStream(String),
    /// The content is streamed, then nothing more until the client hangs up.
    Stall,
}

impl Fault {
    /// An HTTP error with an ordinary body.
    pub fn status(status: u16) -> Self {
        Self::message(status, "the script asked for this failure")
    }

    /// An HTTP error whose JSON body carries `message`.
    pub fn message(status: u16, message: &str) -> Self {
        let kind = match status {
            401 | 403 => "authentication_error",
            429 => "rate_limit_error",
            400..500 => "invalid_request_error",
            _ => "api_error",
        };
        let body = json!({"type": "error", "error": {"type": kind, "message": message}});
        Self::body(status, &body.to_string())
    }

    /// An HTTP error with exactly this body.
    pub fn body(status: u16, body: &str) -> Self {
        Self::Http { status, headers: Vec::new(), body: body.to_owned() }
    }

    /// A 429 with a `Retry-After` header.
    pub fn rate_limit(retry_after: Duration) -> Self {
        Self::status(429).header("retry-after", &retry_after.as_secs_f64().to_string())
    }

    /// Adds a header to an HTTP error.
    #[must_use]
    #[track_caller]
    pub fn header(mut self, name: &str, value: &str) -> Self {
        let Self::Http { headers, .. } = &mut self else { panic!("{self:?} has no headers") };
        headers.push((name.to_owned(), value.to_owned()));
        self
    }
}
