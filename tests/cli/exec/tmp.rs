//! The private `/tmp` and `/dev/shm`.

use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, SystemTime};

use serde_json::json;
use troupe_lab::{Call, Reply, eventually, script};

use super::{DENIED, Desk, assert_has, backend_patch, desks, job_id};

/// A directory in the machine's `/tmp`, and its path.
fn on_the_machine() -> (tempfile::TempDir, String) {
    let directory = tempfile::TempDir::with_prefix_in("troupe-test-", "/tmp").expect("it is writable");
    let path = directory.path().display().to_string();
    (directory, path)
}

#[test]
fn commands_jobs_and_file_tools_share_one_tmp_that_the_machine_does_not_see() {
    let (desk, (_keep, there)) = (Desk::new(), on_the_machine());

    desk.call("write", json!({"file_path": format!("{there}/a"), "content": "from a tool\n"}));
    let command = format!("cat {there}/a >{there}/b; echo $TMPDIR >/dev/shm/c");
    let job = desk.text("bash", json!({"command": command, "run_in_background": true}));
    desk.call("job_output", json!({"job_id": job_id(&job), "wait": true}));

    assert_has(&desk.text("read", json!({"file_path": format!("{there}/b")})), "from a tool");
    desk.call("edit", json!({"file_path": format!("{there}/b"), "old_string": "a tool", "new_string": "a job"}));
    assert_eq!(desk.text("bash", json!({"command": "cat b /dev/shm/c", "workdir": there})), "from a job\n/tmp\n");
    assert_has(&desk.text("grep", json!({"pattern": "a job", "path": "/tmp"})), &format!("{there}/b"));
    assert_has(&desk.text("glob", json!({"pattern": "a", "path": there})), &format!("{there}/a"));
    assert_has(&desk.text("glob", json!({"pattern": "/tmp/*/a", "path": "/tmp"})), &format!("{there}/a"));
    assert_eq!(desk.bash("python3 -c 'import multiprocessing as m; print(m.Pool(1).apply(abs, [-1]))'"), "1\n");
    assert_eq!(Path::new(&there).read_dir().unwrap().count(), 0);
}

#[test]
fn it_is_shared_with_a_child_kept_for_a_resume_and_closed_to_other_sessions() {
    let desk = Desk::new();
    let real = desk.bash("mkdir /tmp/clone; echo kept >/tmp/clone/file; echo ~/home/tmp/*[0-9a-f]");

    let task = script("child", [Reply::bash("cat file >/tmp/copy")]);
    desk.call("subagent", json!({"description": "copier", "prompt": task, "cwd": "/tmp/clone"}));
    let peek = format!("cat /tmp/copy {}/copy", real.trim());
    desk.sdk.prompt("other", &script("other", [Reply::bash(&peek), Reply::text("$RESULT")]));
    let seen = desk.sdk.call("session/wait", json!({"sessionId": "other"})).to_string();

    assert!(seen.contains("No such file") && !seen.contains("kept"), "{seen}");
    assert_eq!(desk.restart(|_| {}).bash("cat /tmp/copy"), "kept\n");
}

#[test]
fn a_file_that_the_user_points_to_can_be_read_and_is_never_changed_in_a_copy() {
    let (desk, (_keep, there)) = (Desk::new(), on_the_machine());
    let report = format!("{there}/report.log");
    fs::write(&report, "it broke\n").unwrap();
    let original = report.replacen("/tmp", "/tmp/.host", 1);

    assert_has(&desk.text("read", json!({"file_path": report})), "it broke");
    assert_has(&desk.text("write", json!({"file_path": report, "content": "x"})), DENIED);
    assert_has(&desk.bash(&format!("cat {report}")), &format!("read the machine's {report} at {original}]"));
    assert_eq!(desk.bash(&format!("cat {original}")), "it broke\n");
    assert_has(&desk.bash(&format!("echo x >{original}")), DENIED);
    assert_eq!(fs::read_to_string(report).unwrap(), "it broke\n");
}

#[test]
fn links_mean_what_they_do_to_commands_and_lead_nowhere_new() {
    let desk = Desk::new();
    let outside = desk.world.write("../outside", "kept");
    desk.world.write("../home/notes", "private");
    desk.bash(
        "echo linked >/tmp/a; ln -s /tmp/a in; ln -s ~/outside /tmp/out; ln -s ~/home /tmp/home; ln -s .. /tmp/up",
    );

    assert_has(&desk.text("read", json!({"file_path": "in"})), "linked");
    desk.call("read", json!({"file_path": "/tmp/out"}));
    assert_has(&desk.text("write", json!({"file_path": "/tmp/out", "content": "x"})), DENIED);
    assert_has(&desk.text("read", json!({"file_path": "/tmp/home/notes"})), "hidden");
    assert_has(&desk.text("read", json!({"file_path": format!("/tmp/up{}", outside.display())})), "kept");
    assert_eq!(desk.world.read(outside), "kept");
}

