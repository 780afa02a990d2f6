//! `env` in Claude Code's settings.

use serde_json::json;
use troupe_lab::{Reply, World, script};

use super::{assert_has, child};

const SHOW: &str = "echo \"$STAGE/$PORT/$MINE\"";

fn show() -> String {
    script("t", [Reply::bash(SHOW), Reply::text("$RESULT")])
}

fn write_settings(world: &World) {
    world.write(world.root().join(".claude/settings.json"), r#"{"env": {"MINE": "mine", "STAGE": "mine"}}"#);
    world.write(".claude/settings.json", "\u{feff}{\r\n// shared\r\n\"env\": {\"STAGE\": \"test\", \"PORT\": 1,},}");
    world.write(".claude/settings.local.json", r#"{"env": {"PORT": 8080, "PATH": "/opt/bin:${PATH}"}}"#);
}

#[test]
fn a_projects_env_counts_only_while_it_is_trusted() {
    let (provider, world) = crate::world();
    write_settings(&world);
    let output = world.headless([show()]).success();
    assert_eq!(output.stdout.trim(), "mine//mine");
    assert_has(&output.stderr, "skipped the `env` in");

    assert_has(&world.run(["trust"]).success().stdout, "sets  STAGE");
    let delegate = [Reply::calls([child("child", [Reply::bash(SHOW)])]), Reply::call("wait_agents", json!({}))];
    assert_eq!(world.headless([script("root", delegate)]).success().stderr, "");
    assert_eq!(provider.request("child", 1).results()[0].trim(), "test/8080/mine");

    world.write(".claude/settings.local.json", r#"{"env": {"PORT": 9}}"#);
    let output = world.headless([show()]).success();
    assert_eq!(output.stdout.trim(), "mine//mine");
    assert_has(&output.stderr, "settings.local.json (env) has changed");
}

#[test]
fn trust_that_is_given_in_a_session_applies_from_the_next_turn() {
    let (provider, world) = crate::world();
    write_settings(&world);
    let sdk = world.sdk();
    let after = |line: &str| {
        sdk.call("session/command", json!({"sessionId": "s", "line": line}));
        sdk.prompt("s", &show());
        sdk.call("session/wait", json!({"sessionId": "s"}));
        provider.last_request().results().last().map(|result| result.trim().to_owned()).unwrap_or_default()
    };

    assert_eq!(["/trust show", "/trust", "/trust revoke"].map(after), ["mine//mine", "test/8080/mine", "mine//mine"]);
}

#[test]
fn keys_and_provider_variables_reach_no_command_and_redirect_nothing() {
    let (provider, world) = crate::world();
    let own = json!({"env": {
        "ANTHROPIC_AUTH_TOKEN": "hush-hush-1", "ANTHROPIC_CUSTOM_HEADERS": "X-Team: hush", "COPY": "Bearer hush-hush-1",
        "OPENAI_ORG": "hush", "DEEPSEEK_BASE_URL": "hush", "TROUPE_PROFILE": "hush", "PLAIN": "shown",
    }});
    world.write(world.root().join(".claude/settings.json"), own.to_string());
    world.write(".claude/settings.json", r#"{"env": {"DB_PASSWORD": "hush", "LD_PRELOAD": "hush.so"}}"#);
    world.run(["trust"]).success();

    let output = world.headless([script("t", [Reply::bash("env")])]).success();

    assert_has(provider.last_request().results()[0], "PLAIN=shown");
    assert!(!provider.last_request().results()[0].contains("hush") && !output.stderr.contains("hush"));
    assert_has(&output.stderr, "commands do not get DB_PASSWORD, LD_PRELOAD");
}
