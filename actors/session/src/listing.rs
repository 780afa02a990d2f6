//! What both stores need to list sessions.

use troupe_messages::log::Header;
use troupe_messages::session::{Query, Summary};
use troupe_messages::store::ListStatus;

pub(crate) fn summary(header: Header, updated_at: u64, status: &ListStatus) -> Summary {
    let mut summary = Summary::new(header, updated_at);
    summary.title = status.title.as_deref().map(str::to_owned);
    summary.unfinished = status.unfinished;
    summary
}

pub(crate) fn matches(query: &Query, summary: &Summary) -> bool {
    query.cwd.as_ref().is_none_or(|cwd| *cwd == summary.header.cwd)
        && (query.children || summary.header.owner().is_none())
        && (!query.unfinished || summary.unfinished)
}
