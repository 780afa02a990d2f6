//! The rule that keeps every plugin replaceable: families meet only in `messages`.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

/// A folder, the folders that its crates may depend on, and outside crates that they may not. The first match counts.
const RULES: &[(&str, &[&str], &[&str])] = &[
    ("kernel", &[], &["reqwest"]),
    ("messages", &["kernel", "actors/support/text"], &["reqwest"]),
    ("profiles", &["actors/support"], &["actix", "tokio"]),
    ("actors/support/permits", &["kernel"], &[]),
    ("actors/support", &["actors/support"], &["actix"]),
    ("actors/acp", FRONT_END, &[]),
    ("actors/cluster", FRONT_END, &[]),
    ("actors/frontend", FRONT_END, &[]),
    ("actors/terminal", FRONT_END, &[]),
    ("actors/web", FRONT_END, &[]),
    ("actors", &["kernel", "messages", "actors/support"], &[]),
];

/// Front ends share the client layer too.
const FRONT_END: &[&str] = &["kernel", "messages", "actors/support", "actors/client"];

#[test]
fn families_depend_on_the_kernel_and_messages_and_never_on_each_other() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["metadata", "--no-deps", "--offline", "--format-version=1"]).current_dir(root);
    let output = cargo.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();

    let mut seen = BTreeSet::new();
    for package in metadata["packages"].as_array().unwrap() {
        let manifest = Path::new(package["manifest_path"].as_str().unwrap());
        let inside = manifest.strip_prefix(root).unwrap();
        let Some((folder, allowed, banned)) = RULES.iter().find(|(folder, ..)| inside.starts_with(folder)) else {
            continue;
        };
        seen.insert(folder);
        for dependency in package["dependencies"].as_array().unwrap().iter().filter(|it| it["kind"] != "dev") {
            let name = dependency["name"].as_str().unwrap();
            let fine = match dependency["path"].as_str() {
                Some(path) => allowed.iter().any(|folder| Path::new(path).starts_with(root.join(folder))),
                None => !banned.contains(&name),
            };
            assert!(fine, "{} must not depend on {name}", package["name"]);
        }
    }
    assert_eq!(seen.len(), RULES.len());
}
