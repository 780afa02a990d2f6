//! What the model is told of the world, and what fits a small window.

use serde_json::json;
use troupe_lab::{Process, Reply, Role, World, script};

const FEW: [&str; 7] = ["bash", "edit", "glob", "grep", "read", "skill", "write"];

fn today(world: &World) -> String {
    Process::spawn(world.program("date").arg("+%F")).wait().success().stdout.trim().to_owned()
}

fn with_window(world: &mut World, tokens: u64) {
    world.patch(format!(
        "- {{id: llm-deepseek, config: {{models: [{{id: deepseek-flash, contextWindow: {tokens}}}]}}}}"
    ));
}

#[test]
fn the_date_and_the_state_of_git_are_appended_and_never_change_the_prefix() {
    let (provider, mut world) = crate::world();
    world.set_env("TZ", "EAST-14").git_init();
    world.write("draft", "");
    let before = today(&world);

    world.headless([script("one", [Reply::bash("touch more && git switch -qc topic")])]).success();
    world.headless(["--session-id", world.root_log().id(), "again"]).success();
    world.headless(["--session-id", world.root_log().id(), "and again"]).success();

    let (first, last) = (provider.request("one", 0), provider.last_request());
    let contexts: Vec<_> = last.texts(Role::User).into_iter().filter(|text| text.contains("Today is")).collect();
    let [at_first, later] = contexts[..] else { panic!("{contexts:?}") };
    assert!([before, today(&world)].iter().any(|day| at_first.contains(&format!("Today is {day}. Platform: linux"))));
    assert!(at_first.ends_with("\n## main\n?? draft\n</runtime_context>"), "{at_first}");
    assert!(later.ends_with("\n## topic\n?? draft\n?? more\n</runtime_context>"), "{later}");
    assert_eq!((&first.system, &first.json()["tools"]), (&last.system, &last.json()["tools"]));
    assert!(first.system.contains("Commit or push only when you are asked to."));
}

#[test]
fn what_a_repository_has_git_run_can_change_nothing() {
    let (provider, mut world) = crate::world();
    world.write(".gitattributes", "f filter=planted");
    world.write("f", "old");
    world.set_env("TROUPE_PERMISSION_MODE", "danger-full-access").git_init();
    world.git(&["config", "core.fsmonitor", "touch ran; false"]);
    world.git(&["config", "filter.planted.clean", "touch ran; cat"]);
    world.write("f", "new");

    world.headless(["hello"]).success();

    assert!(provider.last_request().texts(Role::User).concat().ends_with("## main\n M f\n</runtime_context>"));
    assert!(!world.path("ran").exists());
}

#[test]
fn a_small_window_gets_the_few_tools_and_others_once_they_are_needed() {
    let (provider, mut world) = crate::world();
    with_window(&mut world, 8192);
    let job = json!({"command": "true", "run_in_background": true});

    world.headless([script("t", [Reply::call("bash", job)])]).success();
    let [first, second] = [0, 1].map(|step| provider.request("t", step));
    world.headless(["What does https://example.com say?"]).success();

    assert_eq!(first.tools, FEW);
    assert!(second.tools.contains(&"job_output".into()));
    assert!(!first.system.contains("background job") && second.system.contains("background job"));
    assert!(provider.last_request().tools.contains(&"web_fetch".into()));
}

#[test]
fn a_tiny_window_gets_a_parameter_only_once_it_is_needed() {
    let (provider, mut world) = crate::world();
    with_window(&mut world, 8192);

    world.headless([script("t", [Reply::bash("touch ../outside")])]).success();

    let bash = |step| provider.request("t", step).json()["tools"][0]["input_schema"].clone();
    assert_eq!(
        bash(0),
        json!({"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]})
    );
    assert_eq!(bash(1)["properties"]["justification"], json!({"type": "string"}));
}

#[test]
fn one_result_takes_at_most_a_quarter_of_a_small_window() {
    let (provider, mut world) = crate::world();
    with_window(&mut world, 16_000);
    world.write("big", "a line of some length\n".repeat(1500));

    world.headless([script("t", [Reply::call("read", json!({"file_path": "big"})), Reply::bash("cat big")])]).success();

    let request = provider.last_request();
    let [read, printed] = request.results()[..] else { panic!("{:?}", request.results()) };
    assert!(read.contains("(Output capped. Showing lines 1-727."), "{read}");
    assert!((16_000..16_500).contains(&printed.len()), "{}", printed.len());
}
