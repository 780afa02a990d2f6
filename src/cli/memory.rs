//! The allocator. With thousands of agents, glibc's takes a sixth of the time and gives little back.

use std::time::Duration;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const COLLECT_EVERY: Duration = Duration::from_secs(5);

/// mimalloc keeps huge pages out of its heap by turning them off for the process, which commands would inherit.
pub(super) fn leave_huge_pages_to_commands() {
    #[cfg(target_os = "linux")]
    let _ = rustix::thread::disable_transparent_huge_pages(false);
}

/// Memory goes back to the system only as more is allocated, so an idle server would stay at its busiest size.
pub(super) async fn return_freed() {
    loop {
        tokio::time::sleep(COLLECT_EVERY).await;
        mimalloc::collect(true);
    }
}
