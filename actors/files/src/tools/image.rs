//! `read_image`.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use troupe_messages::attachments::Attachments;
use troupe_messages::content::Block;
use troupe_messages::policy::Escalation;
use troupe_messages::tools::{Call, Effects, Output, Tool, ToolError};

use super::{Files, named};

#[derive(Deserialize, JsonSchema)]
struct Arguments {
    file_path: String,
}

pub(super) fn tool<C: Send + Sync + 'static>(files: Arc<Files<C>>) -> Tool {
    let description = "Look at a PNG, JPEG, WebP or GIF file. Large images are scaled down for you.";
    Tool::new("read_image", description, move |Arguments { file_path }, call| read(files.clone(), file_path, call))
        .effects(Effects::None)
        .parallel()
}

async fn read<C>(files: Arc<Files<C>>, path: String, call: Call) -> Result<Output, ToolError> {
    let attachments = files.ctx.await_service::<dyn Attachments>().await?;
    let access = files.access(&call, &Escalation::default()).await?;
    let file = files.fs.bytes(&access, named(&path)?, attachments.max_bytes()).await;
    let file = files.or_nearest(&access, path.as_ref(), file).await?;
    let about = |error: ToolError| ToolError::new(error.code, format!("cannot show \"{path}\": {}", error.message));
    let image = attachments.store(file).await.map_err(about)?;
    let scaled = image.original_dimensions.map(|was| format!(", scaled down from {}x{}", was.width, was.height));
    let mut output = Output::from(format!("{path}: {}x{}{}", image.width, image.height, scaled.unwrap_or_default()));
    output.content.push(Block::image(image));
    Ok(output)
}
