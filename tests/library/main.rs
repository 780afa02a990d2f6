//! Tests through the library, in this process. Only the model is scripted.

#![allow(clippy::disallowed_types, reason = "test rigs are not actors")]

mod actix_host;
mod actors;
mod docs;
mod embedding;
mod exec;
mod layout;
mod lifecycle;
mod llm;
mod orchestration;
mod plugins;
mod recovery;
mod reference;
mod support;
mod turns;
mod workflow;
