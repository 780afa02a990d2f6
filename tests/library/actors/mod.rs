//! Each stateful actor crashes in the middle of its work.

mod agents;
mod models;
mod orchestration;
