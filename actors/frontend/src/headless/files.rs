//! Files that the command line names.

use std::io::Read;
use std::path::Path;

use troupe_kernel::Fault;
use troupe_text::saved;

/// Above the workflow engine's own limits, which are then the ones reported.
const LIMIT: u64 = 32 << 20;

pub(super) async fn read_text(path: &Path) -> Result<String, Fault> {
    Ok(saved::text(&read(path).await?).map_err(|why| format!("{} {why}", path.display()))?.to_owned())
}

pub(super) async fn read_json(path: &Path) -> Result<serde_json::Value, Fault> {
    Ok(saved::json(&read(path).await?).map_err(|why| format!("{} {why}", path.display()))?)
}

async fn read(path: &Path) -> Result<Vec<u8>, Fault> {
    let file = path.to_owned();
    let reading = tokio::task::spawn_blocking(move || {
        let mut bytes = Vec::new();
        std::fs::File::open(file)?.take(LIMIT + 1).read_to_end(&mut bytes).map(|_| bytes)
    });
    let name = path.display();
    let bytes = reading.await?.map_err(|error| format!("cannot read {name}: {error}"))?;
    if bytes.len() as u64 > LIMIT {
        return Err(format!("{name} is over {} MiB; let agents read large data from files", LIMIT >> 20).into());
    }
    Ok(bytes)
}
