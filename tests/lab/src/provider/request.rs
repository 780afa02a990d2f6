//! A model request, read into one shape whichever wire it came on.

use serde::Deserialize;
use serde_json::Value;

use crate::script::Script;

/// The protocol of a request, told by its path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wire {
    /// Anthropic's, which DeepSeek serves too.
    Messages,
    /// OpenAI's chat completions.
    Chat,
    /// OpenAI's responses.
    Responses,
    /// Ollama's own chat.
    Ollama,
}

impl Wire {
    pub(super) fn of(path: &str) -> Option<Self> {
        match path.split('?').next()?.rsplit('/').next()? {
            "messages" => Some(Self::Messages),
            "completions" => Some(Self::Chat),
            "responses" => Some(Self::Responses),
            "chat" => Some(Self::Ollama),
            _ => None,
        }
    }
}

/// Who speaks in a [`Message`]. Tool results count as the user's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A person, the harness or a tool.
    User,
    /// The model.
    Assistant,
}

/// Everything that one side said before the other spoke.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// The side.
    pub role: Role,
    /// Its text blocks, in order.
    pub texts: Vec<String>,
    /// The calls that the model made.
    pub calls: Vec<ToolCall>,
    /// The results that it is given.
    pub results: Vec<ToolResult>,
}

/// A tool call in a request's history.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ToolCall {
    /// What its result cites.
    pub id: String,
    /// The tool.
    pub name: String,
}

/// A tool result in a request's history. Only the Messages wire carries `is_error`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ToolResult {
    /// The call's.
    pub id: String,
    /// Its text blocks, joined.
    pub text: String,
    /// Whether it is marked as a failure.
    pub is_error: bool,
}

/// What the model was sent.
#[derive(Clone, Debug)]
pub struct Request {
    /// The protocol that it came on.
    pub wire: Wire,
    /// As in the request line.
    pub path: String,
    /// Names are in lower case.
    pub headers: Vec<(String, String)>,
    /// The body, byte for byte.
    pub bytes: Vec<u8>,
    /// The name asked for.
    pub model: String,
    /// The system prompt; empty for none.
    pub system: String,
    /// The names of the tools offered, in the order sent.
    pub tools: Vec<String>,
    /// The history, with the two sides in turn.
    pub messages: Vec<Message>,
    /// The name of the script followed; empty if the history holds none.
    pub script: String,
    /// The position reached in that script, from 0.
    pub step: usize,
}

/// The parts of a body that are read. Tool schemas, most of a short request, are skipped.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Body {
    model: String,
    #[serde(alias = "instructions")]
    system: Value,
    #[serde(alias = "input")]
    messages: Vec<Value>,
    tools: Vec<Tool>,
}

#[derive(Deserialize)]
struct Tool {
    #[serde(default)]
    name: String,
    function: Option<Box<Tool>>,
}

impl Request {
    pub(super) fn parse(
        path: String,
        headers: Vec<(String, String)>,
        bytes: Vec<u8>,
    ) -> Result<(Self, Script), String> {
        let wire = Wire::of(&path).ok_or_else(|| format!("no model is served at {path}"))?;
        let body: Body = serde_json::from_slice(&bytes).map_err(|error| error.to_string())?;
        let mut request = Self {
            wire,
            path,
            headers,
            bytes,
            model: body.model,
            system: texts(&body.system).concat(),
            tools: body.tools.into_iter().map(|tool| tool.function.map_or(tool.name, |f| f.name)).collect(),
            messages: Vec::new(),
            script: String::new(),
            step: 0,
        };
        body.messages.iter().for_each(|item| request.add(item));
        let (script, step) = request.position();
        request.script.clone_from(&script.name);
        request.step = step;
        Ok((request, script))
    }

