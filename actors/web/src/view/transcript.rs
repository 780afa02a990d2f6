//! Folds a log into the entries of a conversation. The result depends on the events alone, and not on
//! how they were batched, which is why a page looks the same after a reload.

use std::collections::{BTreeSet, HashMap};

use serde::Serialize;
use serde_json::Value;
use troupe_messages::frontend::retry;
use troupe_messages::ids::Seq;
use troupe_messages::llm::Chunk;
use troupe_messages::log::{Event, Record, SurfaceOp};
use troupe_messages::records::{
    ActorRestarted, AssistantAttempt, AssistantChunk, AssistantMessage, EndSeed, InputSetAside, ToolCalled, ToolResult,
    TurnEnd, UserMessage,
};
use troupe_messages::store::Salvaged;
use troupe_messages::workflow::{Report, RunEnd, RunPause, RunStart};

use super::Markdown;
use super::cards::{Card, text};
use super::entries::{Entry, Reply, Tone};
use crate::digest::data;

pub(crate) struct Transcript {
    /// The reader has what the events before this one made.
    from: Seq,
    /// The most entries in the first update.
    last: Option<usize>,
    entries: Vec<Entry>,
    changed: BTreeSet<usize>,
    /// The places of calls, approvals, commands and runs, by their ids.
    places: HashMap<String, usize>,
    /// The place of the reply that is streaming.
    draft: Option<usize>,
    /// The seq of the event in hand, and the one after the newest that a crash cannot lose.
    seq: Seq,
    durable: Seq,
}

/// The entries that have changed. Each takes the place of the one with its index.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Update {
    entries: Vec<Rendered>,
    /// How many the conversation has now. Those past it are gone.
    length: usize,
    /// Where to resume.
    next_seq: Seq,
}

#[derive(Debug, PartialEq, Serialize)]
struct Rendered {
    index: usize,
    html: String,
}

impl Transcript {
    pub(crate) fn new(from: Seq, last: usize) -> Self {
        let (entries, changed, places, draft) = Default::default();
        Self { from, last: Some(last).filter(|_| from == 0), entries, changed, places, draft, seq: 0, durable: 0 }
    }

    pub(crate) fn advance(&mut self, events: &[Event], markdown: &Markdown) -> Update {
        for event in events {
            self.seq = event.seq;
            if !event.is::<AssistantChunk>() {
                self.durable = event.seq + 1;
            }
            self.fold(event);
        }
        let length = self.entries.len();
        let first = self.last.take().map_or(0, |last| length.saturating_sub(last));
        let render = |&index: &usize| Rendered { index, html: self.entries[index].render(markdown).into_string() };
        let entries = self.changed.range(first..).map(render).collect();
        self.changed.clear();
        Update { entries, length, next_seq: self.durable }
    }

    /// Gives nothing for an event that is malformed or not shown.
    fn fold(&mut self, event: &Event) -> Option<()> {
        // Compaction rewrites what the model sees, not what was said.
        if matches!(event.surface_op, Some(SurfaceOp::Replace(_))) {
            return None;
        }
        match &*event.kind {
            UserMessage::TYPE => {
                let UserMessage(message) = event.parse()?;
                // The agent's standing context is in the trajectory.
                (message.source.detail("form") != Some("snapshot")).then(|| self.push(Entry::Input(message)))?;
            }
            AssistantChunk::TYPE => match event.parse::<AssistantChunk>()?.chunk {
                Chunk::TextDelta { text, .. } => self.reply()?.text += &text,
                Chunk::ReasoningDelta { text, .. } => self.reply()?.reasoning += &text,
                _ => {}
            },
            AssistantMessage::TYPE => self.conclude(Reply::of(&event.parse::<AssistantMessage>()?.message))?,
            AssistantAttempt::TYPE if self.draft.is_some() => self.conclude(Reply::default())?,
            ToolCalled::TYPE => {
                let ToolCalled { call_id, name, arguments, .. } = event.parse()?;
                let arguments = serde_json::from_str(&arguments).unwrap_or(Value::String(arguments));
                let card = Card { name, arguments, asking: false, verdict: None, result: None };
                self.push_as(call_id.as_str(), Entry::Call(Box::new(card)));
            }
            ToolResult::TYPE => {
                let result: ToolResult = event.parse()?;
                let card = self.card(result.message.tool_call_id.clone()?.as_str())?;
                card.result = Some(result);
            }
            TurnEnd::TYPE => drop(self.push(Entry::End(event.parse()?))),
            RunStart::TYPE => {
                // A run that the model started has its call's card.
                let start = event.parse::<RunStart>().filter(|start| start.call_id.is_none())?;
                self.push_as(start.run_id.as_str(), Entry::Run { name: start.workflow.name, report: None });
            }
            RunEnd::TYPE | RunPause::TYPE => {
                let ended: Report = data(event)?;
                let Entry::Run { report, .. } = self.change(ended.run_id.as_str())? else { return None };
                *report = Some(Box::new(ended));
            }
            "approval/asked" | "approval/decided" => self.approval(&data(event)?)?,
            "command/run" | "command/done" => self.command(&data(event)?)?,
            _ => drop(note(event).map(|(tone, text)| self.push(Entry::Note { tone, text }))),
        }
        Some(())
    }

    fn approval(&mut self, data: &Value) -> Option<()> {
        let id = text(&data["id"]);
        if let Some(call) = data["callId"].as_str() {
            self.places.insert(id.to_owned(), *self.places.get(call)?);
        }
        let card = self.card(id)?;
        card.verdict = data["outcome"].as_str().map(String::from);
        card.asking = card.verdict.is_none();
        Some(())
    }

