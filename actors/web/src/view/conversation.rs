//! Lays a transcript out as the numbered items of a page. The result depends on the events alone, and not on
//! how they were batched, which is why a page looks the same after a reload.

use std::collections::{BTreeSet, HashMap};

use serde::Serialize;
use troupe_client::transcript::{Entry, Part, Topic, Transcript};
use troupe_messages::ids::Seq;
use troupe_messages::log::Event;
use troupe_messages::records::AssistantChunk;

use super::Markdown;
use super::cards::Card;
use super::items::{Item, Reply};

#[derive(Default)]
pub(crate) struct Conversation {
    /// The reader has what the events before this one made.
    from: Seq,
    /// The most items in the first update.
    last: Option<usize>,
    transcript: Transcript,
    items: Vec<Item>,
    changed: BTreeSet<usize>,
    /// The places of calls, commands and runs, by their ids.
    places: HashMap<String, usize>,
    /// The place of the reply that is streaming.
    draft: Option<usize>,
    /// The seq of the event in hand.
    seq: Seq,
    /// The seq after the newest that a crash cannot lose.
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

impl Conversation {
    pub(crate) fn new(from: Seq, last: usize) -> Self {
        Self { from, last: Some(last).filter(|_| from == 0), ..Self::default() }
    }

    pub(crate) fn advance(&mut self, events: &[Event], markdown: &Markdown) -> Update {
        for event in events {
            self.seq = event.seq;
            if !event.is::<AssistantChunk>() {
                self.durable = event.seq + 1;
            }
            if let Some(entry) = self.transcript.apply(event) {
                self.place(entry);
            }
        }
        let length = self.items.len();
        let first = self.last.take().map_or(0, |last| length.saturating_sub(last));
        let render = |&index: &usize| Rendered { index, html: self.items[index].render(markdown).into_string() };
        let entries = self.changed.range(first..).map(render).collect();
        self.changed.clear();
        Update { entries, length, next_seq: self.durable }
    }

    /// Gives nothing for an entry that has no place on the page.
    fn place(&mut self, entry: Entry) -> Option<()> {
        match entry {
            // The agent's standing context is in the trajectory.
            Entry::Input(message) if message.source.detail("form") != Some("snapshot") => {
                self.push(Item::Input(message))
            }
            Entry::Delta { part: Part::Text, text, .. } => self.draft()?.text += &text,
            Entry::Delta { part: Part::Reasoning, text, .. } => self.draft()?.reasoning += &text,
            Entry::Reply(reply) => self.replace_draft(Reply::of(&reply.message))?,
            Entry::Attempt(_) if self.draft.is_some() => self.replace_draft(Reply::default())?,
            Entry::Call(call) => self.push_as(call.id.to_string(), Item::Call(Box::new(Card::new(call)))),
            Entry::Approval { call, verdict } => {
                let card = self.card(call.as_str())?;
                card.asking = verdict.is_none();
                card.verdict = verdict;
            }
            Entry::Result { call, result } => self.card(call?.id.as_str())?.result = Some(result),
            Entry::Command { id, line } => self.push_as(id.to_string(), Item::Command { line, result: None }),
            Entry::CommandEnded { id, result: ended } => {
                let Item::Command { result, .. } = self.item(id.as_str())? else { return None };
                *result = Some(ended);
            }
            Entry::RunStarted { id, name } => self.push_as(id.to_string(), Item::Run { name, report: None }),
            Entry::RunStopped(stopped) => {
                let Item::Run { report, .. } = self.item(stopped.run_id.as_str())? else { return None };
                *report = Some(Box::new(stopped));
            }
            Entry::Note(note) if note.is_warning() || note.topic == Topic::History => self.push(Item::Note(note)),
            Entry::TurnEnded(end) => self.push(Item::End(end)),
            _ => return None,
        }
        Some(())
    }

    /// The reply that is streaming, begun now if there is none.
    fn draft(&mut self) -> Option<&mut Reply> {
        let place = *self.draft.get_or_insert(self.items.len());
        if place == self.items.len() {
            self.push(Item::Reply(Reply { streaming: true, ..Reply::default() }));
        }
        let Item::Reply(reply) = self.change(place) else { return None };
        Some(reply)
    }

    fn replace_draft(&mut self, reply: Reply) -> Option<()> {
        *self.draft()? = reply;
        self.draft = None;
        Some(())
    }

    fn card(&mut self, id: &str) -> Option<&mut Card> {
        let Item::Call(card) = self.item(id)? else { return None };
        Some(card)
    }

    fn push(&mut self, item: Item) {
        self.items.push(item);
        self.change(self.items.len() - 1);
    }

    fn push_as(&mut self, id: String, item: Item) {
        self.places.insert(id, self.items.len());
        self.push(item);
    }

    fn item(&mut self, id: &str) -> Option<&mut Item> {
        Some(self.change(*self.places.get(id)?))
    }

    /// The item at `place`, which the next update will carry.
    fn change(&mut self, place: usize) -> &mut Item {
        if self.seq >= self.from {
            self.changed.insert(place);
        }
        &mut self.items[place]
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use serde_json::{Value, json};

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
            ("approval/asked", json!({"id": "a", "callId": "c", "toolName": "bash", "reason": ""})),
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
        let whole = page([Conversation::new(0, 100).advance(&log, &markdown)]);
        assert!(whole.contains("<strong>hello</strong>") && whole.contains("allowed once") && whole.contains("a.txt"));
        assert!(!whole.contains("lost"));
        for split in 0..log.len() {
            let mut live = Conversation::new(0, 100);
            assert_eq!(page([&log[..split], &log[split..]].map(|part| live.advance(part, &markdown))), whole);

            let before = Conversation::new(0, 100).advance(&log[..split], &markdown);
            let after = Conversation::new(before.next_seq, 100).advance(&log, &markdown);
            assert_eq!(page([before, after]), whole);
        }
    }
}
