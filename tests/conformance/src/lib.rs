//! The tests that every session store must pass, and the rig that they run on.

#![allow(clippy::unwrap_used, missing_docs, reason = "it is all test code")]

pub mod cases;
mod drafts;
mod rig;

pub use drafts::*;
pub use rig::{Open, Place, Rig, restart};

/// Makes a module with a test for each case, on a fresh [`Place`] from the given expression.
#[macro_export]
macro_rules! suite {
    (@ $attribute:meta, $place:expr, $($case:ident),*) => {
        $(#[tokio::test]
        #[$attribute]
        async fn $case() {
            let place = $place;
            let rig = $crate::Place::boot(&place).await;
            $crate::cases::$case(&place, &rig).await;
            rig.kernel.shutdown().await;
        })*
    };
    (mod $name:ident: $place:expr) => {
        $crate::suite!(#[cfg(test)] mod $name: $place);
    };
    (#[$attribute:meta] mod $name:ident: $place:expr) => {
        mod $name {
            $crate::suite!(@ $attribute, $place,
                another_runtime_resumes_the_same_state,
                a_session_has_one_writer,
                ids_are_unique_and_may_be_any_text,
                a_stop_keeps_appends_that_nobody_awaited,
                a_crash_of_the_actor_loses_nothing_and_keeps_the_lock,
                a_crash_of_the_store_loses_nothing,
                listeners_hear_every_event_once_and_in_order,
                a_fork_has_the_closed_turns_and_an_empty_inbox,
                forks_outlive_their_ancestors,
                the_list_is_newest_first_and_filtered,
                many_sessions_write_at_once,
                events_and_titles_come_back_byte_for_byte,
                a_long_log_is_read_whole_or_from_any_seq,
                taking_over_a_free_session_changes_nothing,
                an_import_adds_what_a_log_lacks,
                an_import_with_one_bad_log_stores_none
            );
        }
    };
}
