//! Anthropic Messages, which DeepSeek speaks too.

pub(super) mod decode;
pub(super) mod encode;
