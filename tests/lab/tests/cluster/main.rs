//! A fleet of workers, driven from outside against a real PostgreSQL and a real Temporal.
//! `tests/cluster/run` starts those, and runs these tests.

mod failover;
mod fleet;
mod git;
mod measure;
mod outcomes;
mod tasks;
mod trees;
