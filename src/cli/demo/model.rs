//! The demo's scripted model. It keeps a record of its replies, as a provider's bill would.

use std::fs::File;
use std::io::{self, Write};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::{FutureExt, StreamExt};
use serde_json::json;
use troupe::messages::content::Role;
use troupe::messages::ids::SessionId;
use troupe::messages::llm::{Adapter, Chunk, Chunks, Request};
use troupe::testing::{Gate, Reply, ScriptedModel};

use super::folder::Folder;

/// A file beside the project, which the sandbox must keep a command from writing.
pub(super) const OUTSIDE: &str = "outside.txt";
/// The agent whose actor is crashed.
const VICTIM: usize = 20;
/// How many agents finish before the kill.
const SURVIVORS: usize = 60;

/// Gates that hold agents in mid-reply, for the crash and for the kill.
#[derive(Clone, Default)]
pub(super) struct Gates {
    pub(super) crash: Gate,
    pub(super) victim: Arc<OnceLock<SessionId>>,
    pub(super) kill: Gate,
}

#[derive(Clone)]
pub(super) struct Model {
    script: ScriptedModel,
    record: Arc<File>,
}

impl Model {
    pub(super) fn new(folder: &Folder, gates: Option<Gates>) -> io::Result<Self> {
        let script = ScriptedModel::from_fn(move |request| match agent_number(request) {
            Some(number) => sign_the_ledger(request, number, gates.as_ref()),
            None => add_quick_start(request),
        });
        Ok(Self { script, record: Arc::new(File::options().create(true).append(true).open(folder.replies())?) })
    }
}

impl Adapter for Model {
    fn stream(&self, request: Request) -> Chunks {
        let number = agent_number(&request);
        let step = step(&request);
        let record = self.record.clone();
        let note = move |what: &str| {
            if let Some(number) = number {
                // A line that is lost shows as missing work in the closing count.
                let _ = (&*record).write_all(format!("{what} {number} {step}\n").as_bytes());
            }
        };
        note("began");
        let reply = self.script.stream(request).inspect(move |chunk| {
            if matches!(chunk, Ok(Chunk::Finish { .. })) {
                note("finished");
            }
        });
        // Slow and uneven enough to watch.
        let pause = Duration::from_millis(150 + 37 * (number.unwrap_or(0) % 7) as u64);
        async move { tokio::time::sleep(pause).map(|()| reply).await }.flatten_stream().boxed()
    }
}

fn add_quick_start(request: &Request) -> Reply {
    let results = results(request);
    let read = |file: &str| json!({"file_path": file});
    let bash = |description: &str, command: &str| json!({"description": description, "command": command});
    match step(request) {
        0 => Reply::say("First I will look at the project.")
            .and_call("read", read("package.json"))
            .and_call("read", read("README.md")),
        1 => {
            let section = "## Quick Start\n\n    npm install\n    npm start\n\n## License";
            Reply::call("edit", json!({"file_path": "README.md", "old_string": "## License", "new_string": section}))
        }
        2 => Reply::say("Now the linter, and a write outside the project to show the sandbox.")
            .and_call("bash", bash("Run the linter", "sh lint.sh"))
            .and_call("bash", bash("Try the sandbox", &format!("echo hello > ../{OUTSIDE}"))),
        _ => match &results[..] {
            [.., lint, escape] if lint.starts_with("lint passed") => Reply::say(format!(
                "I added a Quick Start section to README.md.\nThe linter says: {}\nThe write outside the project got: {}",
                lint.trim(),
                escape.lines().find(|line| line.contains(OUTSIDE)).unwrap_or(escape)
            )),
            [.., lint, _] => Reply::fail("DEMO_FAILED", lint),
            _ => Reply::fail("DEMO_FAILED", "the commands gave no results"),
        },
    }
}

fn sign_the_ledger(request: &Request, number: usize, gates: Option<&Gates>) -> Reply {
    if step(request) == 0 {
        return Reply::call("bash", json!({"description": "Sign", "command": format!("echo {number} >> ledger")}));
    }
    let reply = Reply::say(format!("Agent {number} has signed.")).chunks(4);
    match (gates, &request.agent) {
        (Some(gates), Some(agent)) if number == VICTIM => {
            gates.victim.get_or_init(|| agent.id().clone());
            reply.held(&gates.crash)
        }
        (Some(gates), _) if number > SURVIVORS => reply.held(&gates.kill),
        _ => reply,
    }
}

fn agent_number(request: &Request) -> Option<usize> {
    request.history.iter().find_map(|node| {
        let text = node.message.text();
        text.split_once("the ledger as agent ")?.1.split_whitespace().next()?.parse().ok()
    })
}

fn step(request: &Request) -> usize {
    request.history.iter().filter(|node| node.message.role == Role::Assistant).count()
}

fn results(request: &Request) -> Vec<String> {
    request.history.iter().filter(|node| node.message.role == Role::Tool).map(|node| node.message.text()).collect()
}
