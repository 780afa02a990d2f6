//! The providers that a person can choose from, and the keys that open them.

use async_trait::async_trait;
use derive_new::new;
use serde::Serialize;
use troupe_kernel::Service;

use crate::llm::Failure;

/// One provider of models. It never holds a key.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, new)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Account {
    /// Its name in a route, such as `anthropic`.
    #[new(into)]
    pub provider: String,
    /// The models that are built in or configured. It may serve others.
    #[new(default)]
    pub models: Vec<String>,
    /// The variable that holds its key, if it takes one.
    #[new(default)]
    pub key_name: Option<String>,
    /// The variable or file that its key comes from, if it has one.
    #[new(default)]
    pub key_source: Option<String>,
    /// Why no request can be sent now, such as a missing key.
    #[new(default)]
    pub problem: Option<String>,
}

/// Lists providers, and stores their keys.
#[async_trait]
pub trait Accounts: Send + Sync {
    /// Every provider of the profile. It sends no request.
    async fn list(&self) -> Vec<Account>;

    /// Stores a key in the private credentials file, for the next request. An empty one removes it.
    async fn store_key(&self, provider: &str, key: &str) -> Result<(), Failure>;
}

impl Service for dyn Accounts {
    const KEY: &'static str = "accounts";
}
