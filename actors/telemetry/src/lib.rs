//! Traces of turns, requests and tools, exported by OTLP.
//!
//! The spans go to a subscriber that belongs to the plugin, so a host's own is left alone.

mod export;
mod genai;
mod spans;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Definition, Fault, Next, Plugin, Service};
use troupe_messages::agent::PreStep;
use troupe_messages::host::Host;
use troupe_messages::llm::Request;
use troupe_messages::session::Logged;
use troupe_messages::tools::{Execute, Executed};

use self::export::Exporter;
use self::genai::Content;
use self::spans::Spans;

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
        let spans = Arc::new(Spans::new(exporter.dispatch(), content));
        let open = spans.clone();
        ctx.defer(async move {
            open.close_all();
            exporter.finish().await;
        });
        listen(&ctx, &spans);
        let listeners = ctx.clone();
        ctx.defer(async move { listeners.drain().await });
        Ok(())
    }
}

fn listen(ctx: &Ctx, shared: &Arc<Spans>) {
    let spans = shared.clone();
    ctx.first().around(move |step: PreStep, next: Next<PreStep>| {
        spans.turn_began(&step.agent);
        async move { next.run(step).await }
    });
    let spans = shared.clone();
    ctx.first().around(move |request: Request, next: Next<Request>| {
        let mut span = spans.request(&request);
        async move {
            let chunks = next.run(request).await?;
            Ok(chunks.inspect(move |chunk| span.observe(chunk)).boxed())
        }
    });
    let spans = shared.clone();
    ctx.first().around(move |execute: Execute, next: Next<Execute>| {
        spans.call_began(&execute.call);
        async move { next.run(execute).await }
    });
    let spans = shared.clone();
    ctx.on(move |executed: &Executed| spans.call_ended(&executed.call, &executed.output));
    let spans = shared.clone();
    ctx.on(move |logged: &Logged| spans.logged(logged));
}
