//! The settings of dsh's that are dropped or refused.

use std::fmt::Write;
use std::path::Path;

use serde_json::{Value, json};

use super::{environment, patched};
use crate::Problem;
use crate::unsupported::{SETTINGS, Section};

/// What is left of a new row's config, and the warnings.
fn load(plugin: &str, config: &str, workspace: &Path) -> Result<(Value, Vec<String>), Problem> {
    let profile = patched(&format!("- insert:\n  - id: row\n    name: {plugin}\n    config:\n      {config}\n"))?;
    let mut entry = profile.evaluate(&environment(&[]))?.pop().unwrap();
    let warnings = entry.drop_unsupported(workspace)?;
    Ok((entry.config, warnings.iter().map(Problem::to_string).collect()))
}

#[test]
fn a_setting_is_dropped_at_any_depth_with_a_warning_that_places_it() {
    let config = "providers: {a.b: {displayName: A, models: [{id: m, name: M, compat: {supportsStore: false}}]}}";
    let (left, warnings) = load("'@deepseek-ai/dsh-llm-pi-ai'", config, Path::new("/")).unwrap();

    assert_eq!(left, json!({"providers": {"a.b": {"models": [{"id": "m", "compat": {}}]}}}));
    assert_eq!(warnings.len(), 3, "{warnings:?}");
    let place = "mine.yml:5: row `row`, config.providers.a.b.models[0].name: ignored";
    assert!(warnings.iter().any(|warning| warning.starts_with(place)), "{warnings:?}");
}

#[test]
fn the_same_key_of_another_plugin_stays() {
    let loaded = load("tool-lsp", "timeoutMs: 5", Path::new("/")).unwrap();
    assert_eq!(loaded, (json!({"timeoutMs": 5}), Vec::new()));
}

#[test]
fn a_restriction_is_refused_with_what_to_use_instead() {
    for (plugin, config, advice) in [
        ("llm-deepseek-api-key", "timeoutMs: 5000", "`streamIdleTimeoutMs`"),
        ("llm-pi-ai", "providers: !!js '({own: {timeoutMs: 1}})'", "config.providers.own.timeoutMs"),
        ("llm-pi-ai", "providers: {own: {modelOverrides: {m: {imagePixelBudget: low}}}}", "`attachment-local`"),
        ("terminal-bash", "maxReadBytes: !!js 256 * 1024 - 1", "at least 262144; use `maxResultBytes`"),
        ("terminal-bash", "shellDialect: pwsh", "unless it is `bash`"),
    ] {
        let refusal = load(plugin, config, Path::new("/")).expect_err(config).to_string();
        assert!(refusal.starts_with("mine.yml:5: ") && refusal.contains(advice), "{refusal}");
    }
}

#[test]
fn a_value_that_restricts_nothing_is_only_dropped() {
    for (plugin, config) in [
        ("terminal-bash", "maxReadBytes: !!js 256 * 1024"),
        ("terminal-bash", "shellDialect: bash"),
        ("llm-deepseek-api-key", "thinkingBudgets: {}"),
        ("llm-deepseek-api-key", "timeoutMs: null"),
    ] {
        let (left, warnings) = load(plugin, config, Path::new("/")).unwrap();
        assert_eq!((left, warnings.len()), (json!({}), 1), "{config}");
    }
}

#[test]
fn a_root_must_hold_the_workspace() {
    let scratch = tempfile::tempdir().unwrap();
    let workspace = scratch.path().canonicalize().unwrap();
    std::fs::create_dir(workspace.join("inner")).unwrap();
    let loads = |root: &str| load("sandbox-policy", &format!("workspaceRoot: '{root}'"), &workspace).is_ok();

    assert!(loads(workspace.to_str().unwrap()) && loads(".") && loads(".."));
    assert!(!loads("inner") && !loads("/no/such/folder"));
}

#[test]
fn the_manual_shows_the_table() {
    let mut table = "|---|---|---|---|\n".to_owned();
    for setting in SETTINGS {
        let section = match setting.section {
            Section::Plugin(plugin) => &format!("`{plugin}`"),
            Section::FileSystem => "`fs-local`, `fs-sandbox`",
            Section::Provider => "a provider",
            Section::Model => "a model",
            Section::Compat => "`compat`",
            Section::LanguageServer => "a server of `lsp-stdio`",
        };
        let outcome = setting.refused_unless.map_or("ignored".to_owned(), |unless| format!("**refused**{unless}"));
        writeln!(table, "| {section} | `{}` | {outcome} | {} |", setting.keys.join("`, `"), setting.advice).unwrap();
    }
    let manual = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/from-dsh.md")).unwrap();
    assert!(manual.contains(&format!("{table}\n")), "docs/from-dsh.md should have this table:\n{table}");
}
