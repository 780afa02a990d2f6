//! `troupe models`: the providers, whether each can be used, and their models.

use anyhow::ensure;
use serde::Serialize;
use troupe::kernel::Ctx;
use troupe::messages::accounts::{Account, Accounts};
use troupe::messages::llm::{CallConfig, EFFORTS, Llm, Price};

use super::sessions::text::table;
use super::{Launch, print};

#[derive(clap::Args)]
pub(super) struct Args {
    /// Show only the models whose provider/model holds this text
    filter: Option<String>,
    /// Print a line of JSON for each provider
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Provider {
    provider: String,
    key_name: Option<String>,
    key_source: Option<String>,
    problem: Option<String>,
    models: Vec<Model>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Model {
    id: String,
    context_window: Option<u64>,
    price: Option<Price>,
    efforts: Vec<&'static str>,
}

pub(super) async fn run(args: &Args, launch: &Launch) -> anyhow::Result<u8> {
    let troupe = launch.builder("headless").start().await?;
    let filter = args.filter.as_deref().unwrap_or_default();
    let providers = list(troupe.ctx(), &filter.to_lowercase()).await;
    troupe.shutdown().await;
    let providers = providers?;
    ensure!(!providers.is_empty(), "no provider or listed model has {filter:?} in its name");

    if args.json {
        for provider in &providers {
            print(format_args!("{}\n", serde_json::to_string(provider)?))?;
        }
        return Ok(0);
    }
    if providers.iter().any(|provider| !provider.models.is_empty()) {
        let rows = providers.iter().flat_map(|it| it.models.iter().map(|model| model.row(&it.provider)));
        print(table(["MODEL", "WINDOW", "INPUT", "OUTPUT", "LONG PROMPTS"], rows))?;
        print("Prices are US dollars per million tokens. A provider may serve models that are not listed.\n\n")?;
    }
    // Last, so that it stays on the screen.
    print(table(["PROVIDER", "MODELS", "ACCESS"], providers.iter().map(Provider::row))).map(|()| 0)
}

async fn list(ctx: &Ctx, filter: &str) -> anyhow::Result<Vec<Provider>> {
    let llm = ctx.service::<dyn Llm>()?;
    let mut providers = Vec::new();
    for Account { provider, models, key_name, key_source, problem, .. } in ctx.service::<dyn Accounts>()?.list().await {
        let is_wanted = |model: &str| format!("{provider}/{model}").to_lowercase().contains(filter);
        let wanted = models.into_iter().filter(|model| is_wanted(model));
        let models: Vec<_> = wanted.map(|model| Model::of(ctx, &*llm, CallConfig::new(&provider, model))).collect();
        if !models.is_empty() || is_wanted("") {
            providers.push(Provider { provider, key_name, key_source, problem, models });
        }
    }
    Ok(providers)
}

impl Provider {
    fn row(&self) -> [String; 3] {
        let access = match (&self.problem, &self.key_source, &self.key_name) {
            (None, Some(source), _) => format!("key from {source}"),
            (None, None, _) => "needs no key".to_owned(),
            // The whole advice is the same for every provider, and a request gives it.
            (Some(problem), _, Some(name)) if problem.contains(&format!("export {name}=")) => {
                format!("no key; set {name}")
            }
            (Some(problem), ..) => problem.clone(),
        };
        [self.provider.clone(), self.models.len().to_string(), access]
    }
}

impl Model {
    fn of(ctx: &Ctx, llm: &dyn Llm, config: CallConfig) -> Self {
        let takes = |effort: &&str| {
            let mut config = config.clone();
            config.reasoning_effort = Some((*effort).to_owned());
            llm.resolve(ctx, &mut config).is_ok() && config.reasoning_effort.as_deref() == Some(effort)
        };
        let efforts = EFFORTS.into_iter().filter(takes).collect();
        let info = llm.resolve(ctx, &mut config.clone()).unwrap_or_default();
        Self { id: config.model, context_window: info.context_window, price: info.price, efforts }
    }

    fn row(&self, provider: &str) -> [String; 5] {
        let known = |value: Option<String>| value.unwrap_or_else(|| "?".to_owned());
        let tier = self.price.and_then(|price| price.long_prompt);
        [
            format!("{provider}/{}", self.id),
            known(self.context_window.map(|window| window.to_string())),
            known(self.price.map(|price| format!("${}", price.input))),
            known(self.price.map(|price| format!("${}", price.output))),
            tier.map(|tier| format!("${} and ${} above {}", tier.input, tier.output, tier.above)).unwrap_or_default(),
        ]
    }
}
