//! The rule that keeps every plugin replaceable: families meet only in `messages`.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

#[test]
fn families_depend_on_the_kernel_and_messages_and_never_on_each_other() {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["metadata", "--no-deps", "--offline", "--format-version=1"]).current_dir(env!("CARGO_MANIFEST_DIR"));
    let output = cargo.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();

    let mut seen = BTreeSet::new();
    for package in metadata["packages"].as_array().unwrap() {
        let manifest = Path::new(package["manifest_path"].as_str().unwrap());
        let folder =
            manifest.strip_prefix(env!("CARGO_MANIFEST_DIR")).unwrap().iter().next().unwrap().to_str().unwrap();
        let (allowed, banned): (&[&str], &[&str]) = match folder {
            "kernel" => (&[], &["reqwest"]),
            "support" => (&[], &["actix"]),
            "profiles" => (&["troupe-quickjs"], &["actix", "tokio"]),
            "messages" => (&["troupe-kernel"], &["reqwest"]),
            "actors" => (
                &[
                    "troupe-kernel",
                    "troupe-messages",
                    "troupe-http",
                    "troupe-markdown",
                    "troupe-quickjs",
                    "troupe-screen",
                ],
                &[],
            ),
            _ => continue,
        };
        seen.insert(folder);
        for dependency in package["dependencies"].as_array().unwrap().iter().filter(|it| it["kind"] != "dev") {
            let name = dependency["name"].as_str().unwrap();
            let fine = if name.starts_with("troupe-") { allowed.contains(&name) } else { !banned.contains(&name) };
            assert!(fine, "{} must not depend on {name}", package["name"]);
        }
    }
    assert_eq!(seen, ["actors", "kernel", "messages", "profiles", "support"].into());
}
