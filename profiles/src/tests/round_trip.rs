use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::{environment, outline, patched, rows};

const TRICKY: &str = "true|No|null|~|1e3|0x1f|1_0|-|- a|a: b|a:|a #b|!!js x|\\*a|<<|\\.inf|[a-z/:.-]{0,4}|(?s).{0,8}";

fn value() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        any::<i16>().prop_map(|n| Value::from(f64::from(n) / 4.0)),
        TRICKY.prop_map(Value::from),
    ];
    leaf.prop_recursive(4, 24, 4, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
            prop::collection::vec((TRICKY, inner), 0..4).prop_map(Value::from_iter),
        ]
    })
}

/// JSON in ASCII, which is also YAML.
fn flow(value: &Value) -> String {
    let escape = |c: char| if (' '..='~').contains(&c) { c.to_string() } else { format!("\\U{:08x}", u32::from(c)) };
    value.to_string().chars().map(escape).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_dump_loads_back_to_the_same_config(config in value()) {
        let dump = patched(&flow(&json!([{"id": "plan", "config": config}]))).unwrap().dump();
        prop_assert_eq!(&rows(&dump)["planning"]["plan"], &config, "{}", dump);
    }

    #[test]
    fn any_text_gives_rows_or_a_message_that_names_the_file(
        words in prop::collection::vec(
            "- |id: |shell|planning|insert: |config: |name: |group: true|\n|  |\\[|\\]|\\{|\\}|, |&a |\\*a|!!js |<<: |.",
            0..24,
        )
    ) {
        let rows = patched(&words.concat()).and_then(|profile| profile.evaluate(&environment(&[])).map(|rows| outline(&rows)));
        prop_assert!(rows.as_ref().err().is_none_or(|problem| problem.to_string().starts_with("mine.yml")), "{:?}", rows);
    }
}

#[test]
fn a_dump_names_origins_and_leaves_expressions_alone() {
    let patch =
        "- {id: plan, disabled: !!js \"process.env.X === '1'\"}\n- insert: [{name: extra, config: [{a: 1, b: []}]}]";
    let expected = r#"# == bundle
- id: shell
  name: tool-bash
  config:
    timeoutMs: 1
    quiet: true
- id: planning
  name: cordis:group
  group: true
  config:
    # == bundle, patched by mine.yml
    - id: plan
      name: plan-mode
      disabled: !!js "process.env.X === '1'"
# == mine.yml
- id: extra
  name: extra
  config:
    - a: 1
      b: []
"#;
    assert_eq!(patched(patch).unwrap().dump(), expected);
}
