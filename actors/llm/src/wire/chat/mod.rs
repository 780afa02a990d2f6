//! OpenAI Chat Completions, and the many servers that follow it.

pub(super) mod decode;
pub(super) mod encode;
