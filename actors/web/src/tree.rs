//! A tree of agents, with the state and cost of each.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use serde::Serialize;
use serde_json::Value;
use troupe_messages::agent::Agents;
use troupe_messages::ids::SessionId;
use troupe_messages::llm::{CallConfig, Llm, Price, Usage};
use troupe_messages::log::Header;
use troupe_messages::records::Ending;
use troupe_messages::session::SessionError;
use troupe_messages::subagent::Budget;

use crate::digest::{Child, Digest};
use crate::error::Result;
use crate::hub::Hub;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Member {
    pub(crate) id: SessionId,
    parent: Option<SessionId>,
    depth: usize,
    label: Option<String>,
    pub(crate) state: &'static str,
    steps: u64,
    pub(crate) usage: Usage,
    /// US dollars, for the models whose price is known.
    pub(crate) cost: f64,
    /// Whether it used a model whose price is not.
    pub(crate) unpriced: bool,
    budget: Option<Budget>,
    spent: Option<Value>,
    restarts: u32,
}

/// What one walk over a tree looks up only once.
struct Survey<'a> {
    hub: &'a Hub,
    agents: Arc<dyn Agents>,
    asking: HashSet<SessionId>,
    prices: HashMap<(String, String), Option<Price>>,
}

impl Hub {
    /// The agent and all below it, each after its owner.
    pub(crate) async fn tree(&self, top: &SessionId) -> Result<Vec<Member>> {
        let asking = self.asks.pending().iter().map(|ask| ask.agent().clone()).collect();
        let mut survey = Survey { hub: self, agents: self.agents().await?, asking, prices: HashMap::new() };
        let (mut members, mut seen) = (Vec::new(), HashSet::new());
        let mut stack = vec![(top.clone(), 0, None::<(SessionId, Child)>)];
        while let Some((id, depth, owner)) = stack.pop() {
            // An id can be removed and used again, which may close a circle.
            if !seen.insert(id.clone()) {
                continue;
            }
            // One damaged log does not hide the rest of the tree.
            let digest = self.digest(&id).await.unwrap_or_default();
            let below = digest.own.children.iter().rev();
            stack.extend(below.map(|child| (child.id.clone(), depth + 1, Some((id.clone(), child.clone())))));
            members.push(survey.member(id, depth, owner, &digest));
        }
        Ok(members)
    }

    /// A session's header. A queued subagent has no log yet, and is given the header that it will have.
    pub(crate) async fn header(&self, id: &SessionId) -> Result<Header> {
        let missing = match self.sessions().await?.header(id).await {
            Err(missing @ SessionError::NotFound(_)) => missing,
            found => return Ok(found?),
        };
        for parent in self.agents().await?.loaded() {
            if self.digest(parent.id()).await?.own.has_child(id) {
                let mut header = Header::new(id.clone(), parent.cwd());
                header.parent_session = Some(parent.id().clone());
                header.delegation_depth = parent.header().delegation_depth + 1;
                return Ok(header);
            }
        }
        Err(missing.into())
    }

    /// The agents above a session, from the root down.
    pub(crate) async fn owners(&self, header: &Header) -> Result<Vec<SessionId>> {
        let (sessions, mut owners, mut owner) = (self.sessions().await?, Vec::new(), header.owner().cloned());
        // Bounded by the depth, so that damaged headers that name each other cannot loop.
        while let Some(id) = owner.filter(|_| owners.len() < header.delegation_depth as usize) {
            owner = sessions.header(&id).await?.owner().cloned();
            owners.insert(0, id);
        }
        Ok(owners)
    }
}

impl Survey<'_> {
    fn member(&mut self, id: SessionId, depth: usize, owner: Option<(SessionId, Child)>, digest: &Digest) -> Member {
        let (parent, child) = owner.unzip();
        let mut member = Member {
            state: self.state(&id, digest, child.as_ref()),
            label: child.map(|child| child.label).or_else(|| digest.options.label.clone().or(digest.title.clone())),
            steps: digest.own.steps,
            usage: Usage::default(),
            cost: 0.0,
            unpriced: false,
            budget: digest.own.budget.clone(),
            spent: digest.own.spent.clone(),
            restarts: digest.own.restarts,
            id,
            parent,
            depth,
        };
        for (route, usage) in &digest.own.usage {
            member.usage += *usage;
            match usage.cost(self.price(route)) {
                Some(cost) => member.cost += cost,
                None => member.unpriced = true,
            }
        }
        member
    }

    fn state(&self, id: &SessionId, digest: &Digest, child: Option<&Child>) -> &'static str {
        let agent = self.agents.get(id);
        let delegating = digest.own.runs.any_going() || digest.own.children.iter().any(Child::owes_work);
        let ending = child.and_then(|child| child.ending.as_ref()).or(digest.ending.as_ref());
        match agent {
            _ if self.asking.contains(id) => "asking",
            Some(agent) if agent.is_running() => "running",
            _ if digest.own.runs.any_paused() => "budget",
            Some(_) if delegating => "waiting",
            _ if child.is_some_and(Child::owes_work) => "queued",
            None if child.is_none() && (digest.in_turn || delegating) => "unfinished",
            _ => ending.map_or("idle", Ending::kind),
        }
    }

    fn price(&mut self, route: &(String, String)) -> Option<Price> {
        let ctx = &self.hub.ctx;
        let look_up =
            || ctx.service::<dyn Llm>().ok()?.resolve(ctx, &mut CallConfig::new(&route.0, &route.1)).ok()?.price;
        *self.prices.entry(route.clone()).or_insert_with(look_up)
    }
}
