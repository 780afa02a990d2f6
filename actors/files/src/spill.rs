//! Output that is too large to show goes to a file, which the model can read in parts.

use std::fs::{self, DirBuilder, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Fault, Next, Plugin};
use troupe_messages::agent::Agent;
use troupe_messages::content::Block;
use troupe_messages::fs::Spill;
use troupe_messages::host::Host;
use troupe_messages::ids::CallId;
use troupe_messages::tools::{Call, Output, PostExecute};

const BYTES_PER_TOKEN: usize = 4;
/// Marks our own directories, so that cleaning a shared root touches nothing else.
const PREFIX: &str = "spill-";

/// Keeps spilled output on this machine, in a directory for each tree of agents.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub(crate) struct SpillLocal {
    /// Default: `spill` in troupe's home.
    root: Option<PathBuf>,
    /// A tree's files are removed once it has spilled nothing for this long. 0 keeps them.
    cleanup_period_days: u32,
}

impl Default for SpillLocal {
    fn default() -> Self {
        Self { root: None, cleanup_period_days: 30 }
    }
}

impl Plugin for SpillLocal {
    const NAME: &'static str = "spill-local";
    const INJECT: &'static [&'static str] = &["host"];

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let host = ctx.service::<Host>()?;
        let root = host.cwd.join(self.root.unwrap_or_else(|| host.home.join("spill")));
        let keep = Duration::from_secs(u64::from(self.cleanup_period_days) * 24 * 60 * 60);
        // A few system calls, once; a pool thread would cost the boot more.
        let root = crate::local::resolve(&root).unwrap_or(root);
        Ok(ctx.provide::<dyn Spill>(Arc::new(Store { root, keep, cleaned: AtomicBool::new(keep.is_zero()) }))?)
    }
}

struct Store {
    root: PathBuf,
    keep: Duration,
    /// Cleaning waits for the first spill, so that it costs most runs nothing.
    cleaned: AtomicBool,
}

#[async_trait]
impl Spill for Store {
    fn directory(&self, agent: &Agent) -> PathBuf {
        // An id can be any text, so it is no file name.
        let tree = BuildHasherDefault::<DefaultHasher>::default().hash_one(agent.root().id().as_str());
        self.root.join(format!("{PREFIX}{tree:016x}"))
    }

    async fn create(&self, agent: &Agent, label: &str) -> io::Result<(PathBuf, File)> {
        let label: String = label.chars().filter(|c| c.is_ascii_alphanumeric() || "_-".contains(*c)).take(64).collect();
        let (directory, name) = (self.directory(agent), format!("{label}-{:.13}.txt", CallId::random()));
        let clean = (!self.cleaned.swap(true, Ordering::Relaxed)).then(|| (self.root.clone(), self.keep));
        let create = move || {
            if let Some((root, keep)) = clean {
                remove_old(&root, keep);
            }
            DirBuilder::new().recursive(true).mode(0o700).create(&directory)?;
            let path = directory.join(name);
            File::options().write(true).create_new(true).mode(0o600).open(&path).map(|file| (path, file))
        };
        tokio::task::spawn_blocking(create).await?
    }
}

fn remove_old(root: &Path, keep: Duration) {
    for entry in fs::read_dir(root).into_iter().flatten().flatten() {
        let age = entry.metadata().and_then(|metadata| metadata.modified()).ok().and_then(|time| time.elapsed().ok());
        if entry.file_name().to_string_lossy().starts_with(PREFIX)
            && age > Some(keep)
            && let Err(error) = fs::remove_dir_all(entry.path())
        {
            tracing::warn!("cannot remove old output in {}: {error}", entry.path().display());
        }
    }
}

/// Saves a call's whole output, and gives a sentence that tells the model where, or why not.
/// The text can be megabytes, so it is made on the pool.
pub(crate) async fn save(ctx: &Ctx, call: &Call, text: impl FnOnce() -> String + Send + 'static) -> String {
    let saved: Result<PathBuf, Fault> = async {
        let (path, mut file) = ctx.service::<dyn Spill>()?.create(&call.agent, call.name()).await?;
        tokio::task::spawn_blocking(move || file.write_all(text().as_bytes())).await??;
        Ok(path)
    }
    .await;
    match saved {
        Ok(path) => format!("The whole result is in {}; use read or grep on it.", path.display()),
        Err(error) => format!("The rest could not be saved: {error}."),
    }
}

/// Cuts any oversize tool result to its head and tail, and saves the whole.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub(crate) struct SpillPolicy {
    /// The most of a result that is shown, at four bytes a token.
    max_inline_tokens: usize,
}

impl Default for SpillPolicy {
    fn default() -> Self {
        Self { max_inline_tokens: 12_500 }
    }
}

impl Plugin for SpillPolicy {
    const NAME: &'static str = "spill-policy";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let (limit, own) = (self.max_inline_tokens.saturating_mul(BYTES_PER_TOKEN), ctx.clone());
        // Outermost, so that it bounds what other listeners add, and saves nothing that they redact.
        ctx.first().around(move |event: PostExecute, next: Next<PostExecute>| {
            let (ctx, call) = (own.clone(), event.call.clone());
            async move {
                let output = next.run(event).await?;
                let length = |block: &Block| if let Block::Text { text } = block { text.len() } else { 0 };
                // `read` has bounds of its own, and is how a spill file is read.
                let fits = call.name() == "read" || output.content.iter().map(length).sum::<usize>() <= limit;
                Ok(if fits { output } else { Box::pin(shorten(&ctx, &call, output, limit)).await })
            }
        });
        Ok(())
    }
}

async fn shorten(ctx: &Ctx, call: &Call, mut output: Output, limit: usize) -> Output {
    let mut whole = String::new();
    output.content.retain_mut(|block| {
        let Block::Text { text } = block else { return true };
        if whole.is_empty() {
            whole = std::mem::take(text)
        } else {
            whole.push_str(text)
        }
        false
    });
    let head = whole[..whole.floor_char_boundary(limit / 2)].to_owned();
    let tail = whole[whole.ceil_char_boundary(whole.len() - limit / 2)..].to_owned();
    let omitted = whole.len() - head.len() - tail.len();
    let place = save(ctx, call, || whole).await;
    output.content.insert(0, Block::text(format!("{head}\n\n[{omitted} bytes are left out here. {place}]\n\n{tail}")));
    output
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cleaning_removes_only_our_own_old_directories() {
        let root = tempfile::tempdir().unwrap();
        for name in ["spill-old", "spill-new", "theirs-old"] {
            fs::create_dir(root.path().join(name)).unwrap();
            if name.ends_with("old") {
                File::open(root.path().join(name)).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
            }
        }
        remove_old(root.path(), Duration::from_secs(3600));
        assert_eq!(
            ["spill-old", "spill-new", "theirs-old"].map(|name| root.path().join(name).exists()),
            [false, true, true]
        );
    }
}
