//! The interactive terminal: a conversation in the scrollback, with a line editor below it.

mod asks;
mod chat;
mod commands;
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
use troupe_kernel::{Ctx, Definition, Fault, Plugin};
use troupe_messages::frontend::{Stop, run_app, signalled};
use troupe_messages::host::{App, Host};

use self::chat::Chat;
use self::screen::Screen;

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
        Ok(ctx.provide::<dyn App>(Arc::new(Runner { ctx: ctx.clone(), config: self, screen: Arc::default() }))?)
    }
}

struct Runner {
    ctx: Ctx,
    config: Terminal,
    screen: Arc<Screen>,
}

#[async_trait]
impl App for Runner {
    async fn run(&self, arguments: Vec<String>, signal: BoxFuture<'static, i32>) -> u8 {
        let (config, screen) = (self.config.clone(), self.screen.clone());
        run_app(&self.ctx, signal, move |ctx, stop| run(ctx, config, screen, arguments, stop)).await
    }

    fn show_diagnostic(&self, text: &str) -> bool {
        self.screen.warn(text)
    }
}

async fn run(ctx: Ctx, config: Terminal, screen: Arc<Screen>, arguments: Vec<String>, stop: Stop) -> Result<u8, Fault> {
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
    let opening = tokio::select! {
        opening = open::choose(&ctx, &arguments) => opening?,
        signal = stop.clone() => return Ok(signalled(signal)),
    };
    Chat::hold(ctx, screen, opening, config.history_size.unwrap_or(1000), stop).await
}
