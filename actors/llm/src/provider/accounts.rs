//! The provider of [`Accounts`].

use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;
use troupe_kernel::Ctx;
use troupe_messages::accounts::{Account, Accounts};
use troupe_messages::host::Host;
use troupe_messages::llm::{Failure, Route, code};

use super::{Served, credentials};

pub(crate) struct Directory {
    ctx: Ctx,
    /// Held while the credentials file is read and written back.
    writing: Arc<Mutex<()>>,
}

impl Directory {
    pub(crate) fn new(ctx: Ctx) -> Self {
        Self { ctx, writing: Arc::default() }
    }
}

#[async_trait]
impl Accounts for Directory {
    async fn list(&self) -> Vec<Account> {
        let (routes, served) = (self.ctx.entries::<Route>(), self.ctx.entries::<Served>());
        let mut accounts: Vec<_> = routes.iter().map(|route| Account::new(&route.provider)).collect();
        for account in &mut accounts {
            let Some(Served(endpoint)) = served.named(&account.provider).map(|served| &**served) else { continue };
            account.models = endpoint.models();
            // No key is asked for until there is somewhere to send it.
            account.key_name = endpoint.key_name().filter(|_| endpoint.url().is_ok());
            match (endpoint.url(), endpoint.key().await) {
                (Err(failure), _) | (_, Err(failure)) => account.problem = Some(failure.message),
                (Ok(_), Ok(key)) => account.key_source = key.map(|key| key.source.clone()),
            }
        }
        accounts
    }

    async fn store_key(&self, provider: &str, key: &str) -> Result<(), Failure> {
        let refusal = |message: String| Failure::new(code::INVALID_REQUEST, message);
        let served = self.ctx.entries::<Served>();
        let name = served.named(provider).and_then(|served| served.0.key_name());
        let name = name.ok_or_else(|| refusal(format!("there is no provider `{provider}` that takes a key")))?;
        let host = self.ctx.service::<Host>().map_err(|error| refusal(error.to_string()))?;
        if host.var(&name).is_some() {
            return Err(refusal(format!("{name} is set in the environment, which wins over a stored key; unset it")));
        }
        let (key, writing) = (key.to_owned(), self.writing.clone());
        let stored = tokio::task::spawn_blocking(move || {
            let _alone = writing.lock();
            credentials::store(&host, &name, &key)
        });
        stored.await.map_err(|error| Failure::new(code::CRASHED, error.to_string()))??;
        // Providers may share a key.
        served.iter().for_each(|served| served.0.forget_key());
        Ok(())
    }
}
