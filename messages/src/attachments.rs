//! Images. A log holds only a reference; the bytes are checked on entry and stored once.

use std::sync::Arc;

use async_trait::async_trait;
use derive_new::new;
use serde::{Deserialize, Serialize};
use troupe_kernel::Service;

use crate::content::Block;
use crate::tools::ToolError;

/// The code of a request that was not sent, because its images together are too many or too large.
pub const TOO_MANY_IMAGES: &str = "TOO_MANY_IMAGES";

/// A stored image.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, new)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Image {
    /// Only the provider that gave it can interpret it.
    pub attachment_id: String,
    /// Such as `image/png`.
    #[new(into)]
    pub media_type: String,
    /// The size of the stored file.
    pub bytes: u64,
    /// In pixels, as stored.
    pub width: u32,
    /// In pixels, as stored.
    pub height: u32,
    /// What people call it, such as the name of its file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[new(default)]
    pub name: Option<String>,
    /// Its size before it was scaled down, if it was.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[new(default)]
    pub original_dimensions: Option<Dimensions>,
}

/// A size in pixels.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, new)]
#[non_exhaustive]
pub struct Dimensions {
    /// From left to right.
    pub width: u32,
    /// From top to bottom.
    pub height: u32,
}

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
