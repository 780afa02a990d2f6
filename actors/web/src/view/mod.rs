//! Transcripts as HTML. All markup is made here, by templates that escape whatever they are given.

mod cards;
mod conversation;
mod items;
mod markdown;

pub(crate) use self::cards::proposal;
pub(crate) use self::conversation::Conversation;
pub(crate) use self::markdown::Markdown;
