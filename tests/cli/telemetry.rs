//! Traces, as a collector on loopback gets them.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc;

use anyhow::{Context, Result};
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::trace::v1::Span;
use prost::Message;
use serde_json::json;
use troupe_lab::{Fault, Reply, World, script};

use crate::world;

/// The head and the body of each export.
type Exports = mpsc::Receiver<(String, Vec<u8>)>;

fn collector(world: &mut World) -> Result<Exports> {
    let (listener, (sender, exports)) = (TcpListener::bind("127.0.0.1:0")?, mpsc::channel());
    world.set_env("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://{}", listener.local_addr()?));
    let serve = move |mut stream: TcpStream| -> Result<()> {
        let (mut reader, mut head) = (BufReader::new(&stream), String::new());
        while reader.read_line(&mut head)? > 2 {}
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")).context("no length")?;
        let mut body = vec![0; length.parse()?];
        reader.read_exact(&mut body)?;
        sender.send((head, body))?;
        Ok(stream.write_all(b"HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: 0\r\n\r\n")?)
    };
    std::thread::spawn(move || listener.incoming().flatten().try_for_each(serve));
    Ok(exports)
}

fn spans(exports: &Exports) -> Result<Vec<Span>> {
    let mut spans = Vec::new();
    for (head, body) in exports.try_iter() {
        assert!(head.starts_with("POST /v1/traces ") && head.contains("x-team: red"), "{head}");
        let resources = ExportTraceServiceRequest::decode(&body[..])?.resource_spans;
        spans.extend(resources.into_iter().flat_map(|resource| resource.scope_spans).flat_map(|scope| scope.spans));
    }
    spans.sort_by_key(|span| span.start_time_unix_nano);
    Ok(spans)
}

fn attribute<'a>(span: &'a Span, key: &str) -> Option<&'a Value> {
    span.attributes.iter().find(|attribute| attribute.key == key)?.value.as_ref()?.value.as_ref()
}

/// The spans below `parent`, a line each, indented by depth.
fn outline(spans: &[Span], parent: &[u8], depth: usize) -> String {
    let line = |span: &Span| {
        let error = match attribute(span, "error.type") {
            Some(Value::StringValue(code)) => format!(" !{code}"),
            _ => String::new(),
        };
        format!("{}{}{error}\n{}", " ".repeat(depth), span.name, outline(spans, &span.span_id, depth + 1))
    };
    spans.iter().filter(|span| span.parent_span_id == parent).map(line).collect()
}

fn enable(world: &mut World, more: &str) {
    world.patch(format!(
        "- {{id: telemetry, disabled: false, config: {{headers: {{x-team: red}}, timeoutMs: 60000, {more}}}}}"
    ));
}

fn read_secret() -> Reply {
    Reply::call("read", json!({"file_path": "secret-name"}))
}

#[test]
fn a_tree_of_agents_is_one_trace_without_content() -> Result<()> {
    let (_provider, mut world) = world();
    let exports = collector(&mut world)?;
    enable(&mut world, "");
    let child = script("child", [read_secret().usage(70, 7), Reply::text("secret reply")]);
    let start = Reply::call("subagent", json!({"description": "secret label", "prompt": child}));
    let root = script("root", [start.after([Fault::status(500)]), Reply::call("wait_agents", json!({}))]);

    world.headless(["--model", "deepseek-official/m", &root]).success();

    let spans = spans(&exports)?;
    let expected = "\
invoke_agent troupe
 step
  chat m !SERVER
  chat m
  execute_tool subagent
   invoke_agent subagent
    step
     chat m
     execute_tool read !FS_NOT_FOUND
    step
     chat m
 step
  chat m
";
    let outline = outline(&spans, &[], 0);
    assert!(outline.starts_with(expected), "{outline}");
    let counted = spans.iter().find(|span| attribute(span, "gen_ai.usage.input_tokens") == Some(&Value::IntValue(70)));
    let counted = counted.context("no span has the child's tokens")?;
    assert_eq!(attribute(counted, "gen_ai.provider.name"), Some(&Value::StringValue("deepseek".into())));
    assert_eq!((&counted.trace_id, outline.lines().count()), (&spans[0].trace_id, spans.len()));
    assert!(!format!("{spans:?}").contains("secret"));
    Ok(())
}

#[test]
fn content_is_sent_when_asked_for_and_a_scripts_calls_are_below_it() -> Result<()> {
    let (_provider, mut world) = world();
    let exports = collector(&mut world)?;
    enable(&mut world, "captureContent: true");
    world.set_env("DSH_TOOLS_MODE", "ptc").write("a", "the file's text");
    let code = Reply::call("run_code", json!({"description": "Read", "code": "await tools.read({file_path: 'a'})"}));

    world.headless([script("root", [code, Reply::text("the answer")])]).success();

    let spans = spans(&exports)?;
    assert!(outline(&spans, &[], 0).contains("  execute_tool run_code\n   execute_tool read\n"));
    let holds = |key, text| spans.iter().any(|span| format!("{:?}", attribute(span, key)).contains(text));
    assert!(holds("gen_ai.tool.call.result", "s text") && holds("gen_ai.output.messages", "the answer"));
    assert!(holds("gen_ai.input.messages", "tool_call_response") && !format!("{spans:?}").contains(World::KEY));
    Ok(())
}

#[test]
fn nothing_is_sent_by_default() -> Result<()> {
    let (_provider, mut world) = world();
    let exports = collector(&mut world)?;

    world.headless([script("root", [read_secret()])]).success();

    assert_eq!(exports.try_iter().count(), 0);
    Ok(())
}

#[test]
fn a_collector_that_hangs_does_not_fail_the_run_and_a_missing_one_is_named() -> Result<()> {
    let (_provider, mut world) = world();
    world.patch("- {id: telemetry, disabled: false, config: {timeoutMs: 200}}");
    assert!(world.headless(["hi"]).exits(1).stderr.contains("set `endpoint`"));
    let silent = TcpListener::bind("127.0.0.1:0")?;
    world.set_env("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://{}", silent.local_addr()?));

    let output = world.headless([script("root", [Reply::text("fine")])]).success();

    assert_eq!(output.stdout, "fine\n");
    assert!(output.stderr.contains("traces"), "{}", output.stderr);
    Ok(())
}
