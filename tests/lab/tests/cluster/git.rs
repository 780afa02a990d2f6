//! Workspaces that come from a git URL.

use serde_json::json;
use troupe_lab::{Reply, script};

use crate::fleet::{Fleet, sender};

/// Makes a repository whose branch `start` has a file that `main` lacks, and gives the flags that name it.
fn origin(fleet: &Fleet) -> [String; 3] {
    let world = &fleet.world;
    world.write(".gitignore", "cache\n");
    world.git_init();
    world.git(&["switch", "--quiet", "--create", "start"]);
    world.write("notes", "first\n");
    world.git(&["add", "notes"]);
    world.git(&["commit", "--quiet", "--message", "Add notes"]);
    world.git(&["switch", "--quiet", "main"]);
    let (url, checkouts) = (world.workspace(), world.root().join("checkouts"));
    [format!("--git=file://{}", url.display()), "--ref=start".into(), format!("--checkouts={}", checkouts.display())]
}

#[test]
#[ignore = "needs the servers of tests/cluster/run"]
fn a_failover_keeps_each_finished_calls_files_and_the_result_is_a_branch() {
    let mut fleet = Fleet::start(&["a", "b"], 1);
    let [url, start, checkouts] = origin(&fleet);
    let replies = [
        Reply::bash(
            "echo second >> notes; git init -q added/inner; git init -q added; echo new > added/inner/file; touch cache",
        ),
        Reply::bash("echo third >> notes; ls").held("kill"),
        Reply::text("$RESULT"),
    ];
    let task = fleet.submit(&[&url, &start, &checkouts, &script("task", replies)]);
    let victim = sender(&fleet.provider.request("task", 1));

    fleet.remove(&victim).kill();
    fleet.provider.open("kill");

    let watched = fleet.run(&["watch", &task]).success();
    assert_eq!(watched.stdout.trim(), "added\nnotes", "an ignored file is not kept");
    assert!(watched.stderr.contains(&format!("on the branch troupe/{task}")));
    assert_eq!(fleet.world.git(&["show", &format!("troupe/{task}:notes")]).trim(), "first\nsecond\nthird");
    assert_eq!(
        fleet.world.git(&["ls-tree", "-r", "--name-only", &format!("troupe/{task}")]).trim(),
        ".gitignore\nadded/inner/file\nnotes"
    );
    assert_eq!(fleet.world.git(&["rev-list", "--count", &format!("start..troupe/{task}")]).trim(), "2");
    assert_eq!(std::fs::read_dir(fleet.world.root().join("checkouts")).expect("it was made").count(), 0);

    let unknown = fleet.submit(&[&url, "--ref=unheard-of", &checkouts, "hello"]);
    assert!(fleet.run(&["watch", &unknown]).exits(1).stderr.contains("cannot check out unheard-of"));
}

#[test]
#[ignore = "needs the servers of tests/cluster/run"]
fn an_agent_waits_for_a_push_that_is_refused_and_forces_nothing() {
    let fleet = Fleet::start(&["a"], 1);
    let [url, start, checkouts] = origin(&fleet);
    let replies = [Reply::bash("echo second >> notes").held("pushed"), Reply::text("done")];
    let task = fleet.submit(&[&url, &start, &checkouts, &script("task", replies)]);
    fleet.provider.wait_held(1);
    let branch = format!("troupe/{task}");
    let theirs = fleet.world.git(&["commit-tree", "-p", &branch, "-m", "Theirs", "start^{tree}"]);
    fleet.world.git(&["branch", "--force", &branch, theirs.trim()]);

    fleet.provider.open("pushed");

    fleet.workers["a"].wait_stderr("waits until its work is pushed");
    assert_eq!(fleet.answer(&task), "done");
    assert_eq!(fleet.world.git(&["rev-parse", &format!("{branch}^")]), theirs);
    assert_eq!(fleet.world.git(&["show", &format!("{branch}:notes")]).trim(), "first\nsecond");
}

#[test]
#[ignore = "needs the servers of tests/cluster/run"]
fn a_task_whose_push_never_succeeds_can_be_cancelled_and_its_files_are_kept() {
    let fleet = Fleet::start(&["a"], 1);
    let [url, start, checkouts] = origin(&fleet);
    let task =
        fleet.submit(&[&url, &start, &checkouts, &script("task", [Reply::bash("echo second >> notes").held("moved")])]);
    fleet.provider.wait_held(1);
    std::fs::rename(fleet.world.path(".git"), fleet.world.path("moved")).expect("it is ours");
    fleet.provider.open("moved");
    fleet.workers["a"].wait_stderr("waits until its work is pushed");

    fleet.run(&["cancel", &task]).success();

    assert!(fleet.run(&["watch", &task]).exits(1).stderr.contains("the task was cancelled"));
    fleet.workers["a"].wait_stderr("not all of it was pushed");
    assert_eq!(fleet.world.read(format!("../checkouts/{task}/work/notes")), "first\nsecond\n");
}

#[test]
#[ignore = "needs the servers of tests/cluster/run"]
fn children_share_the_checkout_unless_they_have_a_worktree_and_then_they_are_placed() {
    // One worker, so that the parent and its stand-ins, whose workspaces differ, are in one process.
    let fleet = Fleet::start(&["a"], 2);
    let [url, start, checkouts] = origin(&fleet);
    let run = |name: &str, command: &str| script(name, [Reply::bash(command), Reply::text("$RESULT")]);
    let prompts = json!({
        "beside": run("beside", "echo second >> notes"),
        "apart": run("apart", "echo third >> notes"),
        "idle": run("idle", "true"),
        "merge": run("merge", "git reset -q --hard && git merge -q BRANCH && cat notes"),
    });
    let workflow = "await agent(args.beside);\n\
                    const options = {worktree: true, details: true};\n\
                    const [apart, idle] = await Promise.all([agent(args.apart, options), agent(args.idle, options)]);\n\
                    const merged = await agent(args.merge.replace('BRANCH', apart.worktree.branch));\n\
                    return [apart.worktree.diff.split('\\n').at(-1), idle.worktree.diff, merged.trim()];";
    let file = fleet.world.write("../apart.js", workflow);
    let file = format!("--workflow={}", file.display());
    let task = fleet.submit(&[&url, &start, &checkouts, &file, "--args", &prompts.to_string()]);

    let answer: serde_json::Value = serde_json::from_str(&fleet.answer(&task)).expect("it is JSON");
    assert_eq!(answer, json!(["+third", "", "first\nsecond\nthird"]));
    assert_eq!(fleet.world.git(&["show", &format!("troupe/{task}:notes")]).trim(), "first\nsecond\nthird");
    assert_eq!(fleet.world.git(&["branch", "--list", "troupe/*"]).lines().count(), 2, "an unchanged branch is deleted");
    assert_eq!(
        fleet.sql("SELECT count(*) FROM events WHERE type = 'cluster/taken'"),
        ["3"],
        "the task and two children"
    );
}
