//! The lasting shell of the `minimal` preset and of sdk-minimal.

use serde_json::json;
use troupe_lab::Call;

use super::{Desk, SESSION, STUBBORN, assert_has};

const OK: &str = "[Command finished with exit code 0]";

fn lasting(config: &str) -> Desk {
    let insert = format!("- insert: [{{id: persistent-bash, name: tool-bash-persistent, config: {config}}}]\n");
    Desk::patched(&format!("- id: tool-bash\n  disabled: true\n{insert}"))
}

#[test]
fn state_lasts_in_sdk_minimal_and_in_the_minimal_preset() {
    let preset = Desk::patched("- id: agent\n  config: {defaultPreset: minimal, idleUnloadMs: 1}\n");
    for desk in [preset, Desk::launched(|world| world.profile("sdk-minimal"))] {
        assert_eq!(desk.bash("mkdir sub; cd sub; name=kept; greet() { echo \"it's $name\"; }"), OK);

        let result = desk.bash("greet; basename $PWD >&2; printf end; (exit 7)");

        assert_eq!(result, "it's kept\nsub\nend\n[Command finished with exit code 7]");
    }
}

#[test]
fn broken_syntax_reading_input_and_moving_output_leave_the_shell_usable() {
    let desk = lasting("{}");
    desk.bash("name=kept");

    assert_has(&desk.bash("echo 'unclosed"), "exit code 2]");
    assert_eq!(desk.bash("cat"), OK);
    assert_eq!(desk.bash("exec >/dev/null 2>&1; sleep 600 &"), OK);

    assert_eq!(desk.bash("echo $name"), format!("kept\n{OK}"));
}

#[test]
fn an_exit_or_a_cancel_ends_the_shell_and_the_next_call_gets_a_new_one() {
    let desk = lasting("{}");
    assert_eq!(
        desk.bash("name=old; echo bye; exit 4"),
        "bye\n[The shell ended with exit code: 4]\n[The next command starts in a new shell]"
    );

    desk.begin(Call::bash(&format!("name=old; {STUBBORN}")));
    desk.world.wait_file("started");
    desk.sdk.call("session/cancel", json!({"sessionId": SESSION}));

    assert_eq!((&desk.finish()["error"]["code"], desk.commands()), (&json!("ABORTED"), Vec::new()));
    assert_eq!(desk.bash("echo ${name-new}"), format!("new\n{OK}"));
}

#[test]
fn a_timeout_ends_the_shell() {
    let desk = lasting("{timeoutMs: 200}");
    assert_has(&desk.bash("sleep 600"), "[timed out after 200ms]");
    assert_eq!(desk.commands(), [""; 0]);
}

#[test]
fn long_output_is_cut() {
    let result = lasting("{maxOutputChars: 200}").bash("seq 100000");
    assert!(
        result.starts_with("1\n2\n") && result.contains("\n100000\n[output truncated") && result.len() < 600,
        "{result}"
    );
}

#[test]
fn a_narrower_mode_replaces_the_shell() {
    let desk = lasting("{}");
    assert_eq!(desk.bash("touch before"), OK);

    desk.command("/permission read-only");

    assert_has(&desk.bash("touch after"), "[sandbox: file access denied under read-only mode]");
    assert!(!desk.world.path("after").exists());
}
