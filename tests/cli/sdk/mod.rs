//! `--profile sdk`, as a client sees it.

pub(crate) mod asks;
mod protocol;
mod sessions;
mod stream;

use serde_json::{Value, json};
use troupe_lab::{Sdk, World};

use crate::world;

fn session(id: &str) -> Value {
    json!({"sessionId": id})
}

/// The params of a message to session `s`, and `more`.
fn saying(text: &str, more: Value) -> Value {
    merged(json!({"sessionId": "s", "contentBlocks": [{"type": "text", "text": text}]}), more)
}

fn merged(mut params: Value, more: Value) -> Value {
    more.as_object().into_iter().flatten().for_each(|(key, value)| params[key] = value.clone());
    params
}

/// The params of `initialize`, and `more`.
fn setup(world: &World, more: Value) -> Value {
    merged(json!({"cwd": world.workspace(), "provider": "deepseek-official", "model": "deepseek-flash"}), more)
}

/// Prompts, and gives the result of waiting for the tree.
#[track_caller]
fn ask(sdk: &Sdk, id: &str, text: &str) -> Value {
    sdk.prompt(id, text);
    sdk.call("session/wait", session(id))
}

/// The code of a request that must fail.
#[track_caller]
fn code(sdk: &Sdk, method: &str, params: Value) -> i64 {
    sdk.try_call(method, params).expect_err(method).code
}
