//! Model-visible means logged: a step's request holds what its agent's log says, and nothing else.

use std::sync::Arc;

use troupe_messages::llm::{Failure, Purpose, Request, code};
use troupe_messages::session::State;

/// Refuses a step that the log does not explain.
pub(crate) fn check(request: &Request) -> Result<(), Failure> {
    if request.purpose != Purpose::Step {
        return Ok(());
    }
    let part = match &request.agent {
        Some(agent) => unlogged_part(request, &agent.session().state()),
        None => Some("agent"),
    };
    part.map_or(Ok(()), |part| {
        let message = format!(
            "the session log does not explain this request's {part}; \
             a plugin must log what it wants the model to see instead of editing the request"
        );
        Err(Failure::new(code::UNLOGGED_REQUEST, message))
    })
}

fn unlogged_part(request: &Request, state: &State) -> Option<&'static str> {
    let Some(prefix) = &state.prefix else { return Some("settings") };
    let same_system = match (&request.system, &state.system) {
        (Some(sent), Some(logged)) => same(sent, &logged.message),
        (sent, logged) => sent.is_none() && logged.is_none(),
    };
    let parts = [
        ("history", same(&request.history, &state.history)),
        ("system prompt", same_system),
        ("tools", same(&request.tools, &prefix.tools)),
        ("settings", request.config == prefix.config),
    ];
    parts.into_iter().find_map(|(part, logged)| (!logged).then_some(part))
}

/// The loop passes on the very values that it logged, so the pointers nearly always decide.
fn same<T: PartialEq>(sent: &Arc<T>, logged: &Arc<T>) -> bool {
    Arc::ptr_eq(sent, logged) || sent == logged
}

#[cfg(test)]
mod tests {
    use troupe_messages::content::{Message, Node};
    use troupe_messages::llm::{CallConfig, ToolSet, ToolSpec};
    use troupe_messages::records::RequestPrefix;

    use super::*;

    #[test]
    fn each_unlogged_part_is_named_and_an_equal_copy_passes() {
        let mut state = State::default();
        state.history = Arc::new(vec![Node::new(2, Arc::new("hello".into()))]);
        state.system = Some(Node::new(1, Arc::new("be brief".into())));
        state.prefix = Some(RequestPrefix::new(CallConfig::new("p", "m"), Arc::default()));
        let after = |edit: fn(&mut Request)| {
            let mut request = Request::new(Purpose::Step, CallConfig::new("p", "m"), state.history.clone());
            request.system = state.system.clone().map(|node| node.message);
            edit(&mut request);
            unlogged_part(&request, &state)
        };

        assert_eq!(after(|_| {}), None);
        assert_eq!(after(|request| request.history = Arc::new(request.history.to_vec())), None);
        let smuggle = |request: &mut Request| {
            Arc::make_mut(&mut request.history).push(Node::new(3, Arc::new(Message::user("psst"))));
        };
        assert_eq!(after(smuggle), Some("history"));
        assert_eq!(after(|request| request.system = None), Some("system prompt"));
        let add_tool = |request: &mut Request| {
            request.tools = Arc::new(ToolSet::new(vec![Arc::new(ToolSpec::new("extra", "", true.into()))]));
        };
        assert_eq!(after(add_tool), Some("tools"));
        assert_eq!(after(|request| request.config.max_tokens = Some(1)), Some("settings"));
    }
}
