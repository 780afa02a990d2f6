//! What a person does to a task that exists. A client never opens its log: it sends letters.

use std::sync::Arc;

use serde::Serialize;
use troupe_kernel::{Ctx, Fault};
use troupe_messages::content::Message;
use troupe_messages::frontend::complain;
use troupe_messages::host::Host;
use troupe_messages::ids::{MessageId, SessionId};
use troupe_messages::log::Header;
use troupe_messages::policy::Verdict;
use troupe_messages::records::Cause;
use troupe_messages::session::{SessionError, Sessions};
use troupe_text::quoted;

use super::outcome::Phase;
use super::submit::{Limits, read_prompt};
use crate::brief::{Ask, Brief, letter_key};
use crate::desk::Desk;
use crate::link::{Address, Link};
use crate::task::{Kind, Letter};

pub(super) struct Client {
    pub(super) ctx: Ctx,
    pub(super) link: Link,
    pub(super) desk: Arc<Desk>,
    pub(super) sessions: Arc<dyn Sessions>,
}

impl Client {
    pub(super) async fn connect(ctx: Ctx) -> Result<Self, Fault> {
        let (host, name) = (ctx.service::<Host>()?, crate::worker::process_name());
        let (store, link) = tokio::join!(super::check_store(&ctx), Link::connect(&host, &name));
        store?;
        Ok(Self { link: link?, desk: Desk::new(ctx.clone()), sessions: ctx.service()?, ctx })
    }

    /// The header of the task that a person named.
    pub(super) async fn task(&self, id: &str) -> Result<Header, Fault> {
        let header = match self.sessions.header(&id.trim().into()).await {
            Err(SessionError::NotFound(id)) => {
                return Err(
                    format!("there is no task {id}; `troupe cluster status` lists those that are running").into()
                );
            }
            header => header?,
        };
        match header.owner() {
            Some(owner) => Err(format!("{id} is a subagent; name its parent, {owner}").into()),
            None => Ok(header),
        }
    }

    /// A session that was made on one machine has none, and runs on the default queue.
    pub(super) async fn brief(&self, id: &SessionId) -> Result<Brief, Fault> {
        Ok(self.desk.read(&Brief::key(id)).await?.unwrap_or_default())
    }

    pub(super) async fn asks(&self, task: &Header) -> Result<Vec<Ask>, Fault> {
        Ok(self.desk.read(&Ask::key(&task.id)).await?.unwrap_or_default())
    }

    pub(super) async fn cancel(&self, task: &Header) -> Result<(), Fault> {
        let to = Address::of(task);
        // One that was given up in mid-work may have children that are still running.
        if self.link.progress(&to).await?.is_none() && self.look_at(task).await?.state != Phase::Halted {
            complain(&format!("task {} is not running", task.id));
            return Ok(());
        }
        self.post(&to, Kind::Cancel { cause: Cause::user() }, None::<()>).await
    }

    pub(super) async fn send(&self, task: &Header, words: Vec<String>, steer: bool) -> Result<(), Fault> {
        let kind = if steer { Kind::Steer } else { Kind::Prompt };
        self.post(&Address::of(task), kind, Some(Message::user(read_prompt(words).await?))).await
    }

    pub(super) async fn resume(&self, task: &Header, limits: &Limits) -> Result<(), Fault> {
        let state = self.sessions.inspect(&task.id, None).await?;
        let budget = limits.over(state.own().next_back().unwrap_or_default());
        self.post(&Address::of(task), Kind::Continue, budget).await
    }

    pub(super) async fn answer(&self, task: &Header, ask: &str, verdict: Verdict) -> Result<(), Fault> {
        let Some(Ask { id, session, .. }) = self.asks(task).await?.into_iter().find(|open| open.id == ask) else {
            let status = format!("troupe cluster status {}", quoted(task.id.as_str()));
            return Err(format!("no request {ask} waits for approval; `{status}` shows those that do").into());
        };
        let to = if session == task.id { Address::of(task) } else { Address::of_child(&session) };
        self.post(&to, Kind::Answer { ask: id, verdict }, None::<()>).await
    }

    async fn post(&self, to: &Address, kind: Kind, note: Option<impl Serialize>) -> Result<(), Fault> {
        let (id, brief) = (MessageId::random().to_string(), self.brief(to.session()).await?);
        if let Some(note) = note {
            self.desk.write(letter_key(to.session(), &id), &note).await?;
        }
        Ok(self.link.post(to, &brief, Some(Letter { id, kind })).await?)
    }
}