    fn command(&mut self, data: &Value) -> Option<()> {
        let id = text(&data["commandId"]);
        if let Some(name) = data["name"].as_str() {
            let line = format!("/{name} {}", text(&data["args"])).trim_end().to_owned();
            self.push_as(id, Entry::Command { line, outcome: None });
        } else if let Entry::Command { outcome, .. } = self.change(id)? {
            *outcome = Some((data["kind"] == "success", text(&data["text"]).to_owned()));
        }
        Some(())
    }

    /// The reply that is streaming, begun now if there is none.
    fn reply(&mut self) -> Option<&mut Reply> {
        let begin = |this: &mut Self| this.push(Entry::Reply(Reply { streaming: true, ..Reply::default() }));
        let place = self.draft.unwrap_or_else(|| begin(self));
        self.draft = Some(place);
        let Entry::Reply(reply) = self.touch(place) else { return None };
        Some(reply)
    }

    fn conclude(&mut self, reply: Reply) -> Option<()> {
        *self.reply()? = reply;
        self.draft = None;
        Some(())
    }

    fn card(&mut self, id: &str) -> Option<&mut Card> {
        let Entry::Call(card) = self.change(id)? else { return None };
        Some(card)
    }

    fn push(&mut self, entry: Entry) -> usize {
        let place = self.entries.len();
        self.entries.push(entry);
        self.touch(place);
        place
    }

    fn push_as(&mut self, id: &str, entry: Entry) {
        let place = self.push(entry);
        self.places.insert(id.to_owned(), place);
    }

    fn change(&mut self, id: &str) -> Option<&mut Entry> {
        Some(self.touch(*self.places.get(id)?))
    }

    fn touch(&mut self, place: usize) -> &mut Entry {
        if self.seq >= self.from {
            self.changed.insert(place);
        }
        &mut self.entries[place]
    }
}

/// What a person should know of that is no part of the exchange itself.
fn note(event: &Event) -> Option<(Tone, String)> {
    let warning = |text: String| Some((Tone::Warning, text));
    match &*event.kind {
        EndSeed::TYPE => event.parse::<EndSeed>()?.inherited.then(|| (Tone::Plain, "Forked here".to_owned())),
        "compaction/summary" => Some((Tone::Plain, "Earlier messages were summarised, to make room".to_owned())),
        ActorRestarted::TYPE => {
            let ActorRestarted { actor, cause, .. } = event.parse()?;
            warning(format!("{actor} was restarted: {cause}"))
        }
        InputSetAside::TYPE => warning(format!("Input was set aside: {}", event.parse::<InputSetAside>()?.cause)),
        Salvaged::TYPE => warning(format!("The log was damaged: {}", event.parse::<Salvaged>()?.damage)),
        _ => warning(retry(event)?),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use serde_json::json;

    use super::*;

    fn log() -> Vec<Event> {
        let message = |role: &str, text: &str| json!({"id": "m", "role": role, "source": {"kind": role}, "toolCallId": "c", "content": [{"type": "text", "text": text}]});
        let chunk = |text: &str| json!({"chunk": {"type": "text-delta", "index": 0, "text": text}});
        let events = [
            ("user/message", message("user", "hi")),
            ("assistant/chunk", chunk("lost")),
            ("assistant/attempt", json!({})),
            ("assistant/chunk", chunk("**he")),
            ("assistant/chunk", chunk("llo**")),
            ("assistant/message", json!({"message": message("assistant", "**hello**")})),
            ("tool/call", json!({"callId": "c", "name": "bash", "arguments": r#"{"command": "ls"}"#})),
            ("approval/asked", json!({"id": "a", "callId": "c"})),
            ("approval/decided", json!({"id": "a", "outcome": "allowed-once"})),
            ("tool/result", json!({"message": message("tool", "a.txt")})),
            ("turn/end", json!({"reason": {"kind": "completed"}})),
        ];
        let event = |((kind, mut data), seq): ((&'static str, Value), Seq)| {
            (data["turn"], data["step"]) = (1.into(), 1.into());
            Event::new(kind, seq, 0, serde_json::value::to_raw_value(&data).unwrap())
        };
        events.into_iter().zip(0..).map(event).collect()
    }

    fn page(updates: impl IntoIterator<Item = Update>) -> String {
        let entries = updates.into_iter().flat_map(|update| update.entries);
        entries.map(|entry| (entry.index, entry.html)).collect::<BTreeMap<_, _>>().into_values().collect()
    }

    #[test]
    fn a_page_is_the_same_wherever_its_stream_was_split_or_resumed() {
        let (log, markdown) = (log(), Markdown::default());
        let whole = page([Transcript::new(0, 100).advance(&log, &markdown)]);
        assert!(whole.contains("<strong>hello</strong>") && whole.contains("allowed once") && whole.contains("a.txt"));
        assert!(!whole.contains("lost"));
        for split in 0..log.len() {
            let mut live = Transcript::new(0, 100);
            assert_eq!(page([&log[..split], &log[split..]].map(|part| live.advance(part, &markdown))), whole);

            let before = Transcript::new(0, 100).advance(&log[..split], &markdown);
            let after = Transcript::new(before.next_seq, 100).advance(&log, &markdown);
            assert_eq!(page([before, after]), whole);
        }
    }
}
