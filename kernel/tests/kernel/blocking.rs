use std::sync::{Arc, Barrier};

use futures::future::try_join_all;
use troupe_kernel::{BlockingPool, Error};

#[tokio::test]
async fn jobs_that_are_stuck_hold_up_no_other() {
    const STUCK: usize = 64;
    let (pool, all_started) = (BlockingPool::default(), Arc::new(Barrier::new(STUCK)));
    let meet = |number| {
        let all_started = all_started.clone();
        pool.run(move || (all_started.wait(), number).1)
    };
    assert_eq!(try_join_all((0..STUCK).map(meet)).await.unwrap(), Vec::from_iter(0..STUCK));
}

#[tokio::test]
async fn a_panic_fails_its_own_job_alone() {
    let pool = BlockingPool::default();
    let (failed, next) = tokio::join!(pool.run(|| panic!("boom")), pool.run(|| 7));
    assert!(matches!(failed, Err::<(), _>(Error::Crashed { cause, .. }) if cause.contains("boom")));
    assert_eq!(next.unwrap(), 7);
}
