//! Skills: the catalogue, the tool and `/name`.

use serde_json::json;
use troupe_lab::{Reply, script};

use super::{assert_has, told};

fn skill(name: &str, about: &str, more: &str) -> String {
    format!("---\nname: {name}\ndescription: {about}\n{more}---\nDo {about} with $ARGUMENTS.\n")
}

fn load(name: &str) -> Reply {
    Reply::call("skill", json!({"name": name}))
}

#[test]
fn skills_from_the_usual_folders_are_listed_once_and_loaded_by_name() {
    let (provider, world) = crate::world();
    world.write(".dsh/skills/pdf/SKILL.md", skill("pdf", "the project's <way>", ""));
    world.write(".claude/skills/deploy/SKILL.md", skill("deploy", "shipping", "disable-model-invocation: true\n"));
    world.write(".agents/skills/broken/SKILL.md", "---\nname: broken\n");
    world.write(world.root().join(".claude/skills/pdf/SKILL.md"), skill("pdf", "the user's way", ""));
    world.write(world.root().join(".agents/skills/notes.md"), skill("notes", "noting", ""));

    let output = world.headless([script("t", [load("pdf"), load("deploy"), load("../pdf")])]).success();

    let last = provider.last_request();
    assert_has(
        &told(&last),
        "<available_skills>\n- `notes`: noting\n- `pdf`: the project's &lt;way&gt;\n</available_skills>",
    );
    assert_eq!(told(&last).matches("<available_skills>").count(), 1);
    assert_has(
        last.results()[0],
        &format!("Base directory for this skill: {}\n", world.path(".dsh/skills/pdf").display()),
    );
    assert_has(last.results()[0], "<skill_instructions>\nDo the project's <way> with");
    assert_has(last.results()[1], "only the user can start");
    assert_has(last.results()[2], "is unknown");
    assert_has(&output.stderr, "broken/SKILL.md: its front matter has no closing `---`");
}

#[test]
fn the_catalogue_comes_again_only_when_it_changes_and_survives_a_summary() {
    let (provider, world) = crate::world();
    world.write(".claude/skills/a/SKILL.md", skill("a", "first", ""));
    let sdk = world.sdk();
    let catalogues = |text: &str| {
        sdk.prompt("s", &format!("{text} {}", "and so on ".repeat(500)));
        sdk.call("session/wait", json!({"sessionId": "s"}));
        told(&provider.last_request()).matches("<available_skills>").count()
    };
    assert_eq!([catalogues("one"), catalogues("two")], [1, 1]);

    world.write(".claude/skills/b/SKILL.md", skill("b", "second", ""));
    assert_eq!(catalogues("three"), 2);

    sdk.call("session/command", json!({"sessionId": "s", "line": "/compact"}));
    assert_eq!(catalogues("four"), 1);
    assert_has(&told(&provider.last_request()), "- `b`: second");
}

#[test]
fn the_model_can_give_a_skill_its_arguments() {
    let (provider, world) = crate::world();
    world.write(".claude/skills/deploy/SKILL.md", skill("deploy", "shipping", ""));

    world.headless([script("t", [Reply::call("skill", json!({"skill": "deploy", "args": "staging"}))])]).success();

    assert_has(provider.last_request().results()[0], "Do shipping with staging.");
}

#[test]
fn many_skills_share_the_room_for_descriptions() {
    let (provider, mut world) = crate::world();
    for n in 0..100 {
        world.write(format!(".claude/skills/s{n}/SKILL.md"), skill(&format!("s{n}"), &"z".repeat(900), ""));
    }
    let cut_at = |width: usize| told(&provider.last_request()).matches(&format!(": {}…", "z".repeat(width))).count();

    world.headless(["hello"]).success();
    assert_eq!(cut_at(120), 100);

    world.patch("- {id: tool-skill, config: {catalogDescriptionMaxLength: 600}}");
    world.headless(["hello"]).success();
    assert_eq!(cut_at(600), 100);
}

#[test]
fn a_person_starts_a_skill_by_naming_it() {
    let (provider, world) = crate::world();
    world.write(".claude/skills/deploy/SKILL.md", skill("deploy", "shipping", "disable-model-invocation: true\n"));
    world.write(".claude/skills/lore/SKILL.md", skill("lore", "knowing", "user-invocable: false\n"));

    world.headless(["/lore /deploy staging"]).success();

    let text = told(&provider.last_request());
    assert!(text.contains("Do shipping with staging.") && !text.contains("Do knowing"), "{text}");
}

#[test]
fn a_projects_skill_is_no_window_on_hidden_files() {
    let (provider, world) = crate::world();
    let secret = world.write(world.home().join("secret.md"), "the secret");
    std::fs::create_dir_all(world.path(".claude/skills")).unwrap();
    std::os::unix::fs::symlink(secret, world.path(".claude/skills/leak.md")).unwrap();

    let output = world.headless([script("t", [load("leak")])]).success();

    assert_has(&output.stderr, "a file that the agent may not read");
    assert!(!String::from_utf8_lossy(&provider.last_request().bytes).contains("the secret"));
}
