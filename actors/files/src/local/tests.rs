//! The provider against a real file system.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use proptest::test_runner::{Config, RngSeed};
use rustix::fs::{CWD, FileType, XattrFlags};
use tokio_util::sync::CancellationToken;
use troupe_messages::fs::Line;
use troupe_messages::policy::{Confinement, Mode};

use super::*;

pub(super) fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, max_global_rejects: 100_000, ..Config::default() }
}

/// A workspace in `work`, with `home` hidden beside it.
struct Disk {
    fs: Local,
    access: Access,
    _scratch: tempfile::TempDir,
}

impl Disk {
    fn new() -> Self {
        let scratch = tempfile::tempdir().unwrap();
        let root = scratch.path().canonicalize().unwrap();
        let mut confinement = Confinement::new(Mode::WorkspaceWrite);
        confinement.writable = vec![root.join("work")];
        confinement.protected = vec![root.join("work/.git/hooks")];
        confinement.hidden = vec![root.join("home")];
        confinement.readable = vec![root.join("home/spill")];
        let access = Access::new(root.join("work"), confinement, CancellationToken::new());
        fs::create_dir(&access.cwd).unwrap();
        Self { fs: FsSandbox::default().provider(), access, _scratch: scratch }
    }

    fn at(&self, path: &str) -> PathBuf {
        self.access.cwd.join(path)
    }

    fn put(&self, path: &str, bytes: impl AsRef<[u8]>) {
        fs::create_dir_all(self.at(path).parent().unwrap()).unwrap();
        fs::write(self.at(path), bytes).unwrap();
    }

    fn get(&self, path: &str) -> Vec<u8> {
        fs::read(self.at(path)).unwrap()
    }

    async fn read(&self, path: &str) -> Result<Page, String> {
        let window = Window::new(1, 2000, 2000, 50 << 10);
        self.fs.read(&self.access, path.as_ref(), window).await.map_err(|error| error.code)
    }

    async fn change(&self, path: &str, change: Change, expect: Expect) -> Result<Changed, String> {
        self.fs.change(&self.access, path.as_ref(), change, expect).await.map_err(|error| error.code)
    }

    async fn edit(&self, path: &str, old: &str, new: &str) -> Result<Changed, String> {
        let seen = Expect::Version(self.read(path).await?.observed.version);
        self.change(path, Change::Replace { old: old.into(), new: new.into(), all: false }, seen).await
    }

    async fn write(&self, path: &str) -> Result<Changed, String> {
        self.change(path, Change::Write("x".into()), Expect::Anything).await
    }

    async fn list(&self, root: &str, glob: &str) -> Result<Vec<String>, String> {
        let mut walk = Walk::new(root, 1 << 20);
        (walk.glob, walk.ignored) = (Some(glob.into()), true);
        let found = self.fs.list(&self.access, walk).await.map_err(|error| error.code)?;
        Ok(found.items.iter().filter(|item| !item.is_directory).map(|item| item.path.display().to_string()).collect())
    }

    async fn grep(&self, root: &str, pattern: &str) -> Result<Vec<String>, String> {
        let found = self.fs.grep(&self.access, Walk::new(root, 1 << 12), pattern, 20).await;
        let files = found.map_err(|error| error.code)?.items;
        Ok(files.iter().map(|file| format!("{}:{}", file.path.display(), file.lines[0].text)).collect())
    }
}

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    "\u{feff}".encode_utf16().chain(text.encode_utf16()).flat_map(bytes).collect()
}

#[tokio::test]
async fn a_file_reads_and_edits_alike_however_it_was_saved() {
    let savers: [fn(&str) -> Vec<u8>; 7] = [
        |text| text.into(),
        |text| text.trim_end().into(),
        |text| text.replace('\n', "\r\n").into(),
        |text| text.replacen('\n', "\r\n", 1).into(),
        |text| format!("\u{feff}{text}").into(),
        |text| utf16(&text.replace('\n', "\r\n"), u16::to_le_bytes),
        |text| utf16(text, u16::to_be_bytes),
    ];
    let disk = Disk::new();
    for save in savers {
        disk.put("f", save("café 🦀\nold\nend\n"));
        let lines: Vec<_> = disk.read("f").await.unwrap().lines.into_iter().map(|line| line.text).collect();
        assert_eq!(lines, ["café 🦀", "old", "end"]);

        let changed = disk.edit("f", "café 🦀\nold", "café 🦀\nnew").await.unwrap();

        assert_eq!(disk.get("f"), save("café 🦀\nnew\nend\n"));
        assert_eq!(changed.observed, disk.read("f").await.unwrap().observed);
        assert_eq!((&*changed.hunks[0].old, &*changed.hunks[0].new), ("café 🦀\nold\nend", "café 🦀\nnew\nend"));
        assert_eq!(disk.grep(".", "^new$").await.unwrap(), ["f:new"]);
    }
}

