//! Names of routes, and settings that go by them.

use std::collections::BTreeMap;

use troupe_kernel::Ctx;
use troupe_messages::llm::{CallConfig, Route};

/// Settings under `provider/model`, `provider` or `*`.
pub(crate) type ByRoute<T> = BTreeMap<String, T>;

pub(crate) fn route_name(route: &CallConfig) -> String {
    format!("{}/{}", route.provider, route.model)
}

/// The most specific setting for a route.
pub(crate) fn for_route<'a, T>(settings: &'a ByRoute<T>, route: &CallConfig) -> Option<&'a T> {
    [&route_name(route), &route.provider, "*"].into_iter().find_map(|key| settings.get(key))
}

/// Whatever precedes the first slash is the provider, so a misspelt one is refused by name instead
/// of being sent to another as part of a model's name. Settings carry over only where they still apply.
pub(crate) fn parse_model(name: &str, current: &CallConfig) -> CallConfig {
    let name = name.trim();
    let (provider, model) = name.split_once('/').unwrap_or((&current.provider, name));
    let mut config = CallConfig::new(provider, model);
    if provider == current.provider {
        config.reasoning_effort.clone_from(&current.reasoning_effort);
        config.max_tokens = current.max_tokens.filter(|_| model == current.model);
    }
    config
}

/// A setting for a misspelt provider would never apply. Call this at the first request, since
/// providers may load after the row that names them.
pub(crate) fn warn_of_unknown<'a>(ctx: &Ctx, setting: &str, names: impl IntoIterator<Item = &'a String>) {
    let routes = ctx.entries::<Route>();
    for name in names {
        let provider = name.split('/').next().unwrap_or(name);
        if name != "*" && routes.named(provider).is_none() {
            tracing::warn!("`{setting}` names `{name}`, but there is no provider `{provider}`");
        }
    }
}
