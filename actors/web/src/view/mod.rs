//! Log events as HTML. All markup is made here, by templates that escape whatever they are given.

mod cards;
mod entries;
mod markdown;
mod transcript;

pub(crate) use self::cards::proposal;
pub(crate) use self::markdown::Markdown;
pub(crate) use self::transcript::Transcript;
