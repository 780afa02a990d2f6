//! What skills' files said, so that a turn parses only those that have changed.

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use troupe_kernel::{Actor, Fault, Reply};

use super::file::Skill;
use crate::discovery::Found;
use crate::project;

const CAPACITY: usize = 10_000;

type Snapshot = Arc<HashMap<PathBuf, Cached>>;

pub(super) enum Message {
    Get(Reply<Snapshot>),
    Put(Vec<(PathBuf, Cached)>),
}

#[derive(Default)]
pub(super) struct Cache(Snapshot);

impl Actor for Cache {
    type Message = Message;

    fn handle(&mut self, message: Message) {
        match message {
            Message::Get(reply) => drop(reply.send(self.0.clone())),
            Message::Put(fresh) if fresh.is_empty() => {}
            Message::Put(fresh) if self.0.len() >= CAPACITY => self.0 = Arc::new(HashMap::from_iter(fresh)),
            Message::Put(fresh) => Arc::make_mut(&mut self.0).extend(fresh),
        }
    }
}

#[derive(Clone)]
pub(super) struct Cached {
    pub(super) skill: Arc<Skill>,
    version: (SystemTime, u64),
}

impl Cached {
    pub(super) fn read(found: &Found) -> Result<Self, Fault> {
        let version = version(found)?;
        Ok(Self { skill: Arc::new(Skill::new(found, &project::document(&found.real)?)?), version })
    }

    pub(super) fn is_current(&self, found: &Found) -> bool {
        let is_same_file = self.skill.file == found.real && self.skill.in_project == found.in_project;
        is_same_file && version(found).is_ok_and(|now| now == self.version)
    }
}

/// When the file last changed, and its length.
fn version(found: &Found) -> io::Result<(SystemTime, u64)> {
    let metadata = found.real.metadata()?;
    Ok((metadata.modified()?, metadata.len()))
}
