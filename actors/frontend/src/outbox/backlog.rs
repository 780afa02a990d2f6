//! Bytes that wait for a reader: the newest in memory, and the rest in unnamed files.

use std::collections::VecDeque;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{io, mem};

/// More than this in memory goes to disk.
const SPILL_AT: usize = 1 << 20;
/// What may pile up in memory while the disk refuses it.
const MEMORY_LIMIT: usize = 256 << 20;
const DISK_RETRY: Duration = Duration::from_secs(1);
/// A file is deleted once it is read, so this bounds the disk that is held for what was already sent.
const SEGMENT: u64 = 64 << 20;

/// Oldest first: `segments`, then `tail`.
pub(super) struct Backlog {
    segments: VecDeque<Segment>,
    tail: Vec<u8>,
    directory: PathBuf,
    next_spill: Instant,
}

struct Segment {
    file: File,
    read: u64,
    written: u64,
}

impl Backlog {
    pub(super) fn new(directory: PathBuf) -> Self {
        Self { segments: VecDeque::new(), tail: Vec::new(), directory, next_spill: Instant::now() }
    }

    pub(super) fn len(&self) -> u64 {
        self.tail.len() as u64 + self.segments.iter().map(|segment| segment.written - segment.read).sum::<u64>()
    }

    /// Where new bytes go.
    pub(super) fn tail(&mut self) -> &mut Vec<u8> {
        &mut self.tail
    }

    /// Moves a long tail to disk. False if that fails for so long that memory is at its limit.
    pub(super) fn make_room(&mut self) -> bool {
        if self.tail.len() > SPILL_AT
            && Instant::now() >= self.next_spill
            && let Err(error) = self.spill()
        {
            tracing::debug!("unread output stays in memory, as the disk refuses it: {error}");
            self.next_spill = Instant::now() + DISK_RETRY;
        }
        self.tail.len() <= MEMORY_LIMIT
    }

    fn spill(&mut self) -> io::Result<()> {
        let length = self.tail.len() as u64;
        if let Some(last) = self.segments.back_mut().filter(|last| last.written < SEGMENT) {
            last.file.write_all_at(&self.tail, last.written)?;
            last.written += length;
        } else {
            // The home is tried first because the system's temporary folder may itself be memory.
            let file = tempfile::tempfile_in(&self.directory).or_else(|_| tempfile::tempfile())?;
            file.write_all_at(&self.tail, 0)?;
            self.segments.push_back(Segment { file, read: 0, written: length });
        }
        self.tail = Vec::new();
        Ok(())
    }

    /// Takes out the oldest bytes.
    pub(super) fn take(&mut self) -> io::Result<Vec<u8>> {
        let Some(oldest) = self.segments.front_mut() else { return Ok(mem::take(&mut self.tail)) };
        let mut batch = vec![0; SPILL_AT.min((oldest.written - oldest.read) as usize)];
        oldest.file.read_exact_at(&mut batch, oldest.read)?;
        oldest.read += batch.len() as u64;
        if oldest.read == oldest.written {
            self.segments.pop_front();
        }
        Ok(batch)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_backlog_costs_disk_not_memory_and_keeps_its_order() {
        let mut backlog = Backlog::new(std::env::temp_dir());
        let block = |number: u8| vec![number; 100_000];
        for number in 0..50 {
            backlog.tail().extend(block(number));
            assert!(backlog.make_room() && backlog.tail.len() <= SPILL_AT);
        }

        let mut all = Vec::new();
        while backlog.len() > 0 {
            all.extend(backlog.take().unwrap());
        }

        assert!(all == (0..50).flat_map(block).collect::<Vec<_>>());
    }
}
