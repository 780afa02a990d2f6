use std::io::{Read, Write};
use std::net::TcpListener;
use std::time::Duration;

use troupe_lab::{Fault, Provider, Reply, Sdk, script};

use super::{WIRES, retried, retry_promptly, world};

#[test]
fn transient_faults_are_retried_and_a_failed_attempt_runs_no_call() {
    for route in WIRES {
        let (provider, mut world) = world();
        retry_promptly(&mut world, "");
        let limited = Fault::status(429).header("retry-after-ms", "20");
        let faults = [limited, Fault::status(500), Fault::Reset, Fault::Truncate, Fault::InStream("oops".into())];
        let task = script("t", [Reply::bash("echo x >> ran").after(faults), Reply::text("done")]);

        world.headless(["--model", &format!("{route}/mock"), &task]).success();

        assert_eq!(world.read("ran"), "x\n");
        assert_eq!(retried(&world), ["RATE_LIMIT", "SERVER", "TRANSPORT", "STREAM_CLOSED", "SERVER"], "{route}");
        let log = world.root_log();
        assert_eq!((&log.data("llm/retry")[0]["delayMs"], log.data("llm/retry-started").len()), (&20.into(), 5));
        let attempts = provider.requests();
        assert_eq!(attempts[0].bytes, attempts[5].bytes, "a failed attempt became visible");
    }
}

#[test]
fn a_fault_that_persists_ends_the_turn_after_five_retries() {
    let (provider, mut world) = world();
    retry_promptly(&mut world, "");
    let stderr = world.headless([script("t", [Reply::empty()])]).exits(1).stderr;
    assert!(stderr.contains("EMPTY_RESPONSE") && stderr.contains("gave up after attempt 6"), "{stderr}");
    assert_eq!(provider.attempts("t", 0), 6);
}

