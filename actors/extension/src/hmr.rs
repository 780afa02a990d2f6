//! Hot reload: watches the files that rows came from, and has the loader read them again.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use notify::event::{AccessKind, AccessMode, ModifyKind};
use notify::{Event, EventKind, RecommendedWatcher, RecursiveMode, Watcher};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::mpsc;
use tokio::time::timeout;
use troupe_kernel::{Ctx, Fault, Plugin, Service};
use troupe_messages::host::Loader;

/// How long a file that is still open for writing is waited for.
const WRITER_TIMEOUT: Duration = Duration::from_secs(10);

/// Applies edits to patches, presets and plugin files while the profile runs.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct HotReload {
    /// How long the files must rest before they are read, in milliseconds. Default: 200.
    debounce: Option<u32>,
}

impl Plugin for HotReload {
    const NAME: &'static str = "hmr";
    const INJECT: &'static [&'static str] = &[<dyn Loader>::KEY];

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let loader = ctx.service::<dyn Loader>()?;
        let debounce = Duration::from_millis(self.debounce.unwrap_or(200).into());
        let mut sources = loader.sources();
        let mut watch = match Watch::new() {
            Ok(watch) => watch,
            Err(error) => {
                tracing::warn!("edits to patches will need a restart, since files cannot be watched: {error}");
                return Ok(());
            }
        };
        watch.watch_all(&sources.borrow_and_update());
        let mut applied = Stamps::of(&sources);
        ctx.detach(async move {
            loop {
                let edited = tokio::select! {
                    Some(event) = watch.events.recv() => watch.note(&event),
                    Ok(()) = sources.changed() => false,
                    else => return,
                };
                watch.watch_all(&sources.borrow_and_update());
                // The files decide, since what was written before its folder was watched has raised no event.
                while edited && Stamps::of(&sources) != applied {
                    let settled = watch.settle(debounce, &sources).await;
                    if reload(&*loader, settled.clone()).await {
                        applied = settled;
                    }
                    watch.watch_all(&sources.borrow_and_update());
                }
            }
        });
        Ok(())
    }
}

/// False if the files were no longer as they had `settled` once they were read.
async fn reload(loader: &dyn Loader, settled: Stamps) -> bool {
    let sources = loader.sources();
    match loader.reload_unless(Box::new(move || Stamps::of(&sources) != settled)).await {
        Ok(None) => return false,
        Ok(Some(changed)) if changed.is_empty() => {}
        Ok(Some(changed)) => tracing::info!("reloaded {}", changed.join(", ")),
        Err(fault) => tracing::warn!("after an edit, {fault}"),
    }
    true
}

type Sources = tokio::sync::watch::Receiver<BTreeSet<PathBuf>>;

/// The inode, length and time of change of each source that exists, or of its entries if it is a folder.
#[derive(Clone, PartialEq)]
struct Stamps(BTreeMap<PathBuf, (u64, u64, i64, i64)>);

impl Stamps {
    fn of(sources: &Sources) -> Self {
        let sources = sources.borrow().clone();
        let files = sources.into_iter().flat_map(|source| match source.read_dir() {
            Ok(entries) => entries.flatten().map(|entry| entry.path()).collect(),
            Err(_) => vec![source],
        });
        let stamp = |path: PathBuf| {
            let about = path.metadata().ok()?;
            Some((path, (about.ino(), about.len(), about.ctime(), about.ctime_nsec())))
        };
        Self(files.filter_map(stamp).collect())
    }
}

/// Folders are watched and not files, since editors replace a file to save it.
struct Watch {
    watcher: RecommendedWatcher,
    events: mpsc::UnboundedReceiver<Event>,
    /// The sources, and where those that are links lead.
    paths: HashSet<PathBuf>,
    folders: HashSet<PathBuf>,
    /// Written to and not yet closed. Half a patch may be valid YAML that lacks a policy.
    open: HashSet<PathBuf>,
}

impl Watch {
    fn new() -> notify::Result<Self> {
        let (sender, events) = mpsc::unbounded_channel();
        let watcher = notify::recommended_watcher(move |event: notify::Result<Event>| {
            if let Some(event) = event.ok().filter(|event| !event.kind.is_access() || is_close(event)) {
                let _ = sender.send(event);
            }
        })?;
        Ok(Self { watcher, events, paths: HashSet::new(), folders: HashSet::new(), open: HashSet::new() })
    }

    /// Watches each source that is a folder, and the nearest folder above each.
    fn watch_all(&mut self, sources: &BTreeSet<PathBuf>) {
        self.paths = sources.iter().flat_map(|path| [Some(path.clone()), path.canonicalize().ok()]).flatten().collect();
        let around = self.paths.iter().flat_map(|path| {
            [path.ancestors().skip(1).find(|above| above.is_dir()), Some(path.as_path()).filter(|path| path.is_dir())]
        });
        let wanted: HashSet<_> = around.flatten().map(Path::to_owned).collect();
        for gone in self.folders.difference(&wanted) {
            let _ = self.watcher.unwatch(gone);
        }
        for folder in wanted.difference(&self.folders) {
            if let Err(error) = self.watcher.watch(folder, RecursiveMode::NonRecursive) {
                tracing::warn!("edits in {} will not be noticed: {error}", folder.display());
            }
        }
        self.folders = wanted;
    }

    /// Tells whether `event` is about a source.
    fn note(&mut self, event: &Event) -> bool {
        let matters =
            |path: &&PathBuf| self.paths.iter().any(|source| source.starts_with(path) || path.parent() == Some(source));
        let paths: Vec<_> = event.paths.iter().filter(matters).cloned().collect();
        for path in &paths {
            match event.kind {
                // Only Linux reports the close.
                EventKind::Modify(ModifyKind::Data(_)) if cfg!(target_os = "linux") => self.open.insert(path.clone()),
                EventKind::Modify(ModifyKind::Metadata(_)) => false,
                // A folder that is made anew must be watched anew.
                EventKind::Remove(_) | EventKind::Modify(ModifyKind::Name(_)) => {
                    self.open.remove(path) | self.folders.remove(path)
                }
                _ => self.open.remove(path),
            };
        }
        !paths.is_empty() || event.need_rescan()
    }

    /// Waits until no source has changed for `debounce`, and none is being written. The stamps are from the
    /// start of that wait, so a write whose event is still on its way does not match them.
    async fn settle(&mut self, debounce: Duration, sources: &Sources) -> Stamps {
        loop {
            let stamps = Stamps::of(sources);
            let limit = if self.open.is_empty() { debounce } else { WRITER_TIMEOUT };
            let edit = async { while self.events.recv().await.is_some_and(|event| !self.note(&event)) {} };
            if timeout(limit, edit).await.is_err() || self.events.is_closed() {
                self.open.clear();
                return stamps;
            }
        }
    }
}

fn is_close(event: &Event) -> bool {
    event.kind == EventKind::Access(AccessKind::Close(AccessMode::Write))
}
