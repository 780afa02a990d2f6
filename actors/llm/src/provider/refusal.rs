//! Why a request was turned down, and what the user can do about it.

use std::time::{Duration, SystemTime};

use reqwest::header::HeaderMap;
use reqwest::{Response, StatusCode};
use troupe_messages::llm::{Failure, Request, code};

use super::credentials::{Key, redact};
use super::discovery::Server;
use super::model::Model;
use super::network::read_start;
use crate::wire::{Wire, errors};

const LARGEST_ERROR: usize = 64 << 10;
const ERROR_TIMEOUT: Duration = Duration::from_secs(10);
/// The most tools that OpenAI's Chat takes, and several servers that follow it.
const MOST_TOOLS: usize = 128;

/// The failure that an unsuccessful response describes.
pub(super) async fn read(mut response: Response, key: Option<&Key>) -> Failure {
    let body = read_start(&mut response, LARGEST_ERROR, ERROR_TIMEOUT).await;
    let headers = response.headers();
    let mut failure = errors::classify(Some(response.status().as_u16()), &redact(&String::from_utf8_lossy(&body), key));
    failure.retry_after = retry_after(headers).or(failure.retry_after);
    match (headers.get("x-should-retry").map(|value| value.as_bytes()), failure.code.as_str()) {
        (Some(b"true"), code::INVALID_REQUEST) => code::SERVER.clone_into(&mut failure.code),
        (Some(b"false"), code::SERVER) => code::INVALID_REQUEST.clone_into(&mut failure.code),
        _ => {}
    }
    failure
}

/// Refuses a request whose tools the model would never see, since its prose would then pass for the work.
pub(super) fn check_tools(model: &Model, request: &Request) -> Result<(), Failure> {
    if !model.info.lacks_tools || request.tools.specs.is_empty() {
        return Ok(());
    }
    let message = match model.info.server {
        Server::Ollama => format!(
            "Ollama's `{}` cannot call tools; pick a model for which `ollama show` lists the capability `tools`",
            model.name
        ),
        _ => "llama-server would drop the tools, because its model's chat template has no place for them; load a \
              model that can call tools, or start it with `--jinja --chat-template-file` and a template that has tools"
            .to_owned(),
    };
    Err(Failure::new(code::INVALID_REQUEST, message))
}

/// Adds the remedy to a failure's message, if there is one.
pub(super) fn advise(mut failure: Failure, model: &Model, key: Option<&Key>, request: &Request) -> Failure {
    let endpoint = model.endpoint;
    let tools = request.tools.specs.len();
    let status = failure.status.and_then(|status| StatusCode::from_u16(status).ok()).unwrap_or_default();
    let says = |word: &str| failure.message.to_lowercase().contains(word);
    let is_ollama = model.wire() == Wire::Ollama;
    let advice = match (failure.code.as_str(), key) {
        (code::AUTH, Some(key)) => format!("check the key from {}", key.source),
        (code::AUTH, None) => format!("no key was sent; set {}", endpoint.key_name().as_deref().unwrap_or("apiKeyEnv")),
        (code::QUOTA, _) => format!("check the balance and limits of the {} account", endpoint.name),
        (code::INVALID_REQUEST, _) if tools > MOST_TOOLS && (says("tools") || says("function")) => format!(
            "this request offers {tools} tools, and many providers take at most {MOST_TOOLS}; \
             turn off an MCP server, or use a preset with a `restrict-tools` row"
        ),
        (code::CONTEXT_WINDOW_EXCEEDED, _) if is_ollama => {
            let window = model.facts().window.unwrap_or_default();
            format!("the window is {window} tokens; TROUPE_CONTEXT_WINDOW asks for another, up to the model's own")
        }
        _ if is_ollama && says("memory") => "TROUPE_CONTEXT_WINDOW asks for a smaller window, which needs less".into(),
        _ if is_ollama && status == StatusCode::NOT_FOUND => format!("run `ollama pull {}`", model.name),
        _ if status == StatusCode::NOT_FOUND || status.is_redirection() => {
            format!("check the model's name and {}", endpoint.url_setting())
        }
        _ => return failure,
    };
    failure.message = format!("{} ({advice})", failure.message);
    failure
}

fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let header = |name: &str| headers.get(name)?.to_str().ok();
    header("retry-after-ms").and_then(|millis| errors::wait(millis, 0.001)).or_else(|| {
        let value = header("retry-after")?;
        errors::wait(value, 1.0)
            .or_else(|| httpdate::parse_http_date(value).ok()?.duration_since(SystemTime::now()).ok())
    })
}
