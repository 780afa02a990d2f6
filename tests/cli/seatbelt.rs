//! Seatbelt, as far as Linux can show it.

use troupe_lab::{Reply, script};

#[test]
#[cfg(target_os = "linux")]
fn where_seatbelt_is_missing_no_command_runs() {
    let (provider, mut world) = crate::world();
    world.patch("- {id: sandbox, config: {backend: seatbelt}}");

    world.headless([script("root", [Reply::bash("touch ran")])]).success();

    assert!(provider.last_request().results()[0].contains("it needs macOS's /usr/bin/sandbox-exec"));
    assert!(!world.path("ran").exists());
}
