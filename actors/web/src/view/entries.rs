//! The parts of a conversation, and how each looks.

use std::sync::Arc;

use maud::{Markup, html};
use troupe_messages::content::{Block, Message};
use troupe_messages::records::{Ending, TurnEnd};
use troupe_messages::workflow::Report;

use super::Markdown;
use super::cards::{Card, preformatted};

pub(super) enum Entry {
    Input(Arc<Message>),
    Reply(Reply),
    Call(Box<Card>),
    Command { line: String, outcome: Option<(bool, String)> },
    Note { tone: Tone, text: String },
    Run { name: String, report: Option<Box<Report>> },
    End(TurnEnd),
}

#[derive(Default)]
pub(super) struct Reply {
    pub(super) reasoning: String,
    pub(super) text: String,
    pub(super) streaming: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Tone {
    Plain,
    Warning,
}

impl Reply {
    pub(super) fn of(message: &Message) -> Self {
        let thoughts = message.content.iter().filter_map(|block| match block {
            Block::Reasoning { text } => Some(text.as_str()),
            _ => None,
        });
        Self { reasoning: thoughts.collect(), text: message.text(), streaming: false }
    }

    fn render(&self, markdown: &Markdown) -> Markup {
        html! {
            @if !self.reasoning.trim().is_empty() {
                details.aside {
                    summary { @if self.streaming && self.text.is_empty() { "Thinking…" } @else { "Reasoning" } }
                    (Markdown::sketch(&self.reasoning))
                }
            }
            @if !self.text.trim().is_empty() {
                .reply aria-busy=[self.streaming.then_some("true")] {
                    span.unseen { "Agent: " }
                    @if self.streaming { (Markdown::sketch(&self.text)) } @else { (markdown.render(&self.text)) }
                }
            }
        }
    }
}

impl Entry {
    pub(super) fn render(&self, markdown: &Markdown) -> Markup {
        match self {
            Self::Input(message) => input(message),
            Self::Reply(reply) => reply.render(markdown),
            Self::Call(card) => card.render(markdown),
            Self::Command { line, outcome } => html! {
                .command-line.failed[matches!(outcome, Some((false, _)))] {
                    code { (line) }
                    p { (outcome.as_ref().map_or("Running…", |(_, text)| text)) }
                }
            },
            Self::Note { tone, text } => html! { p.note.warning[matches!(tone, Tone::Warning)] { (text) } },
            Self::Run { name, report } => run(name, report.as_deref(), markdown),
            Self::End(end) => ending(end),
        }
    }
}

fn input(message: &Message) -> Markup {
    let source = &message.source;
    html! {
        @if source.kind == "user" {
            .prompt { span.unseen { "Prompt: " } (message.text()) }
        } @else {
            details.aside {
                summary { (source.detail("summary").map_or_else(|| source.kind.replace('-', " "), String::from)) }
                (preformatted("output", &message.text()))
            }
        }
    }
}

fn run(name: &str, report: Option<&Report>, markdown: &Markdown) -> Markup {
    let (state, label) = match report {
        None => ("running", "running"),
        Some(report) if report.succeeded() => ("completed", "done"),
        Some(_) => ("error", "stopped"),
    };
    html! {
        details.card open data-tool="workflow" {
            summary { span.tool { "workflow" } span.subject { (name) } span.state data-state=(state) { (label) } }
            @if let Some(report) = report {
                (preformatted("output", &report.to_string()))
                @match report.value.as_str() {
                    Some(text) => (markdown.render(text)),
                    None if report.value.is_null() => {},
                    None => (markdown.code("json", &format!("{:#}", report.value))),
                }
            }
        }
    }
}

fn ending(TurnEnd { turn, reason, .. }: &TurnEnd) -> Markup {
    let note = match reason {
        Ending::MaxTokens => "A reply was cut off at the output limit",
        Ending::Blocked => "A plugin refused this input",
        Ending::Interrupted => "Interrupted",
        Ending::Aborted { .. } => "Stopped",
        _ => "",
    };
    html! {
        @if let Ending::Error { error } | Ending::Budget { error } = reason {
            .failure {
                strong { @if matches!(reason, Ending::Budget { .. }) { "Out of budget" } @else { "The turn failed" } }
                p { (error.message) " " code { (error.code) } }
                @if error.code == troupe_messages::llm::code::AUTH { a href="#/settings" { "Check the key in Settings" } }
            }
        }
        .turn-end {
            span { "Turn " (turn) @if !note.is_empty() { " · " (note) } }
            button.quiet type="button" data-action="fork" data-turn=(turn) { "Fork from here" }
        }
    }
}
