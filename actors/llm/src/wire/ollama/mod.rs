//! Ollama's own chat API, the only one in which it can be asked for a window and not to cut the prompt.

pub(super) mod decode;
pub(super) mod encode;