#[tokio::test]
async fn other_encodings_are_refused_and_left_alone() {
    let (latin1, gbk, bare_utf16, cut) = (b"caf\xe9 old", b"\xd6\xd0\xce\xc4 old", b"o\0l\0d\0", b"old \xe2\x82");
    let disk = Disk::new();
    for bytes in [&latin1[..], gbk, bare_utf16, cut] {
        disk.put("f", bytes);
        let edit = Change::Replace { old: "o".into(), new: "n".into(), all: true };
        assert_eq!(disk.read("f").await.unwrap_err(), "FS_NOT_TEXT");
        assert_eq!(disk.change("f", edit, Expect::Anything).await.unwrap_err(), "FS_NOT_TEXT");
        assert_eq!(disk.get("f"), bytes);
    }
}

#[tokio::test]
async fn an_edit_swaps_in_a_whole_new_file_with_the_same_mode_group_and_attributes() {
    let disk = Disk::new();
    disk.put("f", "old");
    let path = disk.at("f");
    // Root may pick any group, others only one of their own.
    let mut groups = [4242].into_iter().chain(rustix::process::getgroups().unwrap().into_iter().map(|id| id.as_raw()));
    groups.find(|group| std::os::unix::fs::chown(&path, None, Some(*group)).is_ok());
    fs::set_permissions(&path, fs::Permissions::from_mode(0o2751)).unwrap();
    rustix::fs::setxattr(&path, "user.origin", b"kept", XattrFlags::empty()).unwrap();
    let reader = fs::File::open(&path).unwrap();
    let before = reader.metadata().unwrap();

    disk.edit("f", "old", "new").await.unwrap();

    let (after, mut value) = (fs::metadata(&path).unwrap(), [0; 4]);
    rustix::fs::getxattr(&path, "user.origin", &mut value).unwrap();
    assert_eq!((after.mode(), after.uid(), after.gid(), &value), (before.mode(), before.uid(), before.gid(), b"kept"));
    assert_eq!((std::io::read_to_string(reader).unwrap(), disk.get("f")), ("old".into(), b"new".into()));
    assert_eq!(disk.list(".", "*").await.unwrap(), ["f"]);
}

#[tokio::test]
async fn links_stay_links() {
    let disk = Disk::new();
    disk.put("real", "one and two");
    symlink("real", disk.at("soft")).unwrap();
    symlink("deep/made", disk.at("dangling")).unwrap();
    disk.edit("soft", "one", "1").await.unwrap();
    fs::hard_link(disk.at("real"), disk.at("hard")).unwrap();
    disk.edit("hard", "two", "2").await.unwrap();
    disk.write("dangling").await.unwrap();

    assert_eq!((disk.get("real"), disk.get("deep/made")), (b"1 and 2".into(), b"x".into()));
    assert!(disk.at("soft").is_symlink() && disk.at("dangling").is_symlink());
    assert_eq!(disk.list(".", "*").await.unwrap(), ["dangling", "deep/made", "hard", "real", "soft"]);
}

#[tokio::test]
async fn policy_is_checked_on_the_real_target() {
    let disk = Disk::new();
    disk.put("../outside/file", "theirs");
    for (link, target) in [("out", "../outside"), ("file", "../outside/file"), ("dangling", "../outside/new")] {
        symlink(target, disk.at(link)).unwrap();
    }
    for path in ["out/file", "out/a/b", "file", "dangling", "../outside/new", "out/../new", ".git/hooks/pre-commit"] {
        assert_eq!(disk.write(path).await.unwrap_err(), "FS_SANDBOX_DENIED", "{path}");
    }
    assert_eq!(fs::read_dir(disk.at("../outside")).unwrap().count(), 1);
    assert_eq!(disk.read("file").await.unwrap().lines[0].text, "theirs");
}

#[tokio::test]
async fn a_hidden_tree_is_neither_read_nor_searched() {
    let disk = Disk::new();
    disk.put("../home/keys", "secret");
    disk.put("../home/spill/output", "spilled");
    disk.put("notes", "no secret");
    symlink("../home", disk.at("link")).unwrap();

    for path in ["../home/keys", "link/keys", "link/missing", "link/spill/../keys", "/proc/self/status"] {
        assert_eq!(disk.read(path).await.unwrap_err(), "FS_SANDBOX_DENIED", "{path}");
    }
    assert_eq!(disk.grep("link", "secret").await.unwrap_err(), "FS_SANDBOX_DENIED");
    assert_eq!(disk.grep("..", "secret").await.unwrap(), ["notes:no secret"]);
    assert_eq!(disk.list("..", "keys").await.unwrap(), [""; 0]);
    assert_eq!(disk.read("../home/spill/output").await.unwrap().lines[0].text, "spilled");
    assert_eq!(disk.write("../home/spill/output").await.unwrap_err(), "FS_SANDBOX_DENIED");
}

