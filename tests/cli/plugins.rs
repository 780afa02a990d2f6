//! `troupe plugin`, plugins that come with a project, and the watcher of a long-running profile.

use serde_json::json;
use troupe_lab::{Reply, script};

use crate::world;

const PROTECT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/plugins/protect");
const GREETER: &str =
    "export const apply = (ctx) => ctx.tools.register({name: 'greet', description: 'Hi.', execute: () => 'hello'});";

fn greet(name: &str) -> String {
    script(name, [Reply::call("greet", json!({})), Reply::text("$RESULT")])
}

#[test]
fn a_bundle_from_a_folder_applies_from_add_until_remove() {
    let (_provider, world) = world();
    let write = Reply::call("write", json!({ "file_path": "migrations/1.sql", "content": "x" }));
    let task = |name| script(name, [write.clone(), Reply::text("$RESULT")]);

    world.run(["plugin", "add", PROTECT]).success();
    assert!(world.run(["plugin", "add", PROTECT]).exits(1).stderr.contains("remove"));
    assert_eq!(world.run(["plugin", "list"]).success().stdout, "protect\tall profiles\n");
    assert!(world.headless([task("with")]).success().stdout.contains("needs approval"));

    assert!(world.run(["plugin", "remove", "protec"]).exits(1).stderr.contains("did you mean `protect`"));
    world.run(["plugin", "remove", "protect"]).success();
    world.headless([task("without")]).success();
    assert_eq!(world.read("migrations/1.sql"), "x");
}

#[test]
fn a_bundle_from_git_goes_into_one_profile_and_a_broken_one_into_none() {
    let (_provider, world) = world();
    world.write("cordis.patch.yml", "- insert: [{id: greeter, name: ./greeter.js}]");
    world.write("greeter.js", GREETER);
    world.git_init();
    world.write("greeter.js", "broken(");
    let (folder, url) = (world.workspace().display().to_string(), format!("file://{}", world.workspace().display()));

    assert!(world.run(["plugin", "add", &folder]).exits(1).stderr.contains("nothing was installed"));
    assert!(world.run(["plugin", "add", "@someone/dsh-thing"]).exits(1).stderr.contains("porting-a-dsh-plugin"));
    world.run(["plugin", "--profile", "headless", "add", &url, "--name", "greeter"]).success();

    assert_eq!(world.run(["plugin", "list"]).success().stdout, "greeter\tthe profile headless\n");
    assert_eq!(world.headless([greet("t")]).success().stdout.trim(), "hello");
}

#[test]
fn a_running_server_takes_up_a_bundle_as_it_is_installed() {
    let (provider, world) = world();
    let plugin = r#"
from pathlib import Path
from troupe_plugin import Plugin
plugin = Plugin()
plugin.on("loader/reloaded")(lambda _: Path(plugin.config["signal"]).write_text("loaded\n"))
@plugin.tool()
def greet(): return "hello"
plugin.run()
"#;
    let row = json!({ "name": "./greeter.py", "config": { "signal": world.path("signal") } });
    world.write("greeter/cordis.patch.yml", json!([{ "insert": [row] }]).to_string());
    world.write("greeter/greeter.py", plugin);
    let sdk = world.sdk();

    world.run(["plugin", "add", "greeter"]).success();
    world.wait_file("signal");
    sdk.prompt("session", &greet("t"));
    sdk.wait_turns("session", 1);

    assert_eq!(provider.request("t", 1).results(), ["hello"]);
    sdk.shutdown();
}

#[test]
fn only_long_running_profiles_watch() {
    let (_provider, world) = world();
    let watches = |profile| {
        let dump = world.run(["--profile", profile, "--dump-config"]).success().stdout;
        !dump.split("- id: ").find(|row| row.starts_with("hmr")).expect("the row").contains("disabled: true")
    };
    assert_eq!(["headless", "sdk", "web", "acp"].map(watches), [false, true, true, true]);
}

#[test]
fn a_projects_plugin_runs_only_while_its_files_are_as_they_were_trusted() {
    let (_provider, world) = world();
    world.write(".troupe/plugins/greeter.js", GREETER);
    let untrusted = world.headless([greet("before")]).success();
    assert!(untrusted.stderr.contains("troupe trust") && untrusted.stdout.contains("Error"), "{}", untrusted.stderr);

    world.run(["trust"]).success();
    assert_eq!(world.headless([greet("trusted")]).success().stdout.trim(), "hello");

    world.write(".troupe/plugins/greeter.js", GREETER.replace("hello", "changed"));
    assert!(world.headless([greet("after")]).success().stdout.contains("Error"));
}

#[test]
fn a_script_saved_with_crlf_is_not_said_to_be_missing() {
    let (_, world) = world();
    let script = world.write(world.home().join("tool.sh"), "#!/bin/sh\r\nexit\r\n");
    std::fs::set_permissions(script, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    world.write(world.home().join("cordis.patch.yml"), "- insert: [{name: ./tool.sh}]");
    let output = world.headless(["hi"]).exits(1);
    assert!(output.stderr.contains("that line ends in CRLF"), "{output:?}");
}
