//! Where a model goes that is named without its provider.

use troupe_kernel::{Ctx, Service};

use super::HttpProvider;
use super::preset::{DEEPSEEK, Preset};

/// The providers of `llm-pi-ai` have been registered.
pub(super) struct ProvidersLoaded;

impl Service for ProvidersLoaded {
    const KEY: &'static str = "llmProviders";
}

/// The provider that makes `model`, if `current` is another maker, which cannot have it.
fn other_maker(model: &str, current: &str) -> Option<&'static str> {
    let maker = Preset::maker_of(model).filter(|_| !model.contains('/'))?;
    (maker.name != current && Preset::named(current).makes_models()).then_some(maker.name)
}

/// The provider that a bare name belongs to, unless that is `current`.
///
/// Only a vendor's own service is left. A gateway or a local server may have any model, and whoever chose it may
/// want nothing sent elsewhere. DeepSeek is the default, so it was not chosen.
pub(crate) fn provider_for(ctx: &Ctx, model: &str, current: &str) -> Option<&'static str> {
    let maker = other_maker(model, current)?;
    let is_own_service = |it: &HttpProvider| it.endpoint.is_hosted() && it.endpoint.service().name == current;
    let leaves =
        current == DEEPSEEK || ctx.entries::<HttpProvider>().named(current).is_some_and(|it| is_own_service(it));
    leaves.then_some(maker)
}

/// Waits for what [`provider_for`] needs to know, while the profile is still loading.
pub(crate) async fn await_settings(ctx: &Ctx, model: &str, current: &str) {
    if current != DEEPSEEK && other_maker(model, current).is_some() {
        // Without that row there is no such provider, which the first request will say.
        let _ = ctx.await_service::<ProvidersLoaded>().await;
    }
}