#[test]
fn a_workspace_home_root_or_program_under_tmp_keeps_working_and_hidden_paths_stay_hidden() {
    let [(_a, home), (_b, root), (_c, programs), (_d, workspace)] = [(); 4].map(|()| on_the_machine());
    fs::write(format!("{home}/notes"), "private").unwrap();
    std::os::unix::fs::symlink("/bin/echo", format!("{programs}/greet")).unwrap();
    let desk = Desk::with(|world| {
        fs::remove_dir(world.workspace()).unwrap();
        std::os::unix::fs::symlink(&workspace, world.workspace()).unwrap();
        world.set_env("TROUPE_HOME", &home).set_env("PATH", format!("{programs}:/usr/bin:/bin"));
        world.patch(format!("- id: sandbox-policy\n  config: {{writableRoots: [{root}]}}\n"));
    });

    assert_eq!(desk.bash(&format!("greet hi >/tmp/a; cp /tmp/a {root}/b; cp /tmp/a c")), "(no output)");
    desk.call("write", json!({"file_path": "d", "content": "hi\n"}));

    for file in [format!("{root}/b"), format!("{workspace}/c"), format!("{workspace}/d")] {
        assert_eq!(fs::read_to_string(file).unwrap(), "hi\n");
    }
    let second_name = home.replacen("/tmp", "/tmp/.host", 1);
    assert!(!desk.bash(&format!("cat {home}/notes {second_name}/notes")).contains("private\n"));
    assert_has(&desk.bash(&format!("test -e {home}/notes -o -e {second_name}/notes || echo hidden")), "hidden");
    assert_has(&desk.text("read", json!({"file_path": format!("{second_name}/notes")})), "hidden");
}

#[test]
fn read_only_sees_it_and_cannot_change_it() {
    let desk = Desk::new();
    desk.bash("echo kept >/tmp/file");

    desk.command("/permission read-only");

    let result = desk.bash("cat /tmp/file; touch /tmp/new || touch /dev/shm/new");
    assert!(result.starts_with("kept\n") && result.ends_with("[exit code: 1]"), "{result}");
    assert_has(&desk.text("read", json!({"file_path": "/tmp/file"})), "kept");
    assert_has(&desk.text("write", json!({"file_path": "/tmp/new", "content": "x"})), "denied under read-only");
}

#[test]
fn opening_tmp_in_the_profile_shares_the_machines() {
    for desk in desks(|world| drop(world.patch("- id: sandbox-policy\n  config: {writableRoots: [/tmp]}\n"))) {
        let (_keep, there) = on_the_machine();
        desk.bash(&format!("echo shared >{there}/file"));
        assert_eq!(fs::read_to_string(format!("{there}/file")).unwrap(), "shared\n");
    }
}

#[test]
fn without_mounts_file_tools_refuse_tmp_as_commands_do_and_tmpdir_works() {
    let (desk, (_keep, there)) = (Desk::patched(&backend_patch("landlock-only")), on_the_machine());

    assert_has(&desk.text("write", json!({"file_path": format!("{there}/a"), "content": "x"})), DENIED);
    assert_has(&desk.bash(&format!("touch {there}/a")), "use $TMPDIR in place of /tmp");
    let file = desk.bash("echo kept >$TMPDIR/file; printf %s $TMPDIR/file");
    assert_has(&desk.text("read", json!({"file_path": file})), "kept");
}

#[test]
fn a_call_that_is_let_out_is_told_where_its_files_are() {
    let desk = Desk::new();
    desk.bash("echo kept >/tmp/only-in-the-sandbox");
    let command = "cat /tmp/only-in-the-sandbox $TMPDIR/only-in-the-sandbox";

    let wider = json!({"command": command, "sandbox_permissions": "danger-full-access", "justification": "a test"});
    desk.begin(Call::new("bash", wider));
    desk.sdk.respond(&desk.sdk.server_request(), json!({"outcome": "allowed-once"}));

    let result = super::text(&desk.finish());
    assert!(result.starts_with("kept\n"), "{result}");
    assert_has(&result, "is $TMPDIR/only-in-the-sandbox here]");
}

#[test]
fn directories_that_have_long_been_unused_are_removed() {
    let others = ["1234567890123456", "1234567890123457.jpg", "1234567890123458.photos/file"];
    let desk = Desk::with(|world| {
        for (name, days) in [("tmp/000000000000000a", 8), ("tmp/000000000000000b", 6), ("cache/000000000000000c", 31)] {
            let directory = world.write(world.home().join(name).join("file"), "").with_file_name("");
            let used = SystemTime::now() - Duration::from_secs(days * 24 * 60 * 60);
            File::open(directory).unwrap().set_modified(used).unwrap();
        }
        for name in others {
            let first = name.split('/').next().unwrap();
            world.write(world.home().join("tmp").join(name), "");
            File::open(world.home().join("tmp").join(first)).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
        }
    });

    desk.bash("true");

    let left = || {
        let entries = ["tmp", "cache"].into_iter().flat_map(|kind| desk.world.home().join(kind).read_dir().unwrap());
        let names = entries.map(|entry| entry.unwrap().file_name().to_string_lossy().into_owned());
        names.filter(|name| name.starts_with("00000000")).collect::<Vec<_>>()
    };
    eventually("the old ones to go", || left() == ["000000000000000b"]);
    assert!(others.iter().all(|name| desk.world.home().join("tmp").join(name).exists()));
}
