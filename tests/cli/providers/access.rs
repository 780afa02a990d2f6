use std::fs::{Permissions, set_permissions};
use std::os::unix::fs::PermissionsExt;

use troupe_lab::{Fault, Reply, World, script};

use super::world;

fn save_credentials(world: &World, mode: u32, text: &str) {
    let path = world.write(world.home().join(".credentials.yaml"), text);
    set_permissions(path, Permissions::from_mode(mode)).expect("the file is ours");
}

#[test]
fn a_missing_key_says_how_to_set_one() {
    let (provider, mut world) = world();
    world.unset_env("DEEPSEEK_API_KEY");
    let stderr = world.headless(["hi"]).exits(1).stderr;
    assert!(stderr.contains("export DEEPSEEK_API_KEY=") && stderr.contains(".credentials.yaml"), "{stderr}");
    assert!(world.run(["doctor"]).exits(1).stdout.contains("export DEEPSEEK_API_KEY="));
    assert_eq!(provider.traffic().received, 0);
}

#[test]
fn the_environment_wins_over_a_credentials_file_however_it_was_saved() {
    let (provider, mut world) = world();
    save_credentials(&world, 0o600, "\u{feff}version: 1\r\nrefs:\r\n  DEEPSEEK_API_KEY: from-the-file\r\n");
    world.set_env("DEEPSEEK_API_KEY", "from-the-shell\r\n").headless(["hi"]).success();
    assert_eq!(provider.last_request().header("x-api-key"), Some("from-the-shell"));
    world.unset_env("DEEPSEEK_API_KEY").headless(["hi"]).success();
    assert_eq!(provider.last_request().header("x-api-key"), Some("from-the-file"));
}

#[test]
fn a_bad_credentials_file_is_explained_and_never_quoted() {
    let (_provider, mut world) = world();
    world.unset_env("DEEPSEEK_API_KEY");
    for (mode, text, advice) in [
        (0o644, "refs: {DEEPSEEK_API_KEY: hush-hush}", "chmod 600"),
        (0o600, "DEEPSEEK_API_KEY=hush-hush", "should be YAML"),
        (0o600, "refs:\n  DEEPSEEK_API_KEY: [hush-hush", "line 2"),
        (0o600, "", "no API key"),
    ] {
        save_credentials(&world, mode, text);
        let stderr = world.headless(["hi"]).exits(1).stderr;
        assert!(stderr.contains(advice) && !stderr.contains("hush"), "{stderr}");
    }
}

#[test]
fn a_key_that_the_server_quotes_reaches_neither_the_log_nor_the_screen() {
    let (provider, world) = world();
    provider.begin_outage(Fault::message(401, &format!("{} is not a key", World::KEY)));
    let stderr = world.headless(["hi"]).exits(1).stderr;
    assert!(stderr.contains("<key> is not a key (check the key from DEEPSEEK_API_KEY)"), "{stderr}");
    assert!(!format!("{:?}", world.root_log().events).contains(World::KEY));
}

#[test]
fn a_local_server_needs_no_key_but_an_address() {
    let (provider, mut world) = world();
    world.unset_env("OPENAI_API_KEY").headless(["--model", "openai-compatible/m", "hi"]).success();
    assert_eq!(provider.last_request().header("authorization"), None);
    let stderr = world.unset_env("OPENAI_BASE_URL").headless(["--model", "openai-compatible/m", "hi"]).exits(1).stderr;
    assert!(stderr.contains("set OPENAI_BASE_URL"), "{stderr}");
}

#[test]
fn a_proxy_is_used_for_all_but_this_machine() {
    let (provider, mut world) = world();
    let task = script("t", [Reply::text("hi")]);
    world.set_env("HTTP_PROXY", provider.url()).headless([&task]).success();
    assert_eq!(provider.last_request().path, "/v1/messages");
    // The provider plays the proxy, so this name is never looked up.
    world.set_env("DEEPSEEK_BASE_URL", "http://model.invalid").headless([&task]).success();
    assert_eq!(provider.last_request().path, "http://model.invalid/v1/messages");
}

#[test]
fn a_redirect_is_not_followed_with_the_key() {
    let ((provider, world), elsewhere) = (world(), troupe_lab::Provider::start());
    provider.begin_outage(Fault::status(307).header("location", &format!("{}/v1/messages", elsewhere.url())));
    assert!(world.headless(["hi"]).exits(1).stderr.contains("DEEPSEEK_BASE_URL"));
    assert_eq!(elsewhere.traffic().connections, 0);
}
