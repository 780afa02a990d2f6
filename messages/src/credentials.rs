//! Keys for services other than models, found where the keys of models are.

use async_trait::async_trait;
use troupe_kernel::Service;

use crate::llm::Failure;

/// Finds keys.
#[async_trait]
pub trait Credentials: Send + Sync {
    /// The key in the variable `name`, or else under that name in the credentials file. If there is
    /// none, the failure says how to give `service` one.
    async fn key(&self, service: &str, name: &str) -> Result<String, Failure>;
}

impl Service for dyn Credentials {
    const KEY: &'static str = "credentials";
}
