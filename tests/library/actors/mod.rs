//! Each stateful actor crashes in the middle of its work.

mod models;
mod orchestration;
