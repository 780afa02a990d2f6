//! The workflows that come with troupe, against a model that plays each part.

use serde_json::{Value, json};
use troupe_lab::{Provider, Reply, Request, Role, World};

use super::{broken, value};
use crate::world;

fn answer(value: Value) -> Reply {
    Reply::call("structured_output", value)
}

fn play(provider: &Provider, part: impl Fn(&str, &Request) -> Reply + Send + 'static) {
    provider.respond_with(move |request| Some(part(&request.texts(Role::User).concat(), request)));
}

fn run(world: &World, name: &str, args: Value) -> troupe_lab::Output {
    world.run(["workflow", "run", name, "--args", &args.to_string()])
}

#[test]
fn each_is_listed_and_can_be_printed() {
    let (_provider, world) = world();
    let listed = world.run(["workflow", "list"]).success().stdout;
    let names: Vec<_> = listed.lines().filter(|line| !line.starts_with(' ')).collect();
    assert_eq!(names, ["best-of-n", "fix-tests", "review-files"]);
    assert!(world.run(["workflow", "show", "fix-tests"]).success().stdout.contains("await agent("));
}

#[test]
fn review_files_keeps_checked_findings_and_names_the_gaps() {
    let (provider, world) = world();
    let finding = |line: u32, severity: &str| json!({"line": line, "severity": severity, "problem": "p", "fix": "f"});
    play(&provider, move |prompt, _| match prompt {
        _ if prompt.contains("List every file") => answer(json!({"files": ["clean.py", "buggy.py", "lost.py"]})),
        _ if prompt.contains("Another reviewer") => answer(json!({"real": [1, 3]})),
        _ if prompt.contains("buggy.py") => {
            answer(json!({"findings": [finding(1, "low"), finding(2, "high"), finding(3, "high")]}))
        }
        _ if prompt.contains("clean.py") => answer(json!({"findings": []})),
        _ => Reply::empty().after(vec![broken(); 9]),
    });
    let review = value(&run(&world, "review-files", json!({"glob": "*.py"})).success());
    let lines: Vec<_> = review["findings"].as_array().unwrap().iter().map(|finding| &finding["line"]).collect();
    assert_eq!(json!([review["reviewed"], review["notReviewed"], lines]), json!([2, ["lost.py"], [3, 1]]));
}

#[test]
fn fix_tests_goes_on_until_they_pass_or_its_rounds_are_spent() {
    let (provider, world) = world();
    let command = "test $(cat fixes | wc -l) -ge 3";
    play(&provider, move |prompt, request| match (prompt.contains("Run this command"), request.results().first()) {
        (true, None) => Reply::bash(command),
        (true, Some(output)) => answer(json!({"exitCode": u8::from(output.contains("exit code")), "failures": output})),
        (false, None) => Reply::bash("echo x >> fixes"),
        (false, Some(_)) => Reply::text("added one"),
    });
    let spent = run(&world, "fix-tests", json!({"command": command, "rounds": 1})).exits(1);
    assert!(spent.stderr.contains("still fail after 1 rounds"), "{spent:?}");
    let fixed = run(&world, "fix-tests", json!({"command": command})).success();
    assert_eq!(value(&fixed), json!({"passed": true, "fixes": ["added one", "added one"]}));
}

#[test]
fn best_of_n_judges_diffs_from_separate_worktrees() {
    let (provider, world) = world();
    world.write("place.txt", "main\n");
    world.git_init();
    play(&provider, |prompt, request| match request.step {
        _ if prompt.contains("# Candidate 3") => answer(json!({"best": 2, "reason": "neat"})),
        0 => Reply::bash("pwd > place.txt"),
        _ => Reply::text("done"),
    });
    let best = value(&run(&world, "best-of-n", json!({"task": "say where you are"})).success());
    let judged = provider.last_request().texts(Role::User).concat();
    assert_eq!(judged.matches("\n-main\n+/").count(), 3, "{judged}");
    assert!(judged.contains(&format!("# Candidate 2 (branch {})", best["branch"].as_str().unwrap())), "{best}");
    assert_eq!((best["others"].as_array().unwrap().len(), world.read("place.txt").as_str()), (2, "main\n"));
}
