//! Names and texts that several plugins derive alike.

use troupe_messages::ids::{CallId, SessionId};
use uuid::Uuid;

/// The id of a child that `call` starts. It is the same when a crash repeats the call, so the repeat
/// finds that child instead of making another.
pub(crate) fn child_id(parent: &SessionId, call: &CallId, number: u32) -> SessionId {
    let parent = Uuid::new_v5(&Uuid::NAMESPACE_OID, parent.as_str().as_bytes());
    Uuid::new_v5(&parent, format!("{number}/{call}").as_bytes()).to_string().into()
}

/// At most `limit` characters of `text`, and a line that says if more was left out.
pub(crate) fn cut(text: &str, limit: usize) -> String {
    match text.char_indices().nth(limit) {
        None => text.to_owned(),
        Some((end, _)) => format!("{}\n[{} more bytes left out]", &text[..end], text.len() - end),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cut_falls_between_characters_and_says_so() {
        assert_eq!(cut("héllo", 5), "héllo");
        assert_eq!(cut("héllo", 2), "hé\n[3 more bytes left out]");
    }
}
