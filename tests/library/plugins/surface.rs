//! What a plugin can register, shown with the examples where there is one.

use anyhow::{Context, Result};
use serde_json::json;
use troupe::messages::command::Commands;
use troupe::messages::policy::Verdict;

use super::{EXAMPLES, call, puppet};
use crate::support::Scratch;

fn examples(files: &[&str]) -> String {
    let rows: Vec<_> = files.iter().map(|file| json!({ "id": file, "name": format!("{EXAMPLES}/{file}") })).collect();
    json!([{ "insert": rows }]).to_string()
}

#[tokio::test]
async fn the_protect_example_asks_before_an_edit_in_its_directory_and_only_there() -> Result<()> {
    let scratch = Scratch::new();
    let builder = scratch.builder().scripted(puppet()).patch_file(format!("{EXAMPLES}/protect/cordis.patch.yml"));
    let troupe = builder.on_approval(|_| async { Verdict::Rejected }).start().await?;
    let agent = troupe.agent().create().await?;

    let refused = call(&agent, "write", json!({ "file_path": "src/../migrations/1.sql", "content": "x" })).await?;
    call(&agent, "write", json!({ "file_path": "migrations.md", "content": "x" })).await?;

    assert_eq!(refused, "Error: this call needs approval (this changes migrations/), and was refused");
    assert!(!scratch.workspace().join("migrations").exists() && scratch.workspace().join("migrations.md").exists());
    troupe.shutdown().await;
    Ok(())
}

#[tokio::test]
async fn the_other_examples_add_tools_commands_sections_records_guards_and_a_model() -> Result<()> {
    let (scratch, model) = (Scratch::new(), puppet().recording());
    let patch = examples(&["notes.py", "parrot.py", "redact.js", "today.sh"]);
    let troupe = scratch.builder().scripted(model.clone()).patch(patch).start().await?;
    let agent = troupe.agent().create().await?;

    assert_eq!(call(&agent, "take_note", json!({ "text": "中文 it is" })).await?, "Noted (1 so far).");
    assert!(call(&agent, "take_note", json!({ "text": [1] })).await?.contains("invalid arguments at `/text`"));
    assert!(model.requests()[0].system.as_ref().context("no prompt")?.text().contains("record it with take_note"));
    agent.close().await?;
    let notes = troupe.service::<dyn Commands>().await?.run(&agent.load().await?, "/notes").await;
    assert_eq!(notes.context("no such command")?.map_err(|fault| fault.to_string()), Ok("- 中文 it is".into()));

    std::fs::write(scratch.workspace().join("key"), "it is sk-0123456789")?;
    assert!(call(&agent, "read", json!({ "file_path": "key" })).await?.contains("it is [hidden]"));
    let push = json!({ "command": "git push --force", "description": "push" });
    assert_eq!(call(&agent, "bash", push).await?, "Error: forced pushes are off");
    assert_eq!(call(&agent, "today", json!({})).await?.split('-').count(), 3);

    let parrot = troupe.agent().model("parrot/any").create().await?;
    assert_eq!(parrot.ask("one two three").await?, "one two three");
    troupe.shutdown().await;
    Ok(())
}

#[tokio::test]
async fn a_script_stands_in_each_waterfall_of_a_turn() -> Result<()> {
    let script = r"
        export default {
          apply(ctx) {
            const heard = [];
            ctx.on('agent/setup', (event) => heard.push(event.reason));
            ctx.on('session/event', ({ event }) => heard.push(event.type), { types: ['turn/start'] });
            ctx.on('agent/pre-step', (step, next) => next({ messages: [...step.messages, 'extra'] }));
            ctx.on('system-prompt/assemble', () => ({ system: 'short', tools: ['read'] }));
            ctx.on('agent/request', async (_, next) => ({ ...(await next()), maxTokens: 77 }));
            ctx.on('agent/request-error', ({ failure }) => ({ kind: failure.code === 'AGAIN' ? 'retry' : 'end' }));
            ctx.on('llm/stream', async (_, next) => {
              const reply = await next();
              return reply.failure ? null : { ...reply, text: `${reply.text}!` };
            });
            let attempts = 0;
            ctx.llm.registerAdapter('own', ({ system, tools, config, messages }) => {
              if (!attempts++) throw Object.assign(new Error('not yet'), { code: 'AGAIN' });
              const extra = messages.some((message) => message.content[0].text === 'extra');
              return [heard, system, tools.map((tool) => tool.name), config.maxTokens, extra].join(' ');
            });
          },
        };";
    let scratch = Scratch::new();
    let troupe = scratch.with_plugins(&[("all.js", script)]).start().await?;
    let agent = troupe.agent().model("own/model").create().await?;
    assert_eq!(agent.ask("go").await?, "created,turn/start short read 77 true!");
    troupe.shutdown().await;
    Ok(())
}

#[tokio::test]
async fn a_plugin_that_cannot_start_fails_the_boot_and_says_why() {
    let apply = |body: &str| format!("export function apply(ctx) {{ {body} }}");
    for (file, text, cause) in [
        ("a.js", "import { z } from 'zod';".to_owned(), "docs/plugins.md#porting-a-dsh-plugin"),
        ("a.js", format!("export const inject = ['fs']; {}", apply("")), "but not fs"),
        ("a.js", "\u{feff}let a;\r\nlet = ;".to_owned(), "a.js:2"),
        ("a.js", String::new(), "the export apply must be a function"),
        ("a.js", apply("ctx.on('tools/pre', () => {})"), "there is no event `tools/pre`"),
        ("a.js", apply("ctx.sessions.registerType('sandbox/mode')"), "must start with `plugin/`"),
        ("a.js", apply("ctx.tools.register({name: 'a b', description: '', execute() {}})"), "is no tool name"),
        ("a.py", "import nothing_like_it".to_owned(), "No module named 'nothing_like_it'"),
        ("a.py", "print('hello'); input(); input()".to_owned(), "logs go to standard error"),
    ] {
        let scratch = Scratch::new();
        let error = scratch.with_plugins(&[(file, &text)]).start().await.expect_err(&text).to_string();
        assert!(error.contains(cause), "{text}: {error}");
    }
}
