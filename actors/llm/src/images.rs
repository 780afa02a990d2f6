//! Fetches the images of a request as it is sent, so that no agent holds any between steps.

use troupe_kernel::Ctx;
use troupe_messages::attachments::{Attachments, TOO_MANY_IMAGES};
use troupe_messages::llm::{Failure, Purpose, Request};

/// Within what hosted providers take in one request, once in base64.
const MOST_IMAGES: usize = 100;
const MOST_BYTES: u64 = 20 << 20;

/// Fills in [`Request::images`]. One that cannot be read is left out, and the wire says so in its place.
pub(crate) async fn attach(ctx: &Ctx, request: &mut Request) -> Result<(), Failure> {
    let logged = request.agent.as_ref().filter(|_| request.purpose == Purpose::Step);
    if logged.is_some_and(|agent| agent.session().state().text_only) {
        return Ok(());
    }
    let images: Vec<_> = request.history.iter().flat_map(|node| node.message.images()).collect();
    if images.is_empty() {
        return Ok(());
    }
    if images.len() > MOST_IMAGES || images.iter().map(|image| image.bytes).fold(0, u64::saturating_add) > MOST_BYTES {
        let message = format!("a request holds at most {MOST_IMAGES} images, of {} MiB in all", MOST_BYTES >> 20);
        return Err(Failure::new(TOO_MANY_IMAGES, message));
    }
    // Without that row no image can be read, and the session must still go on.
    let Ok(attachments) = ctx.await_service::<dyn Attachments>().await else { return Ok(()) };
    for image in images {
        match attachments.load(image).await {
            Ok(data) => drop(request.images.insert(image.attachment_id.clone(), data)),
            Err(error) => tracing::warn!("cannot read the image {:?}: {error}", image.attachment_id),
        }
    }
    Ok(())
}