    /// The whole body as JSON.
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.bytes).expect("the body was parsed on arrival")
    }

    /// The value of a header, named in lower case.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    /// The text of every tool result, oldest first.
    pub fn results(&self) -> Vec<&str> {
        self.messages.iter().flat_map(|message| &message.results).map(|result| result.text.as_str()).collect()
    }

    /// Every text of one side, oldest first.
    pub fn texts(&self, role: Role) -> Vec<&str> {
        let said = self.messages.iter().filter(|message| message.role == role);
        said.flat_map(|message| &message.texts).map(String::as_str).collect()
    }

    /// Checks, as real providers do, that calls and results answer each other one to one.
    pub(super) fn check_pairs(&self) -> Result<(), String> {
        let mut asked: Vec<&str> = Vec::new();
        for message in &self.messages {
            let mut answered: Vec<&str> = message.results.iter().map(|result| result.id.as_str()).collect();
            answered.sort_unstable();
            if asked != answered {
                return Err(format!("calls {asked:?} are followed by results for {answered:?}"));
            }
            asked = message.calls.iter().map(|call| call.id.as_str()).collect();
            asked.sort_unstable();
            if asked.first() == Some(&"") || asked.windows(2).any(|pair| pair[0] == pair[1]) {
                return Err(format!("call ids {asked:?} are blank or not unique"));
            }
        }
        if asked.is_empty() { Ok(()) } else { Err(format!("calls {asked:?} have no results")) }
    }

    fn add(&mut self, item: &Value) {
        let call = |id: &Value, name: &Value| ToolCall { id: string(id), name: string(name) };
        let result = |id: &Value, content: &Value, is_error: bool| ToolResult {
            id: string(id),
            text: texts(content).concat(),
            is_error,
        };
        let content = &item["content"];
        match item["role"].as_str().or(item["type"].as_str()).unwrap_or_default() {
            "system" | "developer" => self.system.push_str(&texts(content).concat()),
            "assistant" => {
                let message = self.speaking(Role::Assistant);
                message.texts.extend(texts(content));
                message.calls.extend(blocks(content, "tool_use").map(|b| call(&b["id"], &b["name"])));
                let calls = item["tool_calls"].as_array().into_iter().flatten();
                message.calls.extend(calls.map(|c| call(&c["id"], &c["function"]["name"])));
            }
            "function_call" => self.speaking(Role::Assistant).calls.push(call(&item["call_id"], &item["name"])),
            "reasoning" => _ = self.speaking(Role::Assistant),
            "user" => {
                let message = self.speaking(Role::User);
                message.texts.extend(texts(content));
                let results = blocks(content, "tool_result");
                message
                    .results
                    .extend(results.map(|b| result(&b["tool_use_id"], &b["content"], b["is_error"] == true)));
            }
            "tool" => self.speaking(Role::User).results.push(result(&item["tool_call_id"], content, false)),
            "function_call_output" => {
                self.speaking(Role::User).results.push(result(&item["call_id"], &item["output"], false));
            }
            _ => {}
        }
    }

    fn speaking(&mut self, role: Role) -> &mut Message {
        if self.messages.last().is_none_or(|last| last.role != role) {
            self.messages.push(Message { role, texts: Vec::new(), calls: Vec::new(), results: Vec::new() });
        }
        self.messages.last_mut().expect("one was just added")
    }

    /// The newest script, and how many of its steps the history shows.
    fn position(&self) -> (Script, usize) {
        let prompts = self.messages.iter().enumerate().rev().filter(|(_, message)| message.role == Role::User);
        let (start, script) = prompts
            .flat_map(|(at, message)| message.texts.iter().rev().map(move |text| (at, text)))
            .find_map(|(at, text)| Some((at, Script::find(text)?)))
            .unwrap_or_default();
        let answers = self.messages.iter().skip(start).filter(|message| message.role == Role::Assistant);
        // A call id names its step, which keeps the count right when compaction drops exchanges.
        let step =
            answers.fold(0, |step, answer| answer.calls.first().and_then(|c| step_of(&c.id)).unwrap_or(step) + 1);
        (script, step)
    }
}

pub(super) fn call_id(step: usize, serial: usize, index: usize) -> String {
    format!("step{step}_{serial}_{index}")
}

fn step_of(id: &str) -> Option<usize> {
    id.strip_prefix("step")?.split_once('_')?.0.parse().ok()
}

fn string(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

fn blocks<'a>(content: &'a Value, kind: &'a str) -> impl Iterator<Item = &'a Value> {
    content.as_array().into_iter().flatten().filter(move |block| block["type"] == kind)
}

fn texts(content: &Value) -> Vec<String> {
    match content {
        Value::String(text) if !text.is_empty() => vec![text.clone()],
        Value::Array(parts) => parts.iter().filter_map(|part| part["text"].as_str()).map(str::to_owned).collect(),
        _ => Vec::new(),
    }
}
