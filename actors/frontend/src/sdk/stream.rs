//! The order of frames on standard output, in which a session's notifications can be held back behind a response.

use std::collections::HashMap;

use tokio::sync::oneshot;
use troupe_messages::ids::{Seq, SessionId};

use crate::outbox::Renderer;

pub(super) enum Message {
    Frame(Vec<u8>),
    Notifications { session: SessionId, first_seq: Option<Seq>, frames: Vec<u8> },
    Hold(SessionId),
    FirstHeld(SessionId, oneshot::Sender<Option<Seq>>),
    Discard(SessionId),
    Release(SessionId),
}

#[derive(Default)]
pub(super) struct Stream {
    held: HashMap<SessionId, Held>,
}

#[derive(Default)]
struct Held {
    frames: Vec<u8>,
    first_seq: Option<Seq>,
}

impl Renderer for Stream {
    type Message = Message;

    fn render(&mut self, message: Message, out: &mut Vec<u8>) {
        match message {
            Message::Frame(frame) => out.extend(frame),
            Message::Notifications { session, first_seq, frames } => match self.held.get_mut(&session) {
                Some(held) => {
                    held.frames.extend(frames);
                    held.first_seq = held.first_seq.or(first_seq);
                }
                None => out.extend(frames),
            },
            Message::Hold(session) => _ = self.held.insert(session, Held::default()),
            Message::FirstHeld(session, reply) => {
                _ = reply.send(self.held.get(&session).and_then(|held| held.first_seq))
            }
            Message::Discard(session) => _ = self.held.remove(&session),
            Message::Release(session) => out.extend(self.held.remove(&session).unwrap_or_default().frames),
        }
    }
}
