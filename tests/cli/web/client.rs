//! A running server, and a client plain enough to send what a proper one would refuse to.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use troupe_lab::{Process, World};

const PATIENCE: Duration = Duration::from_secs(120);

pub(crate) struct Server {
    pub(crate) process: Process,
    pub(crate) address: String,
    pub(crate) token: String,
}

pub(crate) struct Response {
    pub(crate) status: u16,
    head: Vec<String>,
    body: BufReader<TcpStream>,
}

impl Server {
    pub(crate) fn start(world: &World) -> Result<Self> {
        let process = Process::spawn(world.profile("web").args(["--port", "0", "--no-open"]));
        let line = process.wait_stdout("\n");
        let link = line.trim().strip_prefix("troupe web: http://").and_then(|link| link.split_once("/?token="));
        let (address, token) = link.with_context(|| format!("{line:?} is not a link"))?;
        Ok(Self { address: address.to_owned(), token: token.to_owned(), process })
    }

    /// Sends exactly these headers, and a `Host` unless one is among them. HTTP/1.0 keeps the body free of framing.
    pub(crate) fn raw(&self, target: &str, headers: &[(&str, &str)], body: &str) -> Result<Response> {
        let host = [("host", self.address.as_str())];
        let host = host.iter().filter(|_| headers.iter().all(|(name, _)| *name != "host"));
        let headers: String = host.chain(headers).map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        let mut socket = TcpStream::connect(&self.address)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        let length = body.len();
        let request = format!(
            "{target} HTTP/1.0\r\n{headers}content-type: application/json\r\ncontent-length: {length}\r\n\r\n{body}"
        );
        socket.write_all(request.as_bytes())?;
        let mut body = BufReader::new(socket);
        let head: Vec<_> = body.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let status = head.first().and_then(|line| line.split(' ').nth(1)).context("no status line")?.parse()?;
        Ok(Response { status, head, body })
    }

    /// Sends with the token.
    pub(crate) fn request(&self, target: &str, headers: &[(&str, &str)], body: &str) -> Result<Response> {
        self.raw(target, &[headers, &[("authorization", &format!("Bearer {}", self.token))]].concat(), body)
    }

    /// Requires success.
    pub(crate) fn call(&self, target: &str, body: Value) -> Result<Value> {
        let response = self.request(target, &[], &if body.is_null() { String::new() } else { body.to_string() })?;
        let (status, text) = (response.status, response.text()?);
        ensure!(status == 200, "{target} gave {status}: {text}");
        Ok(serde_json::from_str(&text)?)
    }

    pub(crate) fn get(&self, path: &str) -> Result<Value> {
        self.call(&format!("GET {path}"), Value::Null)
    }

    pub(crate) fn stream(&self, path: &str) -> Result<Response> {
        self.request(&format!("GET {path}"), &[], "")
    }

    /// Makes a session, sends it a prompt, and gives its path.
    pub(crate) fn prompt(&self, text: &str) -> Result<String> {
        let created = self.call("POST /api/sessions", json!({}))?;
        let path = format!("/api/sessions/{}", created["id"].as_str().context("no id")?);
        self.call(&format!("POST {path}/messages"), json!({"text": text}))?;
        Ok(path)
    }

    /// A session's events, up to the end of a turn.
    pub(crate) fn through_turn(&self, session: &str, turn: u32) -> Result<Vec<Value>> {
        let ends = |event: &Value| event["type"] == "turn/end" && event["data"]["turn"] == turn;
        self.stream(&format!("{session}/stream"))?.until(ends)
    }

    /// The queue, on a fresh connection, once it holds so many.
    pub(crate) fn asks(&self, count: usize) -> Result<Vec<Value>> {
        let holds = |data: &Value| data["asks"].as_array().is_some_and(|asks| asks.len() == count);
        let last = self.stream("/api/watch")?.until(holds)?.pop();
        last.and_then(|data| data["asks"].as_array().cloned()).context("no asks")
    }
}

impl Response {
    pub(crate) fn header(&self, name: &str) -> &str {
        self.head.iter().find_map(|line| line.strip_prefix(name)?.strip_prefix(": ")).unwrap_or_default()
    }

    pub(crate) fn text(self) -> Result<String> {
        Ok(std::io::read_to_string(self.body)?)
    }

    /// Waits for so many of a stream's heartbeats.
    pub(crate) fn heartbeats(self, count: usize) -> usize {
        self.body.lines().map_while(Result::ok).filter(|line| line.starts_with(':')).take(count).count()
    }

    /// The data of server-sent events, through the first that is `last`.
    pub(crate) fn until(&mut self, last: impl Fn(&Value) -> bool) -> Result<Vec<Value>> {
        let (mut all, began) = (Vec::new(), std::time::Instant::now());
        // Heartbeats keep the socket's own timeout from ever firing.
        for line in self.body.by_ref().lines().take_while(|_| began.elapsed() < PATIENCE) {
            if let Some(data) = line?.strip_prefix("data: ") {
                all.push(serde_json::from_str(data)?);
                if all.last().is_some_and(&last) {
                    return Ok(all);
                }
            }
        }
        bail!("the stream gave only {all:?}")
    }
}
