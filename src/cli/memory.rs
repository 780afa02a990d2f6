//! The allocator. With thousands of agents, glibc's takes a sixth of the time and gives little back.

use std::convert::Infallible;
use std::num::NonZeroUsize;
use std::thread;
use std::time::Duration;

use troupe::Ctx;
use troupe::kernel::Spec;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const COLLECT_EVERY: Duration = Duration::from_secs(10);

pub(super) fn configure() {
    // With a delay, a burst of agents takes a third more memory, and no less time.
    mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, 0);
    // mimalloc keeps huge pages out of its heap by turning them off for the process, which commands would inherit.
    #[cfg(target_os = "linux")]
    let _ = rustix::thread::disable_transparent_huge_pages(false);
}

/// A thread gives memory back only as it allocates more, so an idle server would stay at its busiest size.
pub(super) async fn return_freed(ctx: &Ctx) -> Infallible {
    let arbiters = thread::available_parallelism().map_or(1, NonZeroUsize::get);
    loop {
        tokio::time::sleep(COLLECT_EVERY).await;
        // What is spread goes to each arbiter in turn.
        for spec in (0..arbiters).map(|_| Spec::new("memory").spread()).chain([Spec::new("memory")]) {
            let _ = ctx.run(spec, |_| async { mimalloc::collect(false) }).await;
        }
        mimalloc::collect(true);
    }
}
