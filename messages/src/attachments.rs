//! Images. A log holds only a reference; the bytes are checked on entry and stored once.

use std::sync::Arc;

use async_trait::async_trait;
use troupe_kernel::Service;

use crate::content::Block;
pub use crate::content::{Dimensions, Image};
use crate::tools::ToolError;

/// The code of a request that was not sent, because its images together are too many or too large.
pub const TOO_MANY_IMAGES: &str = "TOO_MANY_IMAGES";

/// Keeps images.
#[async_trait]
pub trait Attachments: Send + Sync {
    /// The size of the largest file that [`Attachments::store`] takes.
    fn max_bytes(&self) -> usize;

    /// Decodes a file, scales it to what models take, and returns once it is on disk.
    async fn store(&self, file: Vec<u8>) -> Result<Image, ToolError>;

    /// Makes a client's prompt fit for a log. Text stays, each `{"type": "image", "data": <base64>}`
    /// is stored, and any other block is refused.
    async fn admit(&self, prompt: Vec<Block>) -> Result<Vec<Block>, ToolError>;

    /// A stored image in base64, as every wire takes it.
    async fn load(&self, image: &Image) -> std::io::Result<Arc<str>>;

    /// Keeps what [`Attachments::load`] gave for `image` somewhere else, unchanged and under the same id.
    async fn restore(&self, _image: &Image, _base64: &str) -> std::io::Result<()> {
        Err(std::io::ErrorKind::Unsupported.into())
    }
}

impl Service for dyn Attachments {
    const KEY: &'static str = "attachments";
}
