//! The web server's hub.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::FutureExt;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::{TcpListener, TcpStream};
use troupe::messages::host::App;
use troupe::testing::{Reply, ScriptedModel};

use crate::support::Scratch;

struct Api {
    port: u16,
    token: String,
}

struct Body(Lines<BufReader<TcpStream>>);

impl Api {
    async fn request(&self, target: &str, body: Value) -> Result<Body> {
        let Self { port, token } = self;
        let body = body.to_string();
        let head = format!("{target} HTTP/1.0\r\nhost: localhost\r\nauthorization: Bearer {token}\r\n");
        let request = format!("{head}content-type: application/json\r\ncontent-length: {}\r\n\r\n{body}", body.len());
        let mut socket = TcpStream::connect(("127.0.0.1", *port)).await?;
        socket.write_all(request.as_bytes()).await?;
        let mut lines = BufReader::new(socket).lines();
        let status = lines.next_line().await?.unwrap_or_default();
        ensure!(status.contains(" 200 "), "{target} gave {status}");
        Ok(Body(lines))
    }

    async fn call(&self, target: &str, body: Value) -> Result<Value> {
        self.request(target, body).await?.next().await
    }

    async fn first_ask(&self) -> Result<Value> {
        let mut watch = self.request("GET /api/watch", Value::Null).await?;
        loop {
            if let Some(ask) = watch.next().await?.pointer("/asks/0") {
                return Ok(ask.clone());
            }
        }
    }
}

impl Body {
    /// The whole of a JSON body, or the data of a stream's next event.
    async fn next(&mut self) -> Result<Value> {
        loop {
            let line = self.0.next_line().await?.context("the response has ended")?;
            if let Ok(value @ Value::Object(_)) = serde_json::from_str(line.trim_start_matches("data: ")) {
                return Ok(value);
            }
        }
    }
}

#[tokio::test]
async fn a_question_a_stream_and_the_totals_outlive_a_crash_of_the_hub() -> Result<()> {
    let scratch = Scratch::new();
    let question = Reply::call("ask_user_question", json!({"questions": [{"id": "q", "question": "Which?"}]}));
    let model = ScriptedModel::new([question.usage(10, 1), Reply::say("done").usage(20, 2)]);
    let troupe = scratch.builder().profile("web").adapter("scripted", model).model("scripted/m").start().await?;
    let port = TcpListener::bind("127.0.0.1:0").await?.local_addr()?.port();
    let app = troupe.service::<dyn App>().await?;
    let server = app.run(vec![format!("--port={port}"), "--no-open".into()], std::future::pending().boxed());

    let test = async {
        let token = loop {
            match std::fs::read_to_string(scratch.home().join("web/token")) {
                Ok(token) => break token.trim().to_owned(),
                Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
            }
        };
        let api = Api { port, token };
        let created = api.call("POST /api/sessions", json!({})).await?;
        let session = format!("/api/sessions/{}", created["id"].as_str().context("no id")?);
        let mut stream = api.request(&format!("GET {session}/stream"), Value::Null).await?;
        api.call(&format!("POST {session}/messages"), json!({"text": "go"})).await?;
        let asked = api.first_ask().await?;
        assert_eq!(api.call(&format!("GET {session}"), Value::Null).await?["state"], "asking");

        let hub = troupe.ctx().cell().root().find("app/hub").context("there is no hub")?;
        hub.crash("a test");
        hub.wait_for(|status| status.restarts == 1 && status.state == troupe::kernel::State::Running).await;

        assert_eq!(api.first_ask().await?, asked);
        let answer = format!("POST /api/asks/{}", asked["id"].as_str().context("no id")?);
        api.call(&answer, json!({"answers": [{"id": "q", "custom": "teal"}]})).await?;
        for seq in 0.. {
            let event = stream.next().await?;
            assert_eq!(event["seq"], seq, "{event}");
            if event["type"] == "turn/end" {
                assert_eq!(event["data"]["reason"]["kind"], "completed");
                break;
            }
        }
        assert_eq!(api.call(&format!("GET {session}"), Value::Null).await?["usage"]["totalTokens"], 33);
        let tree = api.call("GET /api/actors", Value::Null).await?.to_string();
        assert!(tree.contains(r#""name":"hub","state":"running","restarts":1,"fault":"a test""#), "{tree}");
        anyhow::Ok(())
    };
    tokio::select! {
        code = server => anyhow::bail!("the server ended with {code}"),
        tested = tokio::time::timeout(Duration::from_secs(120), test) => tested??,
    }
    troupe.shutdown().await;
    Ok(())
}
