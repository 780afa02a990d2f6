//! Traces of turns, requests and tools, exported by OTLP.
//!
//! The spans go to a subscriber that belongs to the plugin, so a host's own is left alone.

mod export;
mod genai;
mod spans;

use std::collections::HashMap;
use std::time::Duration;

use futures::StreamExt;
use futures::future::OptionFuture;
use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Address, Ctx, Definition, Fault, Next, OnLimit, Plugin, Service, Spec};
use troupe_messages::agent::PreStep;
use troupe_messages::host::Host;
use troupe_messages::llm::Request;
use troupe_messages::records::StepEnd;
use troupe_messages::session::Logged;
use troupe_messages::tools::{Execute, Executed};

use self::export::Exporter;
use self::genai::{Content, RequestSpan, Tracer};
use self::spans::{Message, Position, Spans};

/// How long a request waits to learn its parent span. Then it goes on without one.
const PARENT_DEADLINE: Duration = Duration::from_secs(1);

/// The plugins of this family, for a profile's catalogue.
pub fn plugins() -> Vec<Definition> {
    vec![Definition::of::<Telemetry>()]
}

/// Sends traces to an OpenTelemetry collector of yours.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Telemetry {
    /// The collector's base URL for OTLP over HTTP, such as `http://localhost:4318`.
    /// Default: `OTEL_EXPORTER_OTLP_ENDPOINT`.
    endpoint: Option<String>,
    /// Sent with each export.
    #[serde(default)]
    headers: HashMap<String, String>,
    /// Default: `OTEL_SERVICE_NAME`, or else `troupe`.
    service_name: Option<String>,
    /// Whether spans hold prompts, replies, arguments, results and the text of errors.
    #[serde(default)]
    capture_content: bool,
    /// How long an export may take, the last one at exit included. Default: 3000.
    timeout_ms: Option<u64>,
}

impl Plugin for Telemetry {
    const NAME: &'static str = "telemetry-otlp";
    const INJECT: &'static [&'static str] = &[Host::KEY];

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let host = ctx.service::<Host>()?;
        let traces = |base: &str| format!("{}/v1/traces", base.trim_end_matches('/').trim_end_matches("/v1/traces"));
        let url = (self.endpoint.as_deref().map(traces))
            .or_else(|| host.var("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT").map(str::to_owned))
            .or_else(|| host.var("OTEL_EXPORTER_OTLP_ENDPOINT").map(traces))
            .ok_or("telemetry has no collector; set `endpoint` in its row, or OTEL_EXPORTER_OTLP_ENDPOINT")?;
        let service = self.service_name.unwrap_or_else(|| host.var("OTEL_SERVICE_NAME").unwrap_or("troupe").into());
        let limit = Duration::from_millis(self.timeout_ms.unwrap_or(3000));
        let exporter = Exporter::new(&url, self.headers, service, limit).await?;

        let content = if self.capture_content { Content::Captured } else { Content::Withheld };
        let tracer = Tracer { dispatch: exporter.dispatch(), content };
        // A stop undoes these in reverse, so each has passed on all that it holds before the next one ends.
        ctx.defer(exporter.finish());
        let spec = Spec::new("spans").drain().on_limit(OnLimit::Persist);
        let own = tracer.clone();
        let spans = ctx.spawn_actor(spec, move |ctx| std::future::ready(Ok(Spans::new(ctx, own.clone()))));
        listen(&ctx.first().optional(), &spans, tracer);
        let listeners = ctx.clone();
        ctx.defer(async move { listeners.drain().await });
        Ok(())
    }
}

fn listen(ctx: &Ctx, address: &Address<Spans>, tracer: Tracer) {
    let spans = address.clone();
    ctx.around(move |step: PreStep, next: Next<PreStep>| {
        spans.tell(Message::InTurn(Position::of(&step.agent)));
        async move { next.run(step).await }
    });
    let spans = address.clone();
    ctx.around(move |request: Request, next: Next<Request>| {
        let position = request.agent.as_ref().map(Position::of);
        let parent =
            position.map(|position| spans.ask_within(PARENT_DEADLINE, |reply| Message::Parent(position, reply)));
        let tracer = tracer.clone();
        async move {
            let parent = OptionFuture::from(parent).await.and_then(|answer| answer.ok()?);
            let mut span = RequestSpan::new(&tracer, parent, &request);
            Ok(next.run(request).await?.inspect(move |chunk| span.observe(chunk)).boxed())
        }
    });
    let spans = address.clone();
    ctx.around(move |execute: Execute, next: Next<Execute>| {
        spans.tell(Message::CallBegan(Position::of(&execute.call.agent), execute.call.clone()));
        async move { next.run(execute).await }
    });
    let spans = address.clone();
    ctx.on(move |Executed { call, output, .. }: &Executed| {
        spans.tell(Message::CallEnded(Position::of(&call.agent), call.clone(), output.clone()));
    });
    let spans = address.clone();
    ctx.on(move |logged: &Logged| {
        for event in logged.events.iter() {
            if let Some(StepEnd(at)) = event.parse() {
                spans.tell(Message::StepEnded(logged.session.clone(), at));
            } else if let Some(end) = event.parse() {
                spans.tell(Message::TurnEnded(logged.session.clone(), end));
            }
        }
    });
}