#[test]
fn what_waiting_cannot_mend_fails_at_once_with_its_cause() {
    for (fault, cause) in [
        (Fault::status(401), "AUTH"),
        (Fault::status(402), "QUOTA"),
        (Fault::body(429, r#"{"error":{"code":"insufficient_quota"}}"#), "QUOTA"),
        (Fault::status(404), "INVALID_REQUEST"),
        (Fault::status(500).header("x-should-retry", "false"), "INVALID_REQUEST"),
        (Fault::rate_limit(Duration::from_secs(7200)), "asks for a wait of 7200 s"),
        (Fault::status(503).header("retry-after", "Fri, 01 Jan 2100 00:00:00 GMT"), "asks for a wait"),
    ] {
        let (provider, world) = world();
        provider.begin_outage(fault);
        let stderr = world.headless(["hi"]).exits(1).stderr;
        assert!(stderr.contains(cause), "{stderr}");
        assert_eq!(provider.traffic().turned_away, 1, "{cause}");
    }
}

#[test]
fn a_providers_own_policy_wins() {
    let (provider, mut world) = world();
    world.patch("- {id: llm-deepseek, config: {retryPolicy: {mode: normal, maxRetries: 0}}}");
    provider.begin_outage(Fault::status(429));
    world.headless(["hi"]).exits(1);
    assert_eq!(provider.traffic().turned_away, 1);
}

#[test]
fn silence_is_timed_out_and_retried() {
    let (_provider, mut world) = world();
    retry_promptly(&mut world, "");
    world.patch("- {id: llm-deepseek, config: {streamIdleTimeoutMs: 1000}}");
    world.headless([script("t", [Reply::text("hi").after([Fault::Stall])])]).success();
    assert_eq!(retried(&world)[0], "TIMEOUT");
}

#[test]
fn endless_keep_alives_meet_the_progress_deadline() {
    let (_provider, mut world) = world();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    world.set_env("DEEPSEEK_BASE_URL", format!("http://{}", listener.local_addr().unwrap()));
    world.patch("- {id: llm-deepseek, config: {streamProgressTimeoutMs: 300, retryPolicy: {maxRetries: 0}}}");
    std::thread::spawn(move || -> std::io::Result<()> {
        // It hangs up on the question for /props.
        listener.accept()?.0.read_exact(&mut [0])?;
        let (mut socket, _) = listener.accept()?;
        socket.read_exact(&mut [0])?;
        socket.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        loop {
            socket.write_all(b": keep-alive\n\ndata: {\"type\":\"ping\"}\n\n")?;
            std::thread::sleep(Duration::from_millis(10));
        }
    });
    let stderr = world.headless(["hi"]).exits(1).stderr;
    assert!(stderr.contains("TIMEOUT: the provider sent no content"), "{stderr}");
}

#[test]
fn an_outage_is_waited_out_past_the_count_of_retries() {
    let (provider, world) = world();
    provider.begin_outage(Fault::status(503).header("retry-after", "0"));
    let process = world.spawn_headless(["hi"]);
    provider.wait_until("more refusals than retries", |traffic| traffic.turned_away > 7);
    provider.end_outage();
    process.wait().success();
}

#[test]
fn an_outage_ends_the_turn_at_its_deadline() {
    let (provider, mut world) = world();
    retry_promptly(&mut world, "outageDeadlineMs: 400");
    provider.begin_outage(Fault::status(503));
    assert!(world.headless(["hi"]).exits(1).stderr.contains("outageDeadlineMs"));
}

#[test]
fn a_fallback_takes_over_and_later_steps_go_straight_to_it() {
    let ((down, mut world), spare) = (world(), Provider::start());
    world.set_env("OPENAI_BASE_URL", spare.url());
    retry_promptly(&mut world, "fallbackAfterMs: 0, fallbacks: {deepseek-official: openai/spare}");
    down.begin_outage(Fault::status(529));

    world.headless([script("t", [Reply::bash("true"), Reply::text("done")])]).success();

    assert_eq!((down.traffic().turned_away, spare.traffic().received), (1, 2));
    let log = world.root_log();
    let models: Vec<_> = log.data("request/context").iter().map(|context| &context["model"]).collect();
    assert_eq!(models, ["deepseek-flash", "spare"]);
}

fn prompt_many(sdk: &Sdk, count: usize, reply: &Reply) {
    (0..count).for_each(|n| drop(sdk.prompt(&format!("s{n}"), &script("t", [reply.clone()]))));
}

fn all_complete(sdk: Sdk, count: usize) {
    (0..count).for_each(|n| assert_eq!(sdk.wait_turns(&format!("s{n}"), 1), ["completed"]));
    sdk.shutdown();
}

#[test]
fn many_agents_share_one_pause_and_all_finish() {
    let (provider, world) = world();
    provider.begin_outage(Fault::rate_limit(Duration::from_secs(1)));
    let (sdk, start) = (world.sdk(), std::time::Instant::now());
    sdk.prompt("first", "hi");
    sdk.wait_event("first", "llm/retry");
    prompt_many(&sdk, 30, &Reply::text("hi").held("gate"));
    provider.wait_until("two probes", |traffic| traffic.turned_away >= 3);
    provider.end_outage();

    assert!(provider.traffic().turned_away as u64 <= start.elapsed().as_secs() + 1, "more than a probe a second");
    provider.wait_held(30);
    provider.open("gate");
    all_complete(sdk, 30);
}

#[test]
fn agents_fit_through_a_provider_that_allows_few_streams() {
    let (provider, world) = world();
    provider.limit_streams(4);
    let sdk = world.sdk();
    prompt_many(&sdk, 40, &Reply::text("hi").held("gate"));
    provider.wait_until("a full provider", |traffic| traffic.held == 4 && traffic.turned_away > 0);
    provider.open("gate");
    all_complete(sdk, 40);
    assert_eq!(provider.attempts("t", 0), 40);
}

#[test]
fn streams_queue_when_descriptors_run_short() {
    let (provider, mut world) = world();
    let no_retries = world.patch("- {id: llm-retry, disabled: true}");
    let mut limited = world.program("sh");
    limited
        .args(["-c", r#"ulimit -n 100 && exec "$0" --profile sdk --patch "$1""#, env!("CARGO_BIN_EXE_troupe")])
        .arg(no_retries);
    let sdk = Sdk::spawn(&mut limited);
    sdk.initialize(&world.workspace());
    prompt_many(&sdk, 120, &Reply::text("hi").held("gate"));
    provider.wait_held(36);
    provider.open("gate");
    all_complete(sdk, 120);
}
