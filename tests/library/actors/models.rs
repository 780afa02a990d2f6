//! The actors of routes, providers, the environment and telemetry. The scheduler's tests are in `llm`.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tokio::sync::Notify;
use troupe::Troupe;
use troupe::kernel::State;
use troupe::messages::accounts::Accounts;
use troupe::messages::command::Commands;
use troupe::messages::log::Draft;
use troupe::testing::{Gate, Reply, ScriptedModel};

use crate::support::Scratch;

async fn crash(troupe: &Troupe, path: &str) -> Result<()> {
    let cell = troupe.ctx().cell().find(path).with_context(|| format!("no `{path}` in the tree"))?;
    cell.crash("on purpose");
    let status = cell.wait_for(|status| status.restarts == 1 && status.state == State::Running).await;
    ensure!(status.state == State::Running);
    Ok(())
}

/// Starts a server on loopback, and gives its URL. `respond` gets each request's head and body, on a thread of its own.
fn serve(respond: impl Fn(&str, Vec<u8>) -> String + Send + Sync + 'static) -> Result<String> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let url = format!("http://{}", listener.local_addr()?);
    let answer = Arc::new(move |mut stream: TcpStream| -> Result<()> {
        let mut reader = BufReader::new(&stream);
        let mut head = String::new();
        while reader.read_line(&mut head)? > 2 {}
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
        let mut body = vec![0; length.unwrap_or("0").parse()?];
        reader.read_exact(&mut body)?;
        let text = respond(&head, body);
        Ok(write!(stream, "HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{text}", text.len())?)
    });
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let answer = answer.clone();
            std::thread::spawn(move || answer(stream));
        }
    });
    Ok(url)
}

#[tokio::test]
async fn a_provider_that_crashes_while_it_probes_a_server_probes_again() -> Result<()> {
    let probing = Arc::new(Notify::new());
    let seen = probing.clone();
    let probes = AtomicUsize::new(0);
    let url = serve(move |head, _| {
        if !head.starts_with("GET /props") {
            return json!({"choices": [{"message": {"content": "hello"}}]}).to_string();
        }
        if probes.fetch_add(1, Ordering::Relaxed) == 0 {
            seen.notify_one();
            loop {
                std::thread::park();
            }
        }
        json!({"n_ctx": 54_321}).to_string()
    })?;
    let scratch = Scratch::new();
    let troupe = scratch.builder().env("LLAMA_CPP_BASE_URL", url).model("llama-cpp/m").start().await?;
    let agent = troupe.agent().create().await?;
    agent.prompt("hi").await?;
    probing.notified().await;

    crash(&troupe, "provider:llama-cpp").await?;

    assert_eq!(agent.reply().await?, "hello");
    assert_eq!(agent.ask("again").await?, "hello");
    let log = agent.log(0).await?;
    assert!(log.iter().any(|event| event.kind == "request/context" && event.data.get().contains("54321")));
    troupe.shutdown().await;
    Ok(())
}

#[tokio::test]
async fn after_a_crash_of_the_fallbacks_the_reply_ends_and_the_first_route_is_tried_again() -> Result<()> {
    let scratch = Scratch::new();
    let gate = Gate::new();
    let first = ScriptedModel::new([Reply::fail("SERVER", "down"), Reply::say("first")]);
    let spare = ScriptedModel::new([Reply::say("spare"), Reply::say("spare again").held(&gate)]);
    let patch = "- id: llm-retry
  config: {retryPolicy: {maxRetries: 0, backoff: {initialDelayMs: 1}}, fallbacks: {scripted: spare/m}}";
    let troupe = scratch.builder().scripted(first).adapter("spare", spare).patch(patch).start().await?;
    let agent = troupe.agent().create().await?;
    assert_eq!(agent.ask("one").await?, "spare");
    agent.prompt("two").await?;
    gate.holding(1).await;

    crash(&troupe, "llm-retry/fallbacks").await?;
    gate.release();

    assert_eq!(agent.reply().await?, "spare again");
    assert_eq!(agent.ask("three").await?, "first");
    troupe.shutdown().await;
    Ok(())
}

#[tokio::test]
async fn a_crash_of_the_spans_ends_them_as_interrupted_and_leaves_the_turn_alone() -> Result<()> {
    let (sender, exports) = mpsc::channel();
    let url = serve(move |_, body| {
        let _ = sender.send(body);
        String::new()
    })?;
    let scratch = Scratch::new();
    let gate = Gate::new();
    let model = ScriptedModel::new([Reply::say("one").held(&gate), Reply::say("two")]);
    let patch = format!("- {{id: telemetry, disabled: false, config: {{endpoint: '{url}', timeoutMs: 60000}}}}");
    let troupe = scratch.builder().scripted(model).patch(patch).start().await?;
    let agent = troupe.agent().create().await?;
    agent.prompt("hi").await?;
    gate.holding(1).await;

    crash(&troupe, "telemetry/spans").await?;
    gate.release();

    assert_eq!(agent.reply().await?, "one");
    assert_eq!(agent.ask("again").await?, "two");
    troupe.shutdown().await;
    let exported = Vec::from_iter(exports.try_iter().flatten());
    let exported = String::from_utf8_lossy(&exported);
    assert!(exported.contains("interrupted") && exported.contains("completed"), "{exported}");
    Ok(())
}