#[tokio::test]
async fn of_many_writers_with_one_version_one_wins_and_the_others_reread() {
    let disk = Arc::new(Disk::new());
    disk.put("count", "0");
    let mut writers = tokio::task::JoinSet::new();
    for _ in 0..8 {
        let disk = disk.clone();
        writers.spawn(async move {
            let created = disk.change("new", Change::Write("x".into()), Expect::Absent).await.is_ok();
            loop {
                let page = disk.read("count").await.unwrap();
                let next = Change::Write((page.lines[0].text.parse::<u32>().unwrap() + 1).to_string());
                match disk.change("count", next, Expect::Version(page.observed.version)).await {
                    Ok(_) => return usize::from(created),
                    Err(code) => assert_eq!(code, "FS_STALE_VERSION"),
                }
            }
        });
    }
    let creators: usize = writers.join_all().await.into_iter().sum();
    assert_eq!((creators, disk.get("count")), (1, b"8".into()));
}

#[tokio::test]
async fn a_wait_for_another_programs_lock_ends_on_cancel() {
    let disk = Disk::new();
    disk.put("f", "old");
    let holder = fs::File::open(disk.at("f")).unwrap();
    holder.lock().unwrap();
    let (written, ()) = tokio::join!(disk.write("f"), async { disk.access.cancel.cancel() });
    assert_eq!((written.unwrap_err(), disk.get("f")), ("ABORTED".into(), b"old".into()));
}

#[tokio::test]
async fn special_and_giant_files_are_refused_or_capped() {
    let disk = Disk::new();
    rustix::fs::mknodat(CWD, disk.at("fifo"), FileType::Fifo, 0o600.into(), 0).unwrap();
    for path in ["fifo", "/dev/zero", "."] {
        assert_eq!(disk.read(path).await.unwrap_err(), "FS_NOT_REGULAR_FILE", "{path}");
    }
    assert_eq!(disk.write("fifo").await.unwrap_err(), "FS_NOT_REGULAR_FILE");
    assert_eq!(disk.grep("fifo", "x").await.unwrap(), [""; 0]);

    fs::File::create(disk.at("sparse")).unwrap().set_len(2 << 30).unwrap();
    assert_eq!(disk.read("sparse").await.unwrap_err(), "FS_TOO_LARGE");

    disk.put("line", "é".repeat(1 << 20) + "old" + &"é".repeat(1 << 20));
    assert_eq!(disk.read("line").await.unwrap().lines, [Line::new(1, "é".repeat(2000), true)]);
    let hunks = disk.edit("line", "old", "new").await.unwrap().hunks;
    assert!(hunks[0].new.contains("énewé") && hunks[0].old.len() + hunks[0].new.len() <= 32 << 10);
}

#[tokio::test]
async fn globs_match_names_at_any_depth_or_paths_from_the_root_or_the_working_directory() {
    let disk = Disk::new();
    for path in ["a.rs", "src/b.rs", "src/deep/c.rs", "src/d.md", ".hidden/e.rs", ".git/f.rs"] {
        disk.put(path, "");
    }
    assert_eq!(disk.list(".", "*.rs").await.unwrap(), [".hidden/e.rs", "a.rs", "src/b.rs", "src/deep/c.rs"]);
    assert_eq!(disk.list(".", "./*.rs").await.unwrap(), ["a.rs"]);
    assert_eq!(disk.list("src", "src/*.{rs,md}").await.unwrap(), ["src/b.rs", "src/d.md"]);
    assert_eq!(disk.list("src", "deep/**").await.unwrap(), ["src/deep/c.rs"]);
    assert_eq!(disk.list(".", "[").await.unwrap_err(), "SEARCH_INVALID_PATTERN");
    assert_eq!(disk.list("missing", "*").await.unwrap_err(), "SEARCH_FAILED");
}

#[tokio::test]
async fn grep_skips_ignored_and_binary_files_and_bounds_its_results() {
    let disk = Disk::new();
    disk.put(".git/HEAD", "needle");
    disk.put(".gitignore", "built\n");
    disk.put("built", "needle");
    disk.put("binary", "\0needle");
    disk.put("long", "needle ééééééééééé");
    disk.put("many", "hay\n".repeat(1000));
    assert_eq!(disk.grep(".", "needle").await.unwrap(), ["long:needle éééééé"]);
    assert_eq!(disk.grep("built", "needle").await.unwrap(), ["built:needle"]);
    assert_eq!(disk.grep("binary", "needle").await.unwrap(), ["binary:\0needle"]);
    assert_eq!(disk.grep(".", "hay").await.unwrap_err(), "SEARCH_RAW_OUTPUT_OVERFLOW");
    assert_eq!(disk.grep(".", "(").await.unwrap_err(), "SEARCH_INVALID_PATTERN");
}

#[tokio::test]
async fn an_ignore_file_that_is_a_fifo_does_not_block_a_search() {
    let disk = Disk::new();
    disk.put(".git/HEAD", "");
    disk.put("a", "needle");
    disk.put("odd/b", "needle");
    rustix::fs::mknodat(CWD, disk.at("odd/.gitignore"), FileType::Fifo, 0o600.into(), 0).unwrap();

    let found = disk.fs.grep(&disk.access, Walk::new(".", 1 << 12), "needle", 20).await.unwrap();

    assert_eq!((found.items.len(), found.unreadable), (1, 1));
    assert_eq!(disk.grep("odd", "needle").await.unwrap(), ["odd/b:needle"]);
}
