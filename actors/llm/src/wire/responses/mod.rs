//! OpenAI Responses, used without storage on the server.

pub(super) mod decode;
pub(super) mod encode;
