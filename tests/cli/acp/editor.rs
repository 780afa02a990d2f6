//! An editor made of the official client library, connected to the binary.

use std::process::Stdio;
use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, Mutex};

use agent_client_protocol::schema::ProtocolVersion;
use agent_client_protocol::v1::schema::{
    CancelNotification, InitializeRequest, NewSessionRequest, PromptRequest, RequestPermissionOutcome,
    RequestPermissionRequest, RequestPermissionResponse, SelectedPermissionOutcome, SessionNotification,
};
use agent_client_protocol::v1::{ConnectionTo, Responder};
use agent_client_protocol::{Agent, Client, Error, JsonRpcRequest, Lines, on_receive_notification, on_receive_request};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};
use tokio::runtime::{Builder, Runtime};
use troupe_lab::{PATIENCE, World, eventually};

pub(crate) struct Editor {
    _process: Child,
    agent: ConnectionTo<Agent>,
    updates: Arc<Mutex<Vec<Value>>>,
    asks: Receiver<Ask>,
    runtime: Runtime,
    pub(crate) greeting: Value,
}

/// A request for permission.
pub(crate) struct Ask(pub(crate) Value, Responder<RequestPermissionResponse>);

/// A response that is yet to come.
pub(crate) struct Pending(Receiver<Result<Value, Error>>);

impl Editor {
    pub(crate) fn start(world: &World) -> Self {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let _inside = runtime.enter();
        let mut command = Command::from(world.profile("acp"));
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
        let outgoing = futures::sink::unfold(process.stdin.take().unwrap(), async |mut input, line: String| {
            input.write_all((line + "\n").as_bytes()).await.map(|()| input)
        });
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
        let incoming = futures::stream::poll_fn(move |task| {
            std::pin::Pin::new(&mut lines).poll_next_line(task).map(Result::transpose)
        });

        let (updates, (ask, asks), (connected, connection)) =
            (Arc::<Mutex<Vec<Value>>>::default(), channel(), channel());
        let heard = updates.clone();
        let client = Client
            .v1()
            .on_receive_notification(
                async move |notification: SessionNotification, _| {
                    heard.lock().unwrap().push(json!(notification));
                    Ok(())
                },
                on_receive_notification!(),
            )
            .on_receive_request(
                async move |request: RequestPermissionRequest, responder, _| {
                    ask.send(Ask(json!(request), responder)).map_err(|_| Error::internal_error())
                },
                on_receive_request!(),
            );
        runtime.spawn(client.connect_with(Lines::new(outgoing, incoming), async move |agent: ConnectionTo<Agent>| {
            connected.send(agent.clone()).unwrap();
            agent.incoming_closed().await;
            Ok(())
        }));
        let agent = connection.recv_timeout(PATIENCE).unwrap();
        let mut editor = Self { _process: process, agent, updates, asks, runtime, greeting: Value::Null };
        editor.greeting = editor.call(InitializeRequest::new(ProtocolVersion::V1));
        editor
    }

    pub(crate) fn send(&self, request: impl JsonRpcRequest<Response: Serialize>) -> Pending {
        let ((done, response), sent) = (channel(), self.agent.send_request(request));
        self.runtime.spawn(async move { drop(done.send(sent.block_task().await.map(|response| json!(response)))) });
        Pending(response)
    }

    #[track_caller]
    pub(crate) fn call(&self, request: impl JsonRpcRequest<Response: Serialize>) -> Value {
        self.send(request).wait().unwrap()
    }

    /// The code and message with which `request` fails.
    #[track_caller]
    pub(crate) fn refusal(&self, request: impl JsonRpcRequest<Response: Serialize>) -> (i32, String) {
        let error = self.send(request).wait().unwrap_err();
        (error.code.value(), error.message)
    }

    pub(crate) fn new_session(&self, world: &World) -> String {
        self.call(NewSessionRequest::new(world.workspace()))["sessionId"].as_str().unwrap().to_owned()
    }

    pub(crate) fn cancel(&self, session: &str) {
        self.agent.send_notification(CancelNotification::new(session.to_owned())).unwrap();
    }

    #[track_caller]
    pub(crate) fn ask(&self) -> Ask {
        self.asks.recv_timeout(PATIENCE).unwrap()
    }

    /// The updates so far, each with its `sessionId`.
    pub(crate) fn updates(&self, kind: &str) -> Vec<Value> {
        let updates = self.updates.lock().unwrap();
        let updates = updates.iter().filter(|heard| heard["update"]["sessionUpdate"] == kind).map(|heard| {
            let mut update = heard["update"].clone();
            update["sessionId"] = heard["sessionId"].clone();
            update
        });
        updates.collect()
    }

    /// The text of the chunks of one kind, joined.
    pub(crate) fn text(&self, kind: &str) -> String {
        self.updates(kind).iter().filter_map(|update| update["content"]["text"].as_str()).collect()
    }

    #[track_caller]
    pub(crate) fn wait_update(&self, kind: &str, fits: impl Fn(&Value) -> bool) {
        eventually(kind, || self.updates(kind).iter().any(&fits));
    }
}

impl Ask {
    pub(crate) fn choose(self, option: &str) {
        let outcome = RequestPermissionOutcome::Selected(SelectedPermissionOutcome::new(option.to_owned()));
        self.1.respond(RequestPermissionResponse::new(outcome)).unwrap();
    }

    pub(crate) fn fail(self) {
        self.1.respond_with_internal_error("no window").unwrap();
    }
}

impl Pending {
    #[track_caller]
    pub(crate) fn wait(self) -> Result<Value, Error> {
        self.0.recv_timeout(PATIENCE).unwrap()
    }
}

pub(crate) fn prompt(session: &str, text: impl Into<String>) -> PromptRequest {
    PromptRequest::new(session.to_owned(), vec![text.into().into()])
}
