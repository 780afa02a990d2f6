//! Has a released binary fill a home, and keeps it with what that binary reads from it, as a fixture of the log format.
//! `tests/fixtures/format-1/README.md` describes the result.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use troupe_lab::{Call, Fault, Process, Provider, Reply, Sdk, World, eventually, script};

/// Logs name their workspace, so it must be a path that any machine can have.
const WORKSPACE: &str = "/tmp/troupe-fixture";
const TRUSTED: &str = "/tmp/troupe-fixture-trusted";
const HOME: &str = "/tmp/troupe-fixture-home";
const PLAIN: &str = "- {id: session-persistence-jsonl, config: {compression: none}}";
const PNG: &str = "iVBORw0KGgoAAAANSUhEUgAAAAQAAAACCAAAAABawyK/AAAAC0lEQVR42mNggAEAAAoAAewkA7kAAAAASUVORK5CYII=";
/// The gate that holds work until its process is killed. It is never opened here.
const GATE: &str = "resumed";

fn main() -> std::io::Result<()> {
    let arguments: Vec<PathBuf> = std::env::args_os().skip(1).map(PathBuf::from).collect();
    let [binary, output] = &arguments[..] else { panic!("usage: record_home BINARY NEW_FOLDER") };
    fs::create_dir(output)?;
    for folder in [WORKSPACE, TRUSTED, HOME] {
        fs::create_dir(folder).unwrap_or_else(|error| panic!("cannot make {folder}: {error}"));
    }
    let provider = Provider::start();
    let mut world = World::new(binary, &provider);
    world.set_env("HOME", HOME).set_env("TROUPE_HOME", HOME).set_env("PATH", "/usr/bin:/bin");
    let stage = Stage { provider, world };

    let last_requests = stage.finished_work();
    stage.unfinished_work();
    stage.world.write(Path::new(TRUSTED).join(".mcp.json"), r#"{"mcpServers": {"quiet": {"command": "true"}}}"#);
    stage.world.run(["trust", TRUSTED]).success();

    for (from, to) in [(HOME, "home"), (TRUSTED, "trusted")] {
        Process::spawn(Command::new("cp").arg("-R").arg(from).arg(output.join(to))).wait().success();
    }
    let mut expected = stage.readings();
    expected["lastRequests"] = last_requests;
    let mut file = zstd::Encoder::new(fs::File::create(output.join("expected.json.zstd"))?, 19)?;
    writeln!(file, "{expected}")?;
    file.finish()?;
    [WORKSPACE, TRUSTED, HOME].into_iter().try_for_each(fs::remove_dir_all)
}

struct Stage {
    provider: Provider,
    world: World,
}

impl Stage {
    fn sdk(&self, patch: &str) -> Sdk {
        let patch = self.world.write("patch.yml", patch);
        let sdk = Sdk::spawn(self.world.profile("sdk").arg("--patch").arg(patch).current_dir(WORKSPACE));
        sdk.initialize(Path::new(WORKSPACE));
        sdk
    }

    /// Gives the body of the last request of each root session.
    fn finished_work(&self) -> Value {
        let mut last = json!({});
        let mut ask = |sdk: &Sdk, session: &str, blocks: Value, mut settings: Value| {
            (settings["sessionId"], settings["contentBlocks"]) = (session.into(), blocks);
            sdk.call("session/prompt", settings);
            assert_eq!(wait(sdk, session)["reason"]["kind"], "completed", "{session}");
            last[session] = self.provider.last_request().json();
        };
        let says = |name: &str, replies: Vec<Reply>| json!([{"type": "text", "text": script(name, replies)}]);
        let greeting = Path::new(WORKSPACE).join("greet.py");
        self.world.write(&greeting, "def greet():\n    return 'helo, wörld 🎭'\n");
        let read = || Reply::call("read", json!({"file_path": "greet.py"})).reasoning("Look \"first\".\n");
        let talk = |name: &str| says(name, vec![read().saying("Reading."), Reply::text("Grüße 🎭\t\u{1}").filler(40)]);
        let sdk = self.sdk("[]");

        let search = [Call::new("glob", json!({"pattern": "*.py"})), Call::new("grep", json!({"pattern": "helo"}))];
        let tools = vec![
            Reply::calls(search).after([Fault::status(500)]),
            read().saying("Half of this is lost.").after([Fault::Reset]),
            Reply::call("edit", json!({"file_path": "greet.py", "old_string": "helo", "new_string": "hello"})),
            Reply::call("write", json!({"file_path": "NOTES.md", "content": "Fixed.\n"})),
            Reply::call("todo_write", json!({"todos": [{"content": "Fix the greeting", "status": "completed"}]})),
            Reply::bash("echo out; echo warning >&2; exit 3"),
            Reply::calls([Call::raw("read", "{not json"), Call::new("no_such_tool", json!({}))]),
            Reply::text("Fixed.").filler(300),
        ];
        ask(&sdk, "tools", says("tools", tools), json!({"idempotencyKey": "first"}));
        ask(&sdk, "tools", talk("tools again"), json!({}));
        sdk.call("session/fork", json!({"sessionId": "tools", "newSessionId": "fork", "turn": 1}));
        ask(&sdk, "fork", talk("fork"), json!({}));
        ask(&sdk, "responses", talk("responses"), json!({"model": "openai/gpt-5"}));
        ask(&sdk, "chat", talk("chat"), json!({"model": "openai-compatible/local"}));
        let image = json!([{"type": "text", "text": "What is this?"}, {"type": "image", "data": PNG, "name": "a.png"}]);
        ask(&sdk, "image ü/1", image, json!({}));

        ask(&sdk, "compacted", says("long", vec![read(), Reply::text("Done.").filler(900)]), json!({}));
        ask(&sdk, "compacted", talk("recent"), json!({}));
        sdk.call("session/command", json!({"sessionId": "compacted", "line": "/compact"}));
        ask(&sdk, "compacted", talk("after the summary"), json!({}));

        let children = [child("subagent", "helper", [read()]), child("subagent_fork", "twin", [])];
        let parent = vec![Reply::calls(children), Reply::call("wait_agents", json!({})), Reply::text("Both reported.")];
        ask(&sdk, "subagents", says("parent", parent), json!({"budget": {"maxSteps": 100}}));

        sdk.prompt("cancelled", &script("cancelled", [Reply::text("Cut short").held(GATE)]));
        sdk.wait("the text", |heard| json!(heard.events("cancelled")).to_string().contains("text-delta").then_some(()));
        sdk.call("session/cancel", json!({"sessionId": "cancelled"}));
        wait(&sdk, "cancelled");
        sdk.call("session/command", json!({"sessionId": "cancelled", "line": "/permission read-only"}));
        ask(&sdk, "cancelled", talk("after the cancel"), json!({}));
        sdk.shutdown();

        let sdk = self.sdk(PLAIN);
        ask(&sdk, "plain", talk("plain"), json!({}));
        sdk.shutdown();
        last
    }

    /// Leaves four trees in the middle of their work, by killing their process.
    fn unfinished_work(&self) {
        let held = |text: &str| Reply::text(text).held(GATE);
        let sdk = self.sdk("[]");
        let workflow = format!(
            "phase('Ask'); log('started'); await sleep(1);\n\
             const quick = await agent({}, {{label: 'quick'}});\n\
             return [quick, await agent({}, {{label: 'slow'}}), args.last];",
            json!(script("quick step", [Reply::text("one")])),
            json!(script("slow step", [held("two")])),
        );
        let run = json!({"sessionId": "workflow", "script": workflow, "args": {"last": "three"}, "wait": false});
        sdk.call("workflow/run", run);

        let goal = Reply::call("create_goal", json!({"objective": "Tidy up", "max_goal_rounds": 3}));
        sdk.prompt("goal", &script("goal", [goal, Reply::text("Set."), Reply::text("Round 1."), held("Round 2.")]));

        let [quick, slow] = [("quick child", Reply::text("Quick is done.")), ("slow child", held("Slow is done."))]
            .map(|(name, reply)| Reply::calls([child("subagent", name, [reply])]));
        let join = || Reply::call("wait_agents", json!({}));
        sdk.prompt("tree", &script("tree", [quick, join(), slow, join(), Reply::text("All reported.")]));
        self.provider.wait_held(3);
        sdk.wait_events("tree", "tool/call", 4);
        sdk.kill();

        let sdk = self.sdk(PLAIN);
        sdk.prompt("killed", &script("killed", [Reply::bash("echo > started; sleep 600"), Reply::text("Checked.")]));
        eventually("the command", || Path::new(WORKSPACE).join("started").exists());
        sdk.prompt("killed", &script("queued", [Reply::text("The queued prompt ran.")]));
        sdk.kill();
    }

    /// What the binary lists, exports and derives from the home.
    fn readings(&self) -> Value {
        let list = self.world.run(["sessions", "list", "--all", "--children", "--json"]).success().json_lines();
        let (mut exports, mut requests) = (json!({}), json!({}));
        for id in list.iter().filter_map(|session| session["id"].as_str()) {
            exports[id] = self.world.run(["sessions", "export", id]).success().json_lines().into();
            let shown = (1..).map(|n: u32| self.world.run(["sessions", "show", id, "--request", &n.to_string()]));
            requests[id] = shown.map_while(|output| serde_json::from_str::<Value>(&output.stdout).ok()).collect();
        }
        json!({"list": list, "exports": exports, "requests": requests})
    }
}

fn wait(sdk: &Sdk, session: &str) -> Value {
    sdk.call("session/wait", json!({"sessionId": session}))
}

fn child(tool: &str, name: &str, replies: impl IntoIterator<Item = Reply>) -> Call {
    Call::new(tool, json!({"description": name, "prompt": script(name, replies)}))
}
