//! The settings that a client can give a session.

use troupe_client::{BudgetChange, Model, Settings};

use super::Api;
use crate::sdk::error::Result;
use crate::sdk::wire::Params;

pub(super) async fn take(api: &Api, params: &mut Params) -> Result<Settings> {
    let model = match params.optional("model")? {
        // A bare name is a model of the provider that `initialize` chose.
        Some(model) => Some(Model::Config(api.client.check_model(&model, &api.defaults()?.model).await?)),
        None => None,
    };
    Ok(Settings {
        model,
        preset: take_preset(api, params).await?,
        budget: params.optional("budget")?.map(BudgetChange::Replace),
        output_schema: params.nullable("outputSchema")?,
    })
}

/// The `preset` parameter, if it names one that loads.
pub(super) async fn take_preset(api: &Api, params: &mut Params) -> Result<Option<String>> {
    let Some(name) = params.optional("preset")? else { return Ok(None) };
    Ok(Some(api.client.check_preset(name).await?))
}
