//! From `tracing` spans to batches of OTLP over HTTP.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use opentelemetry::KeyValue;
use opentelemetry::trace::TracerProvider;
use opentelemetry_http::{Bytes, HttpClient, HttpError, Request, Response};
use opentelemetry_otlp::{Protocol, RetryPolicy, SpanExporter, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::{BatchConfigBuilder, BatchSpanProcessor, SdkTracerProvider};
use reqwest::{Client, Url};
use tokio::runtime::Handle;
use tracing::Dispatch;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::layer::SubscriberExt;
use troupe_http::Connector;
use troupe_kernel::{Fault, describe};

/// Spans that may wait for a slow collector. Later ones are dropped: an agent never waits for it.
const QUEUED_SPANS: usize = 16_384;

pub(crate) struct Exporter {
    provider: SdkTracerProvider,
    limit: Duration,
}

impl Exporter {
    pub(crate) async fn new(
        url: &str,
        headers: HashMap<String, String>,
        service: String,
        limit: Duration,
    ) -> Result<Self, Fault> {
        let url = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or("the telemetry endpoint must be an HTTP URL, such as http://localhost:4318")?;
        let client = Connector::direct(&url).await?.client().timeout(limit).build()?;
        let client = OtlpClient { client, runtime: Handle::current(), failing: AtomicBool::new(false) };
        let exporter = SpanExporter::builder()
            .with_http()
            .with_http_client(client)
            .with_protocol(Protocol::HttpBinary)
            .with_endpoint(url)
            .with_headers(headers)
            .with_retry_policy(RetryPolicy::disabled())
            .build()?;
        let batches = BatchConfigBuilder::default().with_max_queue_size(QUEUED_SPANS).build();
        let version = KeyValue::new("service.version", env!("CARGO_PKG_VERSION"));
        let provider = SdkTracerProvider::builder()
            .with_resource(Resource::builder_empty().with_service_name(service).with_attribute(version).build())
            .with_span_processor(BatchSpanProcessor::builder(exporter).with_batch_config(batches).build())
            .build();
        Ok(Self { provider, limit })
    }

    /// A subscriber that exports this crate's spans, and wants nothing else.
    pub(crate) fn dispatch(&self) -> Dispatch {
        let layer = tracing_opentelemetry::layer()
            .with_tracer(self.provider.tracer("troupe"))
            .with_location(false)
            .with_threads(false)
            .with_target(false)
            .with_tracked_inactivity(false)
            .with_context_activation(false);
        let ours = filter_fn(|site| site.is_span() && site.target().starts_with(env!("CARGO_CRATE_NAME")));
        Dispatch::new(tracing_subscriber::registry().with(layer).with(ours))
    }

    /// Sends what is queued.
    pub(crate) async fn finish(self) {
        if let Ok(Err(error)) =
            tokio::task::spawn_blocking(move || self.provider.shutdown_with_timeout(self.limit)).await
        {
            tracing::warn!("the last traces may not have been exported: {error}");
        }
    }
}

/// Sends for the SDK's thread, which has no runtime of its own.
#[derive(Debug)]
struct OtlpClient {
    client: Client,
    runtime: Handle,
    /// An outage is reported once.
    failing: AtomicBool,
}

#[async_trait]
impl HttpClient for OtlpClient {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let client = self.client.clone();
        let request = request.try_into()?;
        let send = async move { client.execute(request).await?.error_for_status() };
        let sent = self.runtime.spawn(send).await?.map_err(reqwest::Error::without_url);
        let was_failing = self.failing.swap(sent.is_err(), Ordering::Relaxed);
        if !was_failing && let Err(error) = &sent {
            tracing::warn!("traces are being dropped, since the collector did not take them: {}", describe(error));
        }
        Ok(Response::builder().status(sent?.status()).body(Bytes::new())?)
    }
}
