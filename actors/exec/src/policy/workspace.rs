//! The trees that go with a workspace. Everything here reads the disk, so it runs off the arbiters.

use std::path::{Path, PathBuf};

use super::surveyor::Surveyor;

/// The parts of a git directory from which git would later run programs, outside the sandbox.
const GIT_CONTROL_FILES: [&str; 3] = ["hooks", "config", "config.worktree"];
/// What a commit in a linked worktree changes in the repository that it shares.
const GIT_SHARED_DATA: [&str; 4] = ["objects", "refs", "logs", "reftable"];

#[derive(Debug, PartialEq)]
pub(super) struct Workspace {
    pub(super) root: PathBuf,
    /// What workspace-write opens. Empty for a child whose root its parent has no claim to.
    pub(super) writable: Vec<PathBuf>,
    pub(super) protected: Vec<PathBuf>,
    /// The git directory that the root's repository shares among its worktrees.
    repository: Option<PathBuf>,
    /// Whether the root is one that a person chose, or that follows from one that they chose.
    pub(super) granted: bool,
}

impl Workspace {
    /// `grants` are the trees that the profile makes writable for every agent.
    pub(super) fn survey(disk: &Surveyor, root: &Path, parent: Option<&Self>, grants: &[PathBuf]) -> Self {
        let root = disk.resolve(root);
        let dot_git = root.join(".git");
        let mut writable = vec![root.clone()];
        let mut protected: Vec<_> = GIT_CONTROL_FILES.iter().map(|name| dot_git.join(name)).collect();
        if disk.exists(&dot_git) {
            protected.iter_mut().for_each(|path| *path = disk.resolve(path));
        }
        let linked = Worktree::at(disk, &root);
        if let Some(Worktree { own, shared }) = &linked {
            writable.extend(GIT_SHARED_DATA.iter().map(|name| shared.join(name)).chain([own.clone()]));
            protected = GIT_CONTROL_FILES.iter().chain(&["commondir", "gitdir"]).map(|name| own.join(name)).collect();
            protected.push(dot_git);
        }
        // A model chooses its child's directory, so that alone must open nothing.
        let granted = parent.is_none_or(|parent| {
            let related = |worktree: &Worktree| parent.granted && parent.repository.as_ref() == Some(&worktree.shared);
            match &linked {
                Some(worktree) => related(worktree),
                None => parent.writable.iter().chain(grants).any(|tree| root.starts_with(tree)),
            }
        });
        if !granted {
            writable.clear();
        }
        protected.extend(parent.iter().flat_map(|parent| parent.protected.iter().cloned()));
        let repository = root
            .ancestors()
            .find(|directory| disk.exists(&directory.join(".git")))
            .map(|top| Worktree::at(disk, top).map_or_else(|| top.join(".git"), |worktree| worktree.shared));
        Self { root, writable, protected, repository, granted }
    }
}

/// A linked git worktree.
struct Worktree {
    /// Its own git directory, `<shared>/worktrees/<name>`.
    own: PathBuf,
    shared: PathBuf,
}

impl Worktree {
    /// Anyone can write a `.git` file, so one counts only if the repository points back at it
    /// from outside the worktree.
    fn at(disk: &Surveyor, root: &Path) -> Option<Self> {
        let dot_git = root.join(".git");
        let own = disk.canonicalize(&root.join(disk.small_file(&dot_git)?.strip_prefix("gitdir:")?.trim()))?;
        let back = disk.canonicalize(&own.join(disk.small_file(&own.join("gitdir"))?.trim()))?;
        let shared = own.parent().filter(|list| list.ends_with("worktrees"))?.parent()?.to_owned();
        (back == dot_git && !own.starts_with(root)).then_some(Self { own, shared })
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// A repository `main`, its worktree `linked`, and an unrelated directory `other`.
    fn project() -> (tempfile::TempDir, PathBuf) {
        let scratch = tempfile::tempdir().unwrap();
        let top = scratch.path().canonicalize().unwrap();
        for directory in ["main/.git/worktrees/linked", "main/sub", "linked", "other"] {
            fs::create_dir_all(top.join(directory)).unwrap();
        }
        fs::write(top.join("linked/.git"), "gitdir: ../main/.git/worktrees/linked\n").unwrap();
        fs::write(top.join("main/.git/worktrees/linked/gitdir"), "../../../../linked/.git\n").unwrap();
        (scratch, top)
    }

    #[test]
    fn a_child_may_write_inside_its_parent_or_in_a_worktree_and_nowhere_else() {
        let (_scratch, top) = project();
        let parent = Workspace::survey(&Surveyor::default(), &top.join("main"), None, &[]);
        let writable =
            |root: &str| Workspace::survey(&Surveyor::default(), &top.join(root), Some(&parent), &[]).writable;

        assert_eq!(writable("main/sub"), [top.join("main/sub")]);
        assert_eq!(writable("other"), [] as [PathBuf; 0]);
        assert!(writable("linked").contains(&top.join("linked")));
        assert!(writable("linked").contains(&top.join("main/.git/objects")));
        assert!(!writable("linked").contains(&top.join("main")));
    }

    #[test]
    fn a_git_file_that_the_repository_does_not_know_opens_nothing() {
        let (_scratch, top) = project();
        fs::copy(top.join("linked/.git"), top.join("other/.git")).unwrap();

        assert_eq!(
            Workspace::survey(&Surveyor::default(), &top.join("other"), None, &[]).writable,
            [top.join("other")]
        );
    }
}
