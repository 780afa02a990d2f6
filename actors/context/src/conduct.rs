//! How a careful engineer works, as a part of the system prompt.

use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Fault, Plugin};
use troupe_messages::prompt::Section;

const EDITING: &str = "Read a file before you change it. Keep to the project's conventions, and change no more than \
    the task needs. Leave the user's own uncommitted work as it is.";
const CHECKING: &str = "After a change, run the project's own tests and checks. Commit or push only when you are \
    asked to. Report what happened: say what failed, and what you did not check.";

/// Tells agents that can change a project how to go about it.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Conduct {}

impl Plugin for Conduct {
    const NAME: &'static str = "conduct";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        ctx.register(Section::new("conduct:editing", 50, EDITING).for_tool("edit"))?;
        Ok(ctx.register(Section::new("conduct:checking", 51, CHECKING).for_tool("bash"))?)
    }
}
