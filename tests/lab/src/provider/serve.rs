//! Decides how each request is answered, and answers it.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use super::Traffic;
use super::http::{Connection, Received, STREAM_END, STREAM_HEAD, chunk};
use super::request::{Request, Wire};
use super::stream::{self, Stream};
use crate::script::{Fault, Reply};
use crate::watched::Watched;

type Responder = Box<dyn FnMut(&Request) -> Option<Reply> + Send>;

#[derive(Default)]
pub(super) struct Server {
    pub(super) traffic: Watched<Traffic>,
    pub(super) rules: Mutex<Rules>,
    gates: Mutex<HashMap<String, watch::Sender<bool>>>,
}

#[derive(Default)]
pub(super) struct Rules {
    pub(super) responder: Option<Responder>,
    /// Bodies by path, query included.
    pub(super) pages: HashMap<String, (u16, String)>,
    pub(super) outage: Option<Fault>,
    pub(super) max_streams: Option<usize>,
    pub(super) forget_requests: bool,
}

/// An answer under way. The request is not kept, so a held stream costs little.
struct Response {
    step: (String, usize),
    stream: Stream,
    gate: Option<String>,
    pace: Option<Duration>,
    fault: Option<Fault>,
}

impl Server {
    pub(super) fn gate(&self, name: &str) -> watch::Sender<bool> {
        self.gates.lock().entry(name.to_owned()).or_default().clone()
    }

    pub(super) async fn accept(self: Arc<Self>, listener: TcpListener) {
        loop {
            match listener.accept().await {
                Ok((socket, _)) => {
                    let server = self.clone();
                    server.traffic.update(|traffic| traffic.connected += 1);
                    tokio::spawn(async move {
                        let _ = server.clone().converse(socket).await;
                        server.traffic.update(|traffic| traffic.connected -= 1);
                    });
                }
                // Out of descriptors: the client waits in the backlog until some close.
                Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
            }
        }
    }

    async fn converse(self: Arc<Self>, socket: TcpStream) -> io::Result<()> {
        let mut connection = Connection::new(socket)?;
        self.traffic.update(|traffic| traffic.connections += 1);
        loop {
            let received = connection.receive().await?;
            let page = self.rules.lock().pages.get(&received.path).cloned();
            if page.is_some() || Wire::of(&received.path).is_none() {
                self.traffic.update(|traffic| traffic.pages.push(received.path));
                let (status, body) = page.unwrap_or((404, "no such page".to_owned()));
                connection.refuse(status, &[], &body).await?;
                continue;
            }
            let response = self.decide(received);
            if let Some(Fault::Http { status, headers, body }) = &response.fault {
                connection.refuse(*status, headers, body).await?;
                continue;
            }
            let ending = self.stream_content(&mut connection, &response).await;
            // Counted before the ending is sent, so a client that has seen it also sees the counts.
            self.traffic.update(|traffic| {
                traffic.streaming -= 1;
                if ending.is_ok() && response.fault.is_none() {
                    traffic.steps.entry(response.step).or_default().answers += 1;
                }
            });
            connection.send(&[&ending?, STREAM_END]).await?;
        }
    }

    fn decide(&self, received: Received) -> Response {
        let parsed = Request::parse(received.path, received.headers, received.body);
        let (request, script) = match parsed.and_then(|parsed| parsed.0.check_pairs().map(|()| parsed)) {
            Ok(parsed) => parsed,
            Err(reason) => {
                let fault = Some(Fault::message(400, &reason));
                self.traffic.update(|traffic| traffic.invalid.push(reason));
                return Response { step: Default::default(), stream: Stream::default(), gate: None, pace: None, fault };
            }
        };
        let mut rules = self.rules.lock();
        let crowded = rules.max_streams.is_some_and(|max| self.traffic.read(|traffic| traffic.streaming >= max));
        let refusal = rules.outage.clone().or_else(|| crowded.then(|| Fault::status(429)));
        let chosen = rules.responder.as_mut().filter(|_| refusal.is_none()).and_then(|respond| respond(&request));
        let reply = chosen.unwrap_or_else(|| script.reply(request.step));

        self.traffic.update(|traffic| {
            let step = (request.script.clone(), request.step);
            traffic.received += 1;
            let fault = if refusal.is_some() {
                traffic.turned_away += 1;
                refusal
            } else {
                let counts = traffic.steps.entry(step.clone()).or_default();
                counts.attempts += 1;
                reply.faults.get(counts.attempts - 1).cloned()
            };
            if !matches!(fault, Some(Fault::Http { .. })) {
                traffic.streaming += 1;
                traffic.peak_streaming = traffic.peak_streaming.max(traffic.streaming);
            }
            let mut stream = stream::render(&request, &reply, traffic.received);
            if let Some(Fault::InStream(message)) = &fault {
                stream.ending = stream::error(request.wire, message);
            }
            if !rules.forget_requests {
                traffic.requests.push(Arc::new(request));
            }
            Response { step, stream, gate: reply.gate, pace: reply.pace, fault }
        })
    }

    /// Plays the response up to its ending, and returns the bytes that are still to send.
    async fn stream_content(&self, connection: &mut Connection, response: &Response) -> io::Result<String> {
        let opening = [STREAM_HEAD, &chunk(&response.stream.content)].concat();
        if response.gate.is_none() && response.pace.is_none() && response.fault.is_none() {
            return Ok(opening + &chunk(&response.stream.ending));
        }
        if let Some(pause) = response.pace {
            connection.send(&[STREAM_HEAD]).await?;
            for event in response.stream.content.split_inclusive("\n\n") {
                connection.send(&[&chunk(event)]).await?;
                tokio::time::sleep(pause).await;
            }
        } else {
            connection.send(&[&opening]).await?;
        }
        if let Some(gate) = &response.gate {
            let mut gate = self.gate(gate).subscribe();
            self.hold(connection, async { _ = gate.wait_for(|open| *open).await }).await?;
        }
        match response.fault {
            Some(Fault::Truncate) => Ok(String::new()),
            Some(Fault::Reset) => connection.arm_reset().and(Err(io::ErrorKind::ConnectionReset.into())),
            Some(Fault::Stall) => self.hold(connection, std::future::pending()).await.map(|()| String::new()),
            _ => Ok(chunk(&response.stream.ending)),
        }
    }

    async fn hold(&self, connection: &mut Connection, until: impl Future<Output = ()>) -> io::Result<()> {
        self.traffic.update(|traffic| traffic.held += 1);
        let outcome = tokio::select! {
            biased;
            () = connection.hung_up() => Err(io::ErrorKind::ConnectionAborted.into()),
            () = until => Ok(()),
        };
        self.traffic.update(|traffic| traffic.held -= 1);
        outcome
    }
}
