//! Pointing package managers at the project's own cache, since the user's are read-only.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use troupe_messages::policy::Confinement;
use troupe_messages::subprocess::Command;

use super::cargo;
use super::folder::Folder;
use super::seed::{self, Seeder};
use crate::sys::resolve;

/// The two trees of a project's cache that commands may write. Cargo's is apart because it is
/// mounted, so no command may be able to put a link in its place.
pub(crate) const CARGO: &str = "cargo";
pub(crate) const PACKAGES: &str = "packages";

/// Each variable, with its usual place in the user's home and its place in [`PACKAGES`].
const PLACES: [(&str, &str, &str); 20] = [
    ("XDG_CACHE_HOME", ".cache", "xdg"),
    ("CARGO_INSTALL_ROOT", ".cargo", "tools"),
    ("GOPATH", "go", "go"),
    ("GOBIN", "go/bin", "go/bin"),
    ("GOMODCACHE", "go/pkg/mod", "go/pkg/mod"),
    ("GOCACHE", ".cache/go-build", "go-build"),
    ("npm_config_cache", ".npm", "npm"),
    ("YARN_CACHE_FOLDER", ".cache/yarn", "yarn"),
    ("YARN_GLOBAL_FOLDER", ".yarn/berry", "yarn-berry"),
    ("PNPM_HOME", ".local/share/pnpm", "pnpm"),
    ("BUN_INSTALL_CACHE_DIR", ".bun/install/cache", "bun"),
    ("PIP_CACHE_DIR", ".cache/pip", "pip"),
    ("UV_CACHE_DIR", ".cache/uv", "uv"),
    ("UV_TOOL_DIR", ".local/share/uv/tools", "uv-tools"),
    ("UV_TOOL_BIN_DIR", ".local/bin", "tools/bin"),
    ("POETRY_CACHE_DIR", ".cache/pypoetry", "poetry"),
    ("MAVEN_USER_HOME", ".m2", "maven"),
    ("GRADLE_USER_HOME", ".gradle", "gradle"),
    ("NUGET_PACKAGES", ".nuget/packages", "nuget"),
    ("CCACHE_DIR", ".cache/ccache", "ccache"),
];

/// Where the programs that commands install are found.
const PROGRAMS: [&str; 2] = ["tools/bin", "go/bin"];

/// The user's own values, as they were before any was changed.
struct User {
    env: BTreeMap<String, OsString>,
    home: PathBuf,
}

impl User {
    fn new(env: &BTreeMap<String, OsString>) -> Self {
        let mut env: BTreeMap<_, _> = env.clone().into_iter().filter(|(_, value)| !value.is_empty()).collect();
        let home = PathBuf::from(env.get("HOME").map_or("/".as_ref(), OsString::as_os_str));
        // What `go env -w` has stored.
        let config = env.get("XDG_CONFIG_HOME").map_or_else(|| home.join(".config"), PathBuf::from);
        let stored = seed::read(&env.get("GOENV").map_or_else(|| config.join("go/env"), PathBuf::from));
        for (name, value) in stored.iter().flat_map(|text| text.lines()).filter_map(|line| line.split_once('=')) {
            env.entry(name.to_owned()).or_insert_with(|| value.into());
        }
        Self { env, home }
    }

    /// The first path in `variable`.
    fn named(&self, variable: &str) -> Option<PathBuf> {
        std::env::split_paths(self.env.get(variable)?).next()
    }

    /// Where the user's programs keep what `variable` names. One place moves with another that it lies in.
    fn place(&self, variable: &str) -> PathBuf {
        let usual = PLACES.iter().find(|(name, ..)| *name == variable).map_or("", |(_, usual, _)| usual);
        let moved_with = |(outer, outer_usual, _): &(&str, &str, &str)| {
            Some(self.named(outer)?.join(Path::new(usual).strip_prefix(outer_usual).ok()?))
        };
        self.named(variable).or_else(|| PLACES.iter().find_map(moved_with)).unwrap_or_else(|| self.home.join(usual))
    }
}

/// Makes the cache, fills it from the user's, and sets the variables that lead to it.
pub(super) fn provide(command: &mut Command, limits: &Confinement, cache: &Path, run: u64) -> io::Result<()> {
    Folder::open(cache)?;
    let user = User::new(&command.env);
    let packages = cache.join(PACKAGES);
    let folder = Folder::open(&packages)?;
    let cargo_folder = Folder::open(&cache.join(CARGO))?;
    let is_granted = |place: &Path| limits.may_write(&resolve(place));

    let mut variables = BTreeMap::new();
    for (variable, _, private) in PLACES {
        // One that is granted is still named, or it would move with the place around it.
        let place = Some(user.place(variable)).filter(|place| is_granted(place));
        variables.insert(variable, place.unwrap_or_else(|| packages.join(private)).into_os_string());
    }
    let repository = user.home.join(".m2/repository");
    if !is_granted(&repository) {
        variables.extend(maven_options(&user, &packages.join("maven/repository"), &repository));
    }
    let gradle_cache = user.place("GRADLE_USER_HOME").join("caches");
    if !is_granted(&gradle_cache) && gradle_cache.join("modules-2").exists() {
        variables.insert("GRADLE_RO_DEP_CACHE", user.named("GRADLE_RO_DEP_CACHE").unwrap_or(gradle_cache).into());
    }

    let seeder = Seeder { run, cwd: &command.cwd, limits };
    let cargo_home = resolve(&user.named("CARGO_HOME").unwrap_or_else(|| user.home.join(".cargo")));
    let mut seeded = vec![
        seeder.go(&folder, &user.place("GOMODCACHE")),
        seeder.npm(&folder, &user.place("npm_config_cache")),
        seeder.downloads(&folder, &user.place("XDG_CACHE_HOME")),
        seeder.gradle(&folder, &user.place("GRADLE_USER_HOME")),
    ];
    if !is_granted(&cargo_home.join("registry")) {
        let mounted = limits.redirects.iter().find(|redirect| redirect.from == cargo_home);
        let original = mounted.and_then(|redirect| redirect.original.as_deref());
        seeded.push(cargo::fill(&seeder, &cargo_folder, &cargo_home, original));
        if mounted.is_none() {
            variables.insert("CARGO_HOME", cache.join(CARGO).into());
        }
    }
    // What is missing is downloaded instead, and a command must still be able to mend its cache.
    for error in seeded.into_iter().filter_map(Result::err) {
        tracing::debug!("the cache {} lacks some of the user's: {error}", cache.display());
    }

    command.env.extend(variables.into_iter().map(|(name, value)| (name.to_owned(), value)));
    if let Some(path) = command.env.get_mut("PATH") {
        for programs in PROGRAMS {
            path.extend([":".as_ref(), packages.join(programs).as_os_str()]);
        }
    }
    Ok(())
}

/// Maven 3.9 and later also read the user's repository, as the tail of ours.
fn maven_options(user: &User, ours: &Path, theirs: &Path) -> Option<(&'static str, OsString)> {
    // Maven splits its options at spaces, and has no quotes.
    let [ours, theirs] = [ours, theirs].map(|path| path.to_str().filter(|path| !path.contains(char::is_whitespace)));
    let mut options = user.env.get("MAVEN_OPTS").cloned().unwrap_or_default();
    options.push(format!(" -Dmaven.repo.local={} -Dmaven.repo.local.tail={}", ours?, theirs?));
    Some(("MAVEN_OPTS", options))
}
