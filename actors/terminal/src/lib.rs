//! The interactive terminal: a conversation in the scrollback, with a line editor below it.

mod asks;
mod chat;
mod dialogs;
mod editor;
mod open;
mod screen;
mod style;
mod transcript;
mod tree;
mod tty;

use std::io::{self, IsTerminal, Write};
use std::sync::Arc;

use async_trait::async_trait;
use clap::Parser;
use futures::future::BoxFuture;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::watch;
use troupe_client::{Client, Stop, run_app, signalled};
use troupe_kernel::{Ctx, Definition, Fault, Plugin};
use troupe_messages::host::{App, Host};

use self::chat::{Chat, Inputs};
use self::editor::Editor;
use self::screen::Warnings;

const HISTORY_SIZE: u16 = 1000;
const NO_TERMINAL: &str = "a conversation needs a terminal for its input and output. In a script or a pipe, use \
                           `troupe headless \"the task\"`; `troupe --help` lists the rest";

/// The plugins of this family, for a profile's catalogue.
pub fn plugins() -> Vec<Definition> {
    vec![Definition::of::<Terminal>()]
}

/// Holds a conversation in the terminal.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Terminal {
    /// How many typed lines are kept in the file `history` of troupe's home; 0 keeps no file. Default: 1000.
    history_size: Option<u16>,
}

/// Talk with an agent in the current folder
#[derive(Parser)]
#[command(name = "troupe", no_binary_name = true)]
struct Arguments {
    /// Go on with a stored session: the newest of this folder, unless one is named
    #[arg(long, value_name = "ID")]
    resume: Option<Option<String>>,
    /// The agent preset of new sessions
    #[arg(long, value_name = "NAME", conflicts_with = "resume")]
    preset: Option<String>,
}

impl Plugin for Terminal {
    const NAME: &'static str = "terminal-ui";

    // It injects nothing, so that a conversation outlives the restart of any service.
    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let runner = Runner { ctx: ctx.clone(), config: self, warnings: watch::Sender::default() };
        Ok(ctx.provide::<dyn App>(Arc::new(runner))?)
    }
}

struct Runner {
    ctx: Ctx,
    config: Terminal,
    /// The editor sets it, for as long as it has the terminal.
    warnings: watch::Sender<Warnings>,
}

#[async_trait]
impl App for Runner {
    async fn run(&self, arguments: Vec<String>, signal: BoxFuture<'static, i32>) -> u8 {
        let history = self.config.history_size.unwrap_or(HISTORY_SIZE);
        let warnings = self.warnings.clone();
        run_app(&self.ctx, signal, move |ctx, stop| run(ctx, history, warnings, arguments, stop)).await
    }

    fn show_diagnostic(&self, text: &str) -> bool {
        self.warnings.borrow().take(text)
    }
}

async fn run(
    ctx: Ctx,
    history: u16,
    warnings: watch::Sender<Warnings>,
    arguments: Vec<String>,
    stop: Stop,
) -> Result<u8, Fault> {
    let arguments = match Arguments::try_parse_from(arguments) {
        Ok(arguments) => arguments,
        Err(error) if error.use_stderr() => {
            return Err(error.to_string().trim_start_matches("error: ").trim_end().into());
        }
        Err(help) => return Ok(write!(io::stdout(), "{help}").map(|()| 0)?),
    };
    let host = ctx.service::<Host>()?;
    if !io::stdin().is_terminal() || !io::stdout().is_terminal() || host.var("TERM") == Some("dumb") {
        return Err(NO_TERMINAL.into());
    }
    let client = Client::new(&ctx);
    let inputs = Inputs::listen(&ctx);
    // What can be refused is refused before the terminal is taken over.
    let opening = async {
        match arguments.resume {
            Some(id) => open::resume(&client, id).await,
            None => open::create(&client, arguments.preset).await,
        }
    };
    let root = tokio::select! {
        root = opening => root?,
        signal = stop.clone() => return Ok(signalled(signal)),
    };
    let editor = Editor::start(&host, history, warnings)?;
    Chat::new(client, editor, inputs, root).run(stop).await
}
