//! `troupe sessions show`: a conversation, for people to read.

use troupe::messages::content::{Block, Message};
use troupe::messages::log::{Event, Record, SurfaceOp};
use troupe::messages::records::{
    ActorRestarted, AssistantAttempt, AssistantMessage, EndSeed, InputSetAside, ToolResult, TurnEnd, TurnStart,
    UserMessage,
};
use troupe::messages::store::{Salvaged, Stored, Title};
use troupe::messages::workflow::RunEnd;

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
        value.map_or(Ok(()), |value| print(format_args!("{name:9}  {}\n", one_line(&value))))?;
    }
    let (mut requests, mut open) = (0, false);
    for event in &stored.events {
        requests += usize::from(super::request::ends_one(event));
        open = event.is::<TurnStart>() || (open && !event.is::<TurnEnd>());
        print(entry(event, requests).unwrap_or_default())?;
    }
    print(if open { "-- the turn is still open\n" } else { "" })
}

fn entry(event: &Event, request: usize) -> Option<String> {
    let note = |text: String| format!("-- {}\n", one_line(&text));
    let replaces = event.surface_op.is_some_and(|op| op != SurfaceOp::Append);
    Some(match &*event.kind {
        TurnStart::TYPE => format!("\n== turn {}, {}\n", event.parse::<TurnStart>()?.turn, time(event.time)),
        TurnEnd::TYPE => note(event.parse::<TurnEnd>()?.reason.to_string()),
        UserMessage::TYPE => match event.parse()? {
            UserMessage(message) if message.source.kind == "user" => section("user", &message.text()),
            UserMessage(message) if replaces => section("summary, in place of earlier messages", &message.text()),
            UserMessage(message) => section(&message.source.kind, &excerpt(&message.text())),
        },
        AssistantMessage::TYPE if !replaces => reply(&event.parse::<AssistantMessage>()?.message, request),
        ToolResult::TYPE if !replaces => {
            let message = event.parse::<ToolResult>()?.message;
            section(
                if message.is_error == Some(true) { "result (failed)" } else { "result" },
                &excerpt(&message.text()),
            )
        }
        AssistantAttempt::TYPE => {
            let failure = event.parse::<AssistantAttempt>()?.failure.map(|failure| format!(": {failure}"));
            note(format!("request {request} got no reply{}", failure.unwrap_or_default()))
        }
        EndSeed::TYPE if event.parse::<EndSeed>()?.inherited => note("forked here".into()),
        ActorRestarted::TYPE => {
            event.parse().map(|it: ActorRestarted| note(format!("{} restarted: {}", it.actor, it.cause)))?
        }
        InputSetAside::TYPE => note(format!("input was set aside: {}", event.parse::<InputSetAside>()?.cause)),
        Salvaged::TYPE => {
            event.parse().map(|it: Salvaged| note(format!("salvaged: {}; see {}", it.damage, it.original)))?
        }
        RunEnd::TYPE => section("workflow", &event.parse::<RunEnd>()?.0.to_string()),
        _ => return None,
    })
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
