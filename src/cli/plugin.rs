//! `troupe plugin`: bundles in the home, each a folder with a patch and the files that it names.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, bail, ensure};
use troupe_profiles::{BUNDLE_PATCH, Environment, suggest};

use super::{Launch, print};

const MAX_FILES: usize = 20_000;
const MAX_BYTES: u64 = 1 << 30;

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Install a bundle for the profile that --profile names, or else for all. Its code runs with your rights
    Add {
        /// A folder or a git URL with a cordis.patch.yml at its top; `URL#name` picks a branch or tag
        source: String,
        /// What to call it. Default: the last part of the source
        #[arg(long)]
        name: Option<String>,
    },
    /// List the installed bundles
    List,
    /// Delete an installed bundle
    Remove { name: String },
}

pub(super) async fn run(args: Args, launch: &Launch) -> anyhow::Result<u8> {
    let environment = &launch.environment;
    let profile = launch.flags.profile.as_deref();
    if let Some(profile) = profile {
        environment.check_profile(profile, Vec::new)?;
    }
    let audience = describe(profile);
    match args.action {
        Action::Add { source, name } => {
            let name = name.unwrap_or_else(|| default_name(&source));
            add(launch, &source, &environment.bundle_folder(profile, &name)?).await?;
            print(format!("Installed {name} for {audience}.\n"))?;
        }
        Action::List => print(list(environment, profile))?,
        Action::Remove { name } => {
            let folder = environment.bundle_folder(profile, &name)?;
            let installed = environment.bundles(profile);
            if !installed.contains(&name) {
                let hint = suggest(&name, installed.iter().map(String::as_str));
                bail!("no bundle `{name}` is installed for {audience} (see `troupe plugin list`){hint}");
            }
            // A running profile must see the whole bundle go at once.
            let bin = staging(&folder)?;
            fs::rename(&folder, bin.path().join(&name)).with_context(|| format!("cannot move {}", folder.display()))?;
            print(format!("Removed {name}.\n"))?;
        }
    }
    Ok(0)
}

fn describe(profile: Option<&str>) -> String {
    profile.map_or_else(|| "all profiles".to_owned(), |profile| format!("the profile {profile}"))
}

fn list(environment: &Environment, only: Option<&str>) -> String {
    let profiles = environment.profiles();
    let profiles = profiles.iter().map(String::as_str).filter(|name| only.is_none_or(|only| only == *name));
    let lines = std::iter::once(None).chain(profiles.map(Some)).flat_map(|profile| {
        environment.bundles(profile).into_iter().map(move |name| format!("{name}\t{}\n", describe(profile)))
    });
    lines.collect()
}

fn default_name(source: &str) -> String {
    let folder = Path::new(source).canonicalize().map(|folder| folder.to_string_lossy().into_owned());
    let source = folder.as_deref().unwrap_or_else(|_| source.split('#').next().unwrap_or(source));
    source.trim_end_matches('/').trim_end_matches(".git").rsplit(['/', ':']).next().unwrap_or_default().to_owned()
}

/// A hidden folder beside `target`, which profiles pass over.
fn staging(target: &Path) -> anyhow::Result<tempfile::TempDir> {
    let parent = target.parent().unwrap_or(target);
    let made = fs::create_dir_all(parent).and_then(|()| tempfile::tempdir_in(parent));
    made.with_context(|| format!("cannot write in {}", parent.display()))
}

/// Nothing is installed until the profile has booted with it.
async fn add(launch: &Launch, source: &str, target: &Path) -> anyhow::Result<()> {
    ensure!(!target.exists(), "{} exists; `troupe plugin remove` it first, or give --name", target.display());
    let staging = staging(target)?;
    let bundle = staging.path().join("bundle");
    let check = |folder: &Path| {
        ensure!(
            folder.join(BUNDLE_PATCH).is_file(),
            "{source} has no {BUNDLE_PATCH}, so it is no bundle; see docs/plugins.md#bundles"
        );
        Ok(())
    };
    if Path::new(source).is_dir() {
        check(Path::new(source))?;
        copy(&Path::new(source).canonicalize()?, &bundle).with_context(|| format!("cannot copy {source}"))?;
    } else if source.contains(':') {
        clone(source, &bundle)?;
        check(&bundle)?;
    } else {
        bail!(
            "`{source}` is neither a folder nor a git URL. dsh's npm plugins do not run here; \
             see docs/plugins.md#porting-a-dsh-plugin"
        );
    }
    let trial = launch.builder("base").patch_file(bundle.join(BUNDLE_PATCH)).start().await;
    let shown = |error: troupe::Error| format!("{:#}", anyhow::Error::from(error));
    match trial.map_err(|error| shown(error).replace(&*bundle.to_string_lossy(), source.trim_end_matches('/'))) {
        Ok(troupe) => troupe.shutdown().await,
        Err(cause) => bail!("nothing was installed, since the profile does not boot with it: {cause}"),
    }
    fs::rename(&bundle, target).with_context(|| format!("cannot write {}", target.display()))
}

fn clone(source: &str, target: &Path) -> anyhow::Result<()> {
    let (url, branch) = source.split_once('#').map_or((source, None), |(url, branch)| (url, Some(branch)));
    let mut git = Command::new("git");
    git.args(["-c", "advice.detachedHead=false", "clone", "--quiet", "--depth=1"]);
    git.args(branch.map(|branch| format!("--branch={branch}"))).arg("--").arg(url).arg(target);
    ensure!(git.status().context("cannot run git")?.success(), "git could not clone {url}");
    Ok(())
}

/// Copies a tree but for its `.git`. Links stay links.
fn copy(from: &Path, to: &Path) -> anyhow::Result<()> {
    let mut pending = vec![PathBuf::new()];
    let mut files = 0;
    let mut bytes = 0;
    while let Some(folder) = pending.pop() {
        fs::create_dir(to.join(&folder))?;
        for entry in fs::read_dir(from.join(&folder))? {
            let entry = entry?;
            let path = folder.join(entry.file_name());
            let about = entry.metadata()?;
            files += 1;
            bytes += about.len();
            ensure!(files <= MAX_FILES && bytes <= MAX_BYTES, "a bundle may have {MAX_FILES} files and 1 GiB");
            if about.is_symlink() {
                std::os::unix::fs::symlink(fs::read_link(entry.path())?, to.join(path))?;
            } else if about.is_file() {
                fs::copy(entry.path(), to.join(path))?;
            } else if about.is_dir() && entry.file_name() != ".git" && !to.starts_with(entry.path()) {
                pending.push(path);
            }
        }
    }
    Ok(())
}
