//! OpenAI Chat Completions, and the many servers that follow it.

mod calls;
pub(super) mod decode;
pub(super) mod encode;
pub(super) mod ollama;
