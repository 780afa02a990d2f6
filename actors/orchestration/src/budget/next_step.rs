//! A step reserves as its model is chosen, because the cap on its reply has to be in the log before the request is.
//! The reservation, or the refusal, waits here in between. If it is lost, the request reserves anew.

use troupe_kernel::{Actor, Reply};
use troupe_messages::agent::Agent;
use troupe_messages::llm::Failure;

use super::reservation::Reservation;

type Outcome = Result<Reservation, Failure>;

struct NextStep(Option<Outcome>);

enum Message {
    Put(Box<Outcome>),
    Take(Reply<Option<Outcome>>),
}

impl Actor for NextStep {
    type Message = Message;

    fn handle(&mut self, message: Message) {
        match message {
            Message::Put(outcome) => self.0 = Some(*outcome),
            Message::Take(reply) => _ = reply.send(self.0.take()),
        }
    }
}

pub(super) fn put(agent: &Agent, outcome: Outcome) {
    agent.ctx().find_or_spawn("budget-next-step", |_| async { Ok(NextStep(None)) }).tell(Message::Put(outcome.into()));
}

pub(super) async fn take(agent: &Agent) -> Option<Outcome> {
    let next_step = agent.ctx().find::<NextStep>()?;
    next_step.ask(Message::Take).await.ok()?
}
