//! The Markdown files that instruct agents: rules, skills, commands and kinds of subagent.
//!
//! This crate reads text, and never a file.

mod front_matter;
mod references;

pub use self::front_matter::Document;
pub use self::references::{Reference, outside_code_blocks, references};

/// The name of a Markdown file without its ending, which may be in any letter case.
pub fn stem(file_name: &str) -> Option<&str> {
    file_name.rsplit_once('.').filter(|(_, ending)| ending.eq_ignore_ascii_case("md")).map(|(stem, _)| stem)
}
