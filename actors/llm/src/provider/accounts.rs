//! The provider of [`Accounts`] and [`Credentials`].

use async_trait::async_trait;
use troupe_kernel::{BlockingPool, Ctx};
use troupe_messages::accounts::{Account, Accounts};
use troupe_messages::credentials::Credentials;
use troupe_messages::host::Host;
use troupe_messages::llm::{Failure, Route, code};

use super::{HttpProvider, credentials};

pub(crate) struct KeyStore(pub(crate) Ctx);

#[async_trait]
impl Accounts for KeyStore {
    async fn list(&self) -> Vec<Account> {
        let providers = self.0.entries::<HttpProvider>();
        let mut accounts: Vec<_> =
            self.0.entries::<Route>().iter().map(|route| Account::new(&route.provider)).collect();
        for account in &mut accounts {
            let Some(provider) = providers.named(&account.provider) else { continue };
            let endpoint = &provider.endpoint;
            account.models = endpoint.models();
            // No key is asked for until there is somewhere to send it.
            account.key_name = endpoint.key_name().filter(|_| endpoint.url().is_ok());
            match (endpoint.url(), endpoint.find_key().await) {
                (Err(failure), _) | (_, Err(failure)) => account.problem = Some(failure.message),
                (Ok(_), Ok(key)) => account.key_source = key.map(|key| key.source),
            }
        }
        accounts
    }

    async fn store_key(&self, provider: &str, key: &str) -> Result<(), Failure> {
        let refusal = |message: String| Failure::new(code::INVALID_REQUEST, message);
        let providers = self.0.entries::<HttpProvider>();
        let name = providers.named(provider).and_then(|provider| provider.endpoint.key_name());
        let name = name.ok_or_else(|| refusal(format!("there is no provider `{provider}` that takes a key")))?;
        let host = self.0.service::<Host>().map_err(|error| refusal(error.to_string()))?;
        if host.var(&name).is_some() {
            return Err(refusal(format!("{name} is set in the environment, which wins over a stored key; unset it")));
        }
        let key = key.to_owned();
        tokio::task::spawn_blocking(move || credentials::store(&host, &name, &key)).await.map_err(crate::crashed)?
    }
}

#[async_trait]
impl Credentials for KeyStore {
    async fn key(&self, service: &str, name: &str) -> Result<String, Failure> {
        let host = self.0.service::<Host>().map_err(|error| Failure::new(code::AUTH, error.to_string()))?;
        let key = credentials::find(&host, name, &BlockingPool::default()).await?;
        Ok(key.ok_or_else(|| credentials::missing(&host, service, name))?.secret)
    }
}
