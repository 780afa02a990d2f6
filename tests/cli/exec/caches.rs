//! The package caches of a project. `tests/projects` has the package managers themselves use them.

use serde_json::json;
use troupe_lab::{Reply, World, script};

use super::{Desk, assert_has, desks};

#[test]
fn a_cache_lasts_and_belongs_to_one_project() {
    for desk in desks(|_| {}) {
        let cache = desk.bash("mkdir -p $XDG_CACHE_HOME; echo kept >$XDG_CACHE_HOME/file; printf %s $XDG_CACHE_HOME");
        let desk = desk.restart(|_| {});
        assert_eq!(desk.bash("cat $XDG_CACHE_HOME/file"), "kept\n");

        let other = desk.world.write("../other/file", "").with_file_name("");
        let attempt = format!("echo x >{cache}/file; cat $XDG_CACHE_HOME/file");
        let task = script("other", [Reply::bash(&attempt), Reply::text("$RESULT")]);
        let mut run = desk.world.profile("headless");
        let said = troupe_lab::Process::spawn(run.current_dir(other).arg(task)).wait().success().stdout;

        assert_has(&said, "[exit code: 1]");
        assert_eq!(desk.world.read(format!("{cache}/file")), "kept\n");
        assert!(!desk.world.root().join(".cache").exists());
    }
}

#[test]
fn cargo_has_the_users_programs_and_settings_and_a_registry_of_its_own() {
    let prepare = |world: &mut World| {
        world.write("../cargo/bin/tool", "a program\n");
        world.write("../cargo/config.toml", "# a mirror\n");
        world.write("../cargo/credentials.toml", "secret\n");
        world.write("../cargo/registry/src/old", "");
        let home = world.root().join("cargo");
        world
            .set_env("CARGO_HOME", home)
            .patch("- id: sandbox-policy\n  config: {hiddenPaths: [~/cargo/credentials.toml]}\n");
    };
    for desk in desks(prepare) {
        let command = "cd $CARGO_HOME; cat bin/tool config.toml credentials.toml 2>/dev/null; touch bin/new 2>/dev/null
            mkdir -p registry/src; echo fetched >registry/src/new";
        assert_eq!(desk.bash(command), "a program\n# a mirror\n");

        let source = desk.bash("printf %s $CARGO_HOME/registry/src/new");
        assert_has(&desk.text("read", json!({"file_path": source})), "fetched");
        assert!(
            !desk.world.path("../cargo/registry/src/new").exists() && !desk.world.path("../cargo/bin/new").exists()
        );
    }
}

#[test]
fn a_cache_that_the_profile_opens_or_keeps_is_the_users_own() {
    let opened = "- id: sandbox-policy\n  config: {writableRoots: [~/.cargo/registry, ~/go/pkg/mod]}\n";
    let kept = "- id: shell-env\n  config: {privateCaches: false}\n";
    for patch in [opened.to_owned(), format!("{opened}{kept}")] {
        let desk = Desk::with(|world| {
            world.write("../.cargo/registry/old", "");
            world.write("../go/pkg/mod/old", "");
            world.patch(&patch);
        });

        desk.bash("touch ${CARGO_HOME:-~/.cargo}/registry/new ${GOMODCACHE:-~/go/pkg/mod}/new");

        assert!(desk.world.path("../.cargo/registry/new").exists() && desk.world.path("../go/pkg/mod/new").exists());
        assert_eq!(desk.bash("echo ${PIP_CACHE_DIR:-unset}") == "unset\n", patch.contains(kept));
    }
}

#[test]
fn browsers_that_the_user_installed_are_found_and_others_can_be_added() {
    let desk = Desk::with(|world| drop(world.write("../.cache/ms-playwright/chromium-1/chrome", "installed\n")));
    let command = "cd $XDG_CACHE_HOME/ms-playwright && mkdir firefox-1 && cat chromium-1/chrome";
    assert_eq!(desk.bash(command), "installed\n");
}
