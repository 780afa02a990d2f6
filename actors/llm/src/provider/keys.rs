//! The provider of [`Credentials`].

use async_trait::async_trait;
use troupe_kernel::Ctx;
use troupe_messages::credentials::Credentials;
use troupe_messages::host::Host;
use troupe_messages::llm::{Failure, code};

use super::credentials;

pub(crate) struct Keys(pub(crate) Ctx);

#[async_trait]
impl Credentials for Keys {
    async fn key(&self, service: &str, name: &str) -> Result<String, Failure> {
        let host = self.0.service::<Host>().map_err(|error| Failure::new(code::AUTH, error.to_string()))?;
        let key = credentials::find(&host, name).await?;
        Ok(key.ok_or_else(|| credentials::missing(&host, service, name))?.secret)
    }
}
