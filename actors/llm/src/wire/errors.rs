//! What a provider's error means. Codes alone mislead, so the wording counts too.

use std::time::Duration;

use serde_json::Value;
use troupe_messages::llm::{Failure, code};

const OVERFLOW: [&str; 10] = [
    "context_length_exceeded",
    "exceeds the context window",
    "prompt is too long",
    "maximum context length",
    "exceed context limit",
    "input token exceed the limit",
    "exceed_context_size_error",
    "exceeds the available context size",
    "exceeds the maximum number of tokens",
    "request_too_large",
];
const NO_BALANCE: [&str; 7] = [
    "insufficient_quota",
    "insufficient balance",
    "credit balance",
    "billing_error",
    "billing_hard_limit",
    "spend limit",
    "specified api usage limits",
];
const BAD_KEY: [&str; 4] = ["authentication_error", "permission_error", "invalid_api_key", "api key not valid"];
const LONGEST_EXCERPT: usize = 600;
const LONGEST_WAIT: f64 = 30.0 * 86_400.0;

/// The failure that `body` describes: an HTTP error's, or without a status, an event's inside a stream.
pub(crate) fn classify(status: Option<u16>, body: &str) -> Failure {
    let parsed: Value = serde_json::from_str(body).unwrap_or_default();
    let outer = parsed.get(0).unwrap_or(&parsed);
    let error = outer.get("error").filter(|error| !error.is_null()).unwrap_or(outer);
    let message = [&error["message"], error, &outer["message"], &outer["detail"]].into_iter().find_map(Value::as_str);
    let inner_status = error["code"].as_u64().and_then(|code| u16::try_from(code).ok());

    let lower = body.to_lowercase();
    let says = |markers: &[&str]| markers.iter().any(|marker| lower.contains(marker));
    let code = match status.or(inner_status.filter(|code| (400..600).contains(code))) {
        _ if says(&OVERFLOW) || says(&["input token count"]) && says(&["exceeds the maximum"]) => {
            code::CONTEXT_WINDOW_EXCEEDED
        }
        _ if says(&NO_BALANCE) => code::QUOTA,
        Some(413) => code::CONTEXT_WINDOW_EXCEEDED,
        Some(402) => code::QUOTA,
        Some(401 | 403) => code::AUTH,
        Some(429) => code::RATE_LIMIT,
        Some(408 | 409 | 500..) => code::SERVER,
        _ if says(&BAD_KEY) => code::AUTH,
        None if says(&["rate_limit"]) => code::RATE_LIMIT,
        None if !says(&["invalid_request", "invalid_prompt"]) => code::SERVER,
        _ => code::INVALID_REQUEST,
    };
    let message = match (excerpt(message.unwrap_or(body)), status) {
        (text, Some(status)) if text.is_empty() => format!("HTTP {status}"),
        (text, _) => text,
    };
    let mut failure = Failure::new(code, message);
    failure.status = status;
    // Gemini gives its hint in the body, such as "37s".
    let mut details = error["details"].as_array().into_iter().flatten();
    failure.retry_after = details.find_map(|detail| wait(detail["retryDelay"].as_str()?.strip_suffix('s')?, 1.0));
    failure
}

/// The failure of a successful response that holds no events.
pub(super) fn not_a_stream(body: &str) -> Failure {
    if serde_json::from_str::<Value>(body).is_ok_and(|parsed| !parsed["error"].is_null()) {
        return classify(None, body);
    }
    let message =
        format!("the server did not answer with an event stream; check the base URL. It sent: {}", excerpt(body));
    Failure::new(code::INVALID_REQUEST, message)
}

/// A hinted wait of `amount` times `unit` seconds.
pub(crate) fn wait(amount: &str, unit: f64) -> Option<Duration> {
    let seconds = amount.trim().parse::<f64>().ok().filter(|amount| amount.is_finite())? * unit;
    Duration::try_from_secs_f64(seconds.min(LONGEST_WAIT)).ok()
}

/// The start of a server's text, on one line and safe for a terminal.
pub(super) fn excerpt(text: &str) -> String {
    text.trim().chars().take(LONGEST_EXCERPT).map(|c| if c.is_control() { ' ' } else { c }).collect()
}

/// The room that the window leaves for output, if an overflow's message blames `cap` and gives the figures.
///
/// Wordings differ, but each names the window, the cap, and either the prompt or the sum of the two.
pub(crate) fn room_for_output(message: &str, cap: u64) -> Option<u64> {
    let numbers =
        |text| str::split(text, |c: char| !c.is_ascii_digit()).filter_map(|digits| digits.parse::<u64>().ok());
    let (_, after) = message.split_once("context length is").or_else(|| message.split_once(" > "))?;
    let window = numbers(after).next()?;
    let mut others: Vec<_> = numbers(message).collect();
    for known in [window, cap] {
        others.swap_remove(others.iter().position(|number| *number == known)?);
    }
    let largest = others.into_iter().filter(|number| ![window, cap].contains(number)).max()?;
    let is_sum = largest > window && message.contains("requested");
    Some(window.saturating_sub(if is_sum { largest.saturating_sub(cap) } else { largest }))
}
