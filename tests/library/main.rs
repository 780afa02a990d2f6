//! Tests through the library, in this process. Only the model is scripted.

mod embedding;
mod layout;
mod lifecycle;
mod support;
mod turns;
