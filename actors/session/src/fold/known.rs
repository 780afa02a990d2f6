//! The event types that need no registration.

use troupe_messages::log::Record;
use troupe_messages::records::AssistantChunk;

pub(crate) const CHUNK: &str = AssistantChunk::TYPE;

/// troupe's own and dsh's, most frequent first. dsh marks few of its types as ignorable.
const KNOWN: &[&str] = &[
    CHUNK,
    "assistant/message",
    "tool/call",
    "tool/result",
    "step/start",
    "step/end",
    "user/message",
    "agent/inbox/spliced",
    "turn/start",
    "turn/end",
    "system/message",
    "assistant/attempt",
    "request/header",
    "request/context",
    "agent/options",
    "agent-preset/selected",
    "approval/asked",
    "approval/decided",
    "approval/policy",
    "budget/set",
    "command/done",
    "command/run",
    "compaction/end",
    "compaction/prune",
    "compaction/start",
    "compaction/summary",
    "feedback/record",
    "goal/change",
    "hook/invoked",
    "hook/result",
    "job/registered",
    "job/settled",
    "llm/retry",
    "llm/retry-started",
    "permission/preset",
    "plan/mode",
    "sandbox/mode",
    "schedule/change",
    "session-log-deepseek/delivery-accepted",
    "session/end-seed",
    "session/title",
    "session/title-llm-request",
    "subagent/catalog",
    "subagent/descriptor",
    "team/member",
    "team/message/delivered",
    "team/message/queued",
    "team/task",
    "todo/write",
    "tool-workflow/agent-end",
    "tool-workflow/agent-start",
    "tool-workflow/run-end",
    "tool-workflow/run-start",
    "tool/code-dispatch",
    "tool/code-dispatch-start",
    "tool/ptc-dispatch",
    "tool/ptc-dispatch-start",
    "web/deepseek-search-llm-request",
    "working-directory/change",
];

pub(super) fn is_known(kind: &str) -> bool {
    KNOWN.contains(&kind)
}
