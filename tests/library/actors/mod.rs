//! Each stateful actor crashes in the middle of its work.

mod agents;
mod client;
mod models;
mod orchestration;
mod web;
