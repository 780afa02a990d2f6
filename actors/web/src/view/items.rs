//! The parts of a conversation, and how each looks.

use std::sync::Arc;

use maud::{Markup, html};
use troupe_client::transcript::Note;
use troupe_client::{Outcome, Status};
use troupe_messages::content::{Block, Message};
use troupe_messages::llm::code;
use troupe_messages::records::{Ending, TurnEnd};
use troupe_messages::workflow::Report;

use super::Markdown;
use super::cards::{Card, preformatted};

pub(super) enum Item {
    Input(Arc<Message>),
    Reply(Reply),
    Call(Box<Card>),
    Command { line: String, result: Option<Result<String, String>> },
    Note(Note),
    Run { name: String, report: Option<Box<Report>> },
    End(TurnEnd),
}

#[derive(Default)]
pub(super) struct Reply {
    pub(super) reasoning: String,
    pub(super) text: String,
    pub(super) streaming: bool,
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

impl Item {
    pub(super) fn render(&self, markdown: &Markdown) -> Markup {
        match self {
            Self::Input(message) => input(message),
            Self::Reply(reply) => reply.render(markdown),
            Self::Call(card) => card.render(markdown),
            Self::Command { line, result } => html! {
                .command-line.failed[matches!(result, Some(Err(_)))] {
                    code { (line) }
                    p { (result.as_ref().map_or("Running…", |(Ok(text) | Err(text))| text)) }
                }
            },
            Self::Note(note) => html! { p.note.warning[note.is_warning()] { (capitalised(&note.text)) } },
            Self::Run { name, report } => run(name, report.as_deref(), markdown),
            Self::End(end) => ending(end),
        }
    }
}

fn capitalised(text: &str) -> String {
    let mut letters = text.chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).collect()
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
    let outcome = report.map(|report| Outcome::of_workflow(Some(report.clone())));
    let label = outcome.as_ref().map_or("running", Outcome::name).replace('-', " ");
    let state = outcome.map_or(Status::Running, Status::from).name();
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
                @if error.code == code::AUTH { a href="#/settings" { "Check the key in Settings" } }
            }
        }
        .turn-end {
            span { "Turn " (turn) @if !note.is_empty() { " · " (note) } }
            button.quiet type="button" data-action="fork" data-turn=(turn) { "Fork from here" }
        }
    }
}
