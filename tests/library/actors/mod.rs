//! Each stateful actor crashes in the middle of its work.

mod agents;
mod client;
mod exec;
mod models;
mod orchestration;
mod web;
