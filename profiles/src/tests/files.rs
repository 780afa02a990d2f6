use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;
use tempfile::TempDir;

use super::{environment, outline, patched, unpatched};
use crate::{Environment, Profile, shipped};

struct Homes(TempDir);

impl Homes {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn write(&self, path: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    fn environment(&self) -> Environment {
        environment(&[("DSH_HOME", self.0.path().to_str().unwrap())])
    }

    fn load(&self, profile: &str) -> Result<Profile, String> {
        Profile::load(profile, &self.environment()).map_err(|problem| problem.to_string())
    }
}

#[test]
fn the_home_is_troupes_own_else_inside_dshs_else_the_users() {
    let home = |variables| environment(variables).home().to_owned();
    assert_eq!(home(&[("TROUPE_HOME", "/t"), ("DSH_HOME", "/d")]), Path::new("/t"));
    assert_eq!(home(&[("TROUPE_HOME", ""), ("DSH_HOME", "d")]), Path::new("/project/d/troupe"));
    assert_eq!(home(&[("TROUPE_HOME", "~/t")]), Path::new("/home/ada/t"));
    assert_eq!(home(&[]), Path::new("/home/ada/.troupe"));
    assert!(Environment::new([].into(), "/".into()).is_err());
}

#[test]
fn layers_apply_in_order_with_dshs_beneath_ours() {
    let homes = Homes::new();
    homes.write("troupe/profiles/mine/cordis.yml", "- {id: row, name: x}");
    let layers = ["profiles/mine/", "", "troupe/profiles/mine/", "troupe/"].map(|directory| {
        homes.write(&format!("{directory}cordis.patch.yml"), format!("- {{id: row, config: '{directory}'}}"))
    });
    let profile = homes.load("mine").unwrap();
    let layers = layers.map(|path| path.display().to_string()).join(", ");
    assert!(profile.dump().contains(&format!("cordis.yml, patched by {layers}\n")), "{}", profile.dump());
    assert_eq!(outline(&profile.evaluate(&homes.environment()).unwrap()), json!({"row": "troupe/"}));
}

#[test]
fn a_manifest_lists_bundles_from_files_and_installed_packages() {
    let homes = Homes::new();
    homes.write("profiles/mine/package.json", r#"{"dsh": {"profile": {"bundles": ["a.yml", "@me/b"]}}}"#);
    homes.write("profiles/mine/a.yml", "- insert: [{id: a, name: x}]");
    assert!(homes.load("mine").unwrap_err().contains("package.json:1: troupe has no bundle `@me/b`"));
    homes.write("profiles/mine/node_modules/@me/b/package.json", r#"{"dsh": {"bundle": {"patch": "./b.yml"}}}"#);
    homes.write("profiles/mine/node_modules/@me/b/b.yml", "- {id: a, config: 1}");
    assert_eq!(outline(&homes.load("mine").unwrap().evaluate(&homes.environment()).unwrap()), json!({"a": 1}));
}

#[test]
fn a_file_as_editors_save_it_means_the_same() {
    let text = "- id: shell\n  config:\n    text: |\n      é\n      b\n";
    let windows = text.replace('\n', "\r\n");
    let utf16: Vec<u8> = format!("\u{feff}{windows}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let load = |bytes: &[u8]| {
        let mut profile = patched("").unwrap();
        profile.patch_file(&Homes::new().write("patch.yml", bytes)).unwrap();
        outline(&profile.evaluate(&environment(&[])).unwrap())
    };
    for bytes in
        [text.as_bytes(), format!("\u{feff}{windows}").as_bytes(), format!("---\n{text}...\n").as_bytes(), &utf16]
    {
        assert_eq!(load(bytes)["shell"], json!({"text": "é\nb\n"}));
    }
    for empty in ["", "\u{feff}", " \r\n", "# nothing\n", "[]", "---\n", "-\n"] {
        assert_eq!(load(empty.as_bytes()), unpatched(), "{empty:?}");
    }
}

#[test]
fn a_patch_that_cannot_be_read_is_never_passed_over() {
    let homes = Homes::new();
    homes.write("cordis.patch.yml", b"- id: caf\xe9\n");
    assert!(homes.load("base").unwrap_err().contains("cordis.patch.yml"));
    homes.write("cordis.patch.yml", "- id:\u{a0}tools\n  disabled: true\n");
    assert!(homes.load("base").unwrap_err().contains("cordis.patch.yml:2: "));
    homes.write("cordis.patch.yml", "- id:\u{a0}tools\n");
    assert!(homes.load("base").unwrap_err().ends_with(r#"not "id:\u{a0}tools""#));
    let huge = homes.write("cordis.patch.yml", vec![b'#'; 5 << 20]);
    assert!(homes.load("base").unwrap_err().ends_with("larger than the limit of 4 MiB"));
    fs::remove_file(&huge).unwrap();
    std::os::unix::fs::symlink("moved-away.yml", &huge).unwrap();
    assert!(homes.load("base").unwrap_err().contains("cannot read"));
}

#[test]
fn names_are_suggested_and_never_leave_the_home() {
    let homes = Homes::new();
    assert_eq!(homes.load("headles").unwrap_err(), "no profile is named `headles`; did you mean `headless`?");
    homes.write("troupe/presets/review.yml", "- {name: persona}");
    homes.write("troupe/secret.yml", "- {name: persona}");
    let preset = |name| Profile::preset(name, "base", &homes.environment()).map(drop).map_err(|e| e.to_string());
    assert_eq!(preset("review"), Ok(()));
    assert!(preset("reviw").unwrap_err().ends_with("did you mean `review`?"));
    assert!(preset("../secret").unwrap_err().contains("is not a preset name"));
}

#[test]
fn a_fresh_copy_keeps_the_old_profile_aside() {
    let homes = Homes::new();
    homes.write("troupe/profiles/rescue/cordis.patch.yml", "broken: [");
    let backup = homes.environment().copy_profile("headless", "rescue").unwrap().unwrap();
    assert_eq!(fs::read_to_string(backup.join("cordis.patch.yml")).unwrap(), "broken: [");
    assert_eq!(homes.load("rescue").unwrap().dump(), homes.load("headless").unwrap().dump());
}

#[test]
fn what_is_shipped_loads_without_a_warning_or_an_expression() {
    let environment = environment(&[]);
    let profiles = shipped::PROFILES.iter().map(|(name, _)| Profile::unpatched(name, &environment));
    let presets = shipped::PRESETS.iter().map(|(name, _)| Profile::preset(name, "base", &environment));
    for profile in profiles.chain(presets).map(Result::unwrap) {
        assert_eq!(profile.warnings(), []);
        assert!(!profile.dump().contains("!!js"), "QuickJS would start at every boot");
    }
}
