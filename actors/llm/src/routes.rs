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
