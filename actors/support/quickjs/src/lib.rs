//! QuickJS under limits of memory, stack and time that no script can get round.

use std::thread;
use std::time::Duration;

use rquickjs::{Context, Runtime};

/// How deep a script on a [`thread()`] may recurse, in bytes.
pub const STACK: usize = 1 << 20;

/// A thread with room for a [`STACK`], and for the native frames that QuickJS does not count.
pub fn thread(name: &str) -> thread::Builder {
    thread::Builder::new().name(name.to_owned()).stack_size(4 * STACK)
}

/// A runtime in which a script that needs more than so many bytes throws.
pub fn runtime(memory: usize, stack: usize) -> rquickjs::Result<Runtime> {
    let runtime = Runtime::new()?;
    runtime.set_memory_limit(memory);
    runtime.set_max_stack_size(stack);
    Ok(runtime)
}

/// Asks `must_stop` every few thousand operations, in promise jobs too. Once it has said yes, which it
/// must then keep saying, nothing more can run in `context`'s runtime.
pub fn stop_when(context: &Context, mut must_stop: impl FnMut() -> bool + 'static) {
    let raw = context.get_runtime_ptr();
    context.runtime().set_interrupt_handler(Some(Box::new(move || {
        let stop = must_stop();
        if stop {
            // `new Promise` turns even an interrupt into a rejection, so a loop around it would go on
            // for ever. With no stack left it cannot call anything, and is interrupted itself.
            #[expect(unsafe_code, reason = "the safe setter borrows the runtime, which is running")]
            // SAFETY: the runtime calls this handler, so it is alive and on this thread.
            unsafe {
                rquickjs::qjs::JS_SetMaxStackSize(raw, 1);
            }
        }
        stop
    })));
}

/// This thread's CPU time. Limits count that, so that neither a wait nor a loaded machine fails a good script.
#[expect(unsafe_code, reason = "the standard library has no such clock")]
pub fn cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call only writes to `time`, which is valid for that.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &raw mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
