//! `troupe sessions show`: a conversation, for people to read.

use troupe::messages::content::{Block, Message};
use troupe::messages::log::Event;
use troupe::messages::store::{Stored, Title};
use troupe_client::transcript::{Entry, Topic, Transcript};

use super::text::{count, indented, one_line, time};
use crate::cli::print;

/// How many lines of a tool's result or the harness's own notice are shown.
const EXCERPT: usize = 8;

pub(super) fn show(stored: &Stored) -> anyhow::Result<()> {
    let header = &stored.header;
    let facts = [
        ("session", Some(header.id.to_string())),
        ("title", stored.events.iter().rev().find_map(Event::parse::<Title>).map(|title| title.title)),
        ("workspace", Some(header.cwd.display().to_string())),
        ("created", Some(time(header.created_at))),
        (
            if header.owner().is_some() { "parent" } else { "fork of" },
            header.parent_session.as_ref().map(|id| id.to_string()),
        ),
    ];
    for (name, value) in facts {
        if let Some(value) = value {
            print(format_args!("{name:9}  {}\n", one_line(&value)))?;
        }
    }
    let mut transcript = Transcript::default();
    let mut requests = 0;
    let mut in_turn = false;
    for event in &stored.events {
        let Some(entry) = transcript.apply(event) else { continue };
        match entry {
            Entry::TurnStarted(_) => in_turn = true,
            Entry::TurnEnded(_) => in_turn = false,
            Entry::Reply(_) | Entry::Attempt(_) => requests += 1,
            _ => {}
        }
        print(render(entry, event.time, requests))?;
    }
    print(if in_turn { "-- the turn is still open\n" } else { "" })
}

fn render(entry: Entry, logged_at: u64, request: usize) -> String {
    let note = |text: &str| format!("-- {}\n", one_line(text));
    match entry {
        Entry::TurnStarted(turn) => format!("\n== turn {turn}, {}\n", time(logged_at)),
        Entry::TurnEnded(end) => note(&end.reason.to_string()),
        Entry::Input(message) if message.source.kind == "user" => section("user", &message.text()),
        Entry::Input(message) => section(&message.source.kind, &excerpt(&message.text())),
        Entry::Replacement(message) => section("summary, in place of earlier messages", &message.text()),
        Entry::Reply(whole) => reply(&whole.message, request),
        Entry::Attempt(None) => note(&format!("request {request} got no reply")),
        Entry::Attempt(Some(failure)) => note(&format!("request {request} got no reply: {failure}")),
        Entry::Result { result, .. } => {
            let heading = if result.message.is_error == Some(true) { "result (failed)" } else { "result" };
            section(heading, &excerpt(&result.message.text()))
        }
        Entry::Note(remark) if matches!(remark.topic, Topic::Fault | Topic::History) => note(&remark.text),
        Entry::RunStopped(report) => section("workflow", &report.to_string()),
        _ => String::new(),
    }
}

fn reply(message: &Message, request: usize) -> String {
    let parts = message.content.iter().map(|block| match block {
        Block::Text { text } => indented(text, "  "),
        Block::Reasoning { text } => indented(&excerpt(text), "  ~ "),
        Block::ToolCall(call) => indented(&excerpt(&format!("{} {}", call.name, call.arguments)), "  > "),
        _ => String::new(),
    });
    format!("assistant (request {request})\n{}", parts.collect::<String>())
}

fn section(heading: &str, text: &str) -> String {
    format!("{}\n{}", one_line(heading), indented(text, "  "))
}

fn excerpt(text: &str) -> String {
    let shorten = |line: &str| match line.char_indices().nth(200) {
        Some((end, _)) => format!("{}…\n", &line[..end]),
        None => format!("{line}\n"),
    };
    let shown: String = text.lines().take(EXCERPT).map(shorten).collect();
    match text.lines().skip(EXCERPT).count() {
        0 => shown,
        more => format!("{shown}… {}\n", count(more, "more line")),
    }
}
