//! Booting a profile and running its front end, or printing it instead.

use anyhow::{Context, anyhow};
use troupe::Troupe;
use troupe::messages::host::App;
use troupe_profiles::Profile;

use super::arguments::{self, Boot};
use super::{Launch, print};

pub(super) async fn run(boot: Boot, launch: &Launch) -> anyhow::Result<u8> {
    let profile = launch.flags.profile.as_deref().unwrap_or_default();
    if let Some(template) = &boot.from_default_profile
        && let Some(backup) = launch.environment.copy_profile(template, profile)?
    {
        tracing::warn!("the old files of `{profile}` are now in {}", backup.display());
    }
    match launch.environment.check_profile(profile, arguments::commands) {
        // It is no command, so that a profile may have the name.
        Err(_) if profile == "help" => return print(arguments::help(&boot.app_arguments)).map(|()| 0),
        checked => checked?,
    }
    if boot.dump_default_config {
        print(Profile::unpatched(profile, &launch.environment)?.dump())?;
    } else if boot.dump_config {
        print(launch.builder(profile).dump_config()?)?;
    } else if boot.dump_config_schema {
        print(format!("{:#}\n", launch.builder(profile).config_schema()?))?;
    } else {
        return run_app(launch, profile, boot.app_arguments).await;
    }
    Ok(0)
}

/// Boots `profile`, runs its front end with `arguments`, and shuts down.
pub(super) async fn run_app(launch: &Launch, profile: &str, arguments: Vec<String>) -> anyhow::Result<u8> {
    let troupe = launch.builder(profile).start().await?;
    let code = serve(launch, &troupe, arguments).await;
    troupe.shutdown().await;
    code
}

/// Runs the front end of a booted profile.
pub(super) async fn serve(launch: &Launch, troupe: &Troupe, arguments: Vec<String>) -> anyhow::Result<u8> {
    let app = troupe.ctx().service::<dyn App>().ok().with_context(|| {
        format!(
            "the profile `{}` has no front end; use `headless` or `sdk`, or list one among its bundles",
            troupe.host().profile
        )
    })?;
    super::process::offer_diagnostics(&app);
    tokio::select! {
        biased;
        status = troupe.ctx().cell().finished() => {
            Err(anyhow!("a plugin failed for good: {}", status.fault.as_deref().unwrap_or("no cause was given")))
        }
        code = app.run(arguments, launch.signal()?) => Ok(code),
        never = super::memory::return_freed(troupe.ctx()) => match never {},
    }
}