#[tokio::test]
async fn a_crash_while_git_runs_leaves_its_status_unknown_for_that_turn() -> Result<()> {
    let scratch = Scratch::new();
    let shell = |script: &str| Command::new("sh").args(["-ec", script]).current_dir(scratch.workspace()).status();
    // git waits for as long as nothing is written to this pipe.
    ensure!(shell("git init -q -b trunk; mv .git/HEAD .git/saved; mkfifo .git/HEAD")?.success());
    let model = ScriptedModel::from_fn(|_| Reply::say("ok")).recording();
    let troupe = scratch.builder().scripted(model.clone()).start().await?;
    let agent = troupe.agent().create().await?;
    agent.prompt("hi").await?;
    let head = scratch.workspace().join(".git/HEAD");
    let _opened_by_git = tokio::task::spawn_blocking(|| std::fs::OpenOptions::new().write(true).open(head)).await??;

    crash(&troupe, "environment/git").await?;

    assert_eq!(agent.reply().await?, "ok");
    ensure!(shell("mv .git/saved .git/HEAD")?.success());
    agent.ask("again").await?;
    let requests = model.requests();
    let told = |request: usize, text| requests[request].history.iter().any(|node| node.message.text().contains(text));
    assert!(told(0, "(not known: git") && told(1, "on trunk"));
    troupe.shutdown().await;
    Ok(())
}

#[tokio::test]
async fn keys_that_two_runtimes_store_at_once_are_all_kept() -> Result<()> {
    let scratch = Scratch::new();
    let runtimes = [scratch.builder().start().await?, scratch.builder().start().await?];
    let stores = [runtimes[0].service::<dyn Accounts>().await?, runtimes[1].service::<dyn Accounts>().await?];
    let providers = ["anthropic", "gemini", "groq", "mistral", "openrouter", "xai"];

    let storing = providers.iter().zip(stores.iter().cycle()).map(|(name, store)| store.store_key(name, "a-key"));
    futures::future::try_join_all(storing).await?;

    let with_key = stores[0].list().await.into_iter().filter(|account| account.key_source.is_some());
    assert_eq!(Vec::from_iter(with_key.map(|account| account.provider)), providers);
    for troupe in runtimes {
        troupe.shutdown().await;
    }
    Ok(())
}

#[tokio::test]
async fn a_key_that_another_runtime_stores_goes_with_the_next_request() -> Result<()> {
    let url = serve(|head, _| {
        let key = head.lines().find_map(|line| line.strip_prefix("authorization: Bearer "));
        json!({"choices": [{"message": {"content": key}}]}).to_string()
    })?;
    let scratch = Scratch::new();
    let builder = || scratch.builder().env("LLAMA_CPP_BASE_URL", url.clone()).model("llama-cpp/m");
    let [troupe, other] = [builder().start().await?, builder().start().await?];
    let agent = troupe.agent().create().await?;

    for key in ["first-key", "second-key"] {
        other.service::<dyn Accounts>().await?.store_key("llama-cpp", key).await?;
        assert_eq!(agent.ask("which key?").await?, key);
    }
    troupe.shutdown().await;
    other.shutdown().await;
    Ok(())
}

#[tokio::test]
async fn a_summary_whose_request_is_lost_to_a_crash_is_asked_for_again() -> Result<()> {
    let scratch = Scratch::new();
    let replies = [Reply::say("many words ".repeat(2000)), Reply::fail("CRASHED", "lost"), Reply::say("a summary")];
    let troupe = scratch.builder().scripted(ScriptedModel::new(replies)).start().await?;
    let agent = troupe.agent().create().await?;
    agent.ask("hi").await?;
    let agent = agent.load().await?;
    agent.quiet().await;

    let outcome = troupe.service::<dyn Commands>().await?.run(&agent, "/compact").await.context("no such command")?;

    assert!(outcome.as_ref().is_ok_and(|text| text.starts_with("Compacted")), "{outcome:?}");
    troupe.shutdown().await;
    Ok(())
}

#[tokio::test]
async fn a_record_of_plan_mode_that_cannot_be_read_is_refused() -> Result<()> {
    let scratch = Scratch::new();
    let troupe = scratch.builder().scripted(ScriptedModel::new([])).start().await?;
    let session = troupe.agent().create().await?.load().await?.session();

    assert!(session.append(Draft::raw("plan/mode", &json!({"active": "yes"}))).await.is_err());
    session.append(Draft::raw("plan/mode", &json!({"active": true}))).await?;
    troupe.shutdown().await;
    Ok(())
}
