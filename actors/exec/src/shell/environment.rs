//! The variables that the harness gives to shell commands.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Fault, Plugin};
use troupe_messages::agent::Agent;
use troupe_messages::machine::Machine;
use troupe_messages::policy::Confinement;
use troupe_messages::subprocess::{Command, CommandEnv, ExtraEnv};

/// Tells commands where they run, and where their caches go.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase", default)]
pub(crate) struct ShellEnv {
    /// What commands see as `DSH_HOME`. Default: dsh's home if there is one, or else troupe's.
    dsh_home: Option<PathBuf>,
    /// Whether each project has package caches of its own in workspace-write. Default: true.
    private_caches: Option<bool>,
}

impl Plugin for ShellEnv {
    const NAME: &'static str = "shell-env";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        Ok(ctx.provide::<dyn CommandEnv>(Arc::new(Variables { ctx: ctx.clone(), config: self }))?)
    }
}

struct Variables {
    ctx: Ctx,
    config: ShellEnv,
}

impl CommandEnv for Variables {
    fn admit(&self, variables: &BTreeMap<String, String>) -> BTreeMap<String, String> {
        let harmless = crate::process::inherited(variables, &[]);
        // The loader's variables would also reach the program that sets the sandbox up.
        let loads_code = |name: &str| name.starts_with("LD_") || name.starts_with("DYLD_") || name == "GCONV_PATH";
        let mut admitted = variables.clone();
        admitted.retain(|name, _| harmless.contains_key(name) && !loads_code(name));
        admitted
    }

    fn add_to(&self, mut command: Command, agent: &Agent, _: &Confinement) -> Command {
        for extra in agent.root().ctx().entries::<ExtraEnv>().iter() {
            for (name, value) in extra.variables.borrow().iter() {
                command.env.entry(name.clone()).or_insert_with(|| value.into());
            }
        }
        let Ok(machine) = Machine::of(&self.ctx) else { return command };
        let host = &machine.host;
        let dsh_home = self.config.dsh_home.as_ref().or(host.dsh_home.as_ref()).unwrap_or(&host.home);
        for (prefix, home) in [("DSH", dsh_home), ("TROUPE", &host.home)] {
            command = command
                .env(format!("{prefix}_HOME"), home)
                .env(format!("{prefix}_PROFILE"), &host.profile)
                .env(format!("{prefix}_PROFILE_DIR"), home.join("profiles").join(&host.profile))
                .env(format!("{prefix}_SESSION_ID"), agent.id().as_str())
                .env(format!("{prefix}_SHELL"), "1");
        }
        command
    }

    fn has_private_caches(&self) -> bool {
        self.config.private_caches != Some(false)
    }
}

/// A shell for `agent`, confined, that nothing will make wait for a person.
pub(super) fn bash(ctx: &Ctx, agent: &Agent, cwd: PathBuf, confinement: Confinement) -> Command {
    let mut command = Command::new("bash", cwd).unattended().with_private_directories();
    if let Ok(variables) = ctx.service::<dyn CommandEnv>() {
        command = variables.add_to(command, agent, &confinement);
    }
    command.confined(confinement)
}
