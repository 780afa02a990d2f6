use serde_json::{Value, json};

use super::{environment, outline, patched, refusal, rows};

fn patch(code: &str) -> String {
    format!("- id: shell\n  config:\n    value: !!js {}", Value::from(code))
}

fn config(code: &str) -> Value {
    let variables = [("N", "7"), ("DSH_MODE", "theirs"), ("TROUPE_MODE", "ours")];
    outline(&patched(&patch(code)).unwrap().evaluate(&environment(&variables)).unwrap())["shell"].take()
}

#[test]
fn expressions_see_the_host() {
    let cases = [
        ("Number(process.env.N ?? 1)", json!(7)),
        ("process.env.DSH_MODE", json!("ours")),
        ("process.cwd()", json!("/project")),
        ("['linux', 'darwin'].includes(process.platform)", json!(true)),
        ("dshHomePath('sessions')", json!("/home/ada/.troupe/sessions")),
        ("ctx.get('profileContext')?.name", json!("test")),
        ("process.getBuiltinModule('node:path').resolve('a', '..', 'b')", json!("/project/b")),
        ("JSON.parse('{\"a\": [1.5, null]}')", json!({"a": [1.5, null]})),
        ("1e6", json!(1_000_000)),
        ("'1'", json!("1")),
    ];
    for (code, expected) in cases {
        assert_eq!(config(code), json!({"value": expected}), "{code}");
    }
}

#[test]
fn undefined_leaves_its_key_out() {
    for code in ["process.env.UNSET", "ctx.headlessStartup.task", "ctx.get('nothing')"] {
        assert_eq!(config(code), json!({}));
    }
}

#[test]
fn disabled_follows_the_truth_of_javascript() {
    assert!(rows("- {id: shell, disabled: !!js process.env.HOME}").get("shell").is_none());
    assert!(rows("- {id: shell, disabled: !!js process.env.UNSET}").get("shell").is_some());
    assert!(rows("- {id: shell, disabled: !!js 1}").get("shell").is_none());
}

#[test]
fn the_config_of_a_disabled_row_never_runs() {
    assert!(rows("- {id: shell, disabled: true, config: !!js 'for (;;);'}").get("shell").is_none());
}

#[test]
fn a_failing_expression_is_named_and_bounded() {
    let cases = [
        ("proces.env.X", "proces is not defined"),
        ("Number('many')", "NaN"),
        ("process.getBuiltinModule('node:fs')", "not available"),
        ("(async () => 1)()", "not plain data"),
        ("for (;;);", "limit of 2s"),
        ("for (;;) new Promise(() => { for (;;); })", "limit of 2s"),
        ("new ArrayBuffer(1 << 28)", "out of memory"),
        ("(function f() { f() })()", "stack"),
    ];
    for (code, cause) in cases {
        let message = refusal(&patch(code));
        assert!(message.starts_with("mine.yml:3: `!!js` failed: ") && message.contains(cause), "{code}: {message}");
    }
}
