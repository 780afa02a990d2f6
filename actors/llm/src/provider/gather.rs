//! Joins the pieces of a response body that have already arrived.
//!
//! hyper hands over one HTTP chunk at a time, even when one read brought fifty. Passed on singly,
//! each would cost an append, a broadcast and a write of its own. Nothing is ever waited for here.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use futures::stream::BoxStream;
use futures::{FutureExt, Stream, StreamExt};
use tokio::sync::mpsc;

const LARGEST_RUN: usize = 16 << 10;

/// The same bytes in fewer pieces. Dropping the result drops `body`.
pub(super) fn gather<E: Send + 'static>(
    body: impl Stream<Item = Result<Vec<u8>, E>> + Send + 'static,
) -> BoxStream<'static, Result<Vec<u8>, E>> {
    let (sender, mut runs) = mpsc::channel(1);
    // A task beside the connection's own, so that the two take turns without involving the arbiter.
    tokio::spawn(async move {
        let mut body = pin!(body.peekable());
        while let Some(mut run) = tokio::select! { next = body.next() => next, () = sender.closed() => None } {
            while let Ok(run) = &mut run
                && run.len() < LARGEST_RUN
            {
                requeue().await;
                let Some(Some(Ok(more))) = body.as_mut().next_if(Result::is_ok).now_or_never() else { break };
                run.extend(more);
            }
            let _ = sender.send(run).await;
        }
    });
    futures::stream::poll_fn(move |task| runs.poll_recv(task)).boxed()
}

/// Goes to the back of the run queue. Unlike `yield_now`, it does not wait for the next poll of all sockets.
async fn requeue() {
    poll_fn(|task| Poll::Ready(task.waker().clone())).await.wake();
    futures::pending!();
}

#[cfg(test)]
mod tests {
    use futures::stream::{iter, pending};

    use super::*;

    #[tokio::test]
    async fn what_has_arrived_comes_as_one_piece_without_waiting_for_more() {
        let mut open = gather(iter([Ok::<_, ()>("a".into()), Ok("b".into())]).chain(pending()));
        assert_eq!(open.next().await, Some(Ok(b"ab".to_vec())));

        let broken = gather(iter([Ok("a".into()), Err("reset")]));
        assert_eq!(broken.collect::<Vec<_>>().await, [Ok(b"a".to_vec()), Err("reset")]);
    }
}
