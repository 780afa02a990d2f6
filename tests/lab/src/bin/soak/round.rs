//! Sees one job through as many processes as it takes.

use std::fs::File;
use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};
use troupe_lab::{Process, Provider, Signal, World};

use crate::audit::{Audit, Harm, Tally};
use crate::{Options, job, orphans};

/// Then the job is left to finish, in case the delays are too short for any progress.
const MOST_KILLS: usize = 40;

pub(crate) struct Round {
    world: World,
    provider: Provider,
    random: fastrand::Rng,
    discard: bool,
    /// The prompts that no process has acknowledged, by the id of their request. Only these are sent again.
    unacknowledged: Vec<(u64, String)>,
}

impl Round {
    pub(crate) fn new(options: &Options, random: &mut fastrand::Rng) -> Self {
        let provider = Provider::start();
        provider.forget_requests();
        provider.respond_with(job::complete_goal);
        let mut world = World::new(&options.troupe, &provider);
        world.set_env("TROUPE_PERMISSION_MODE", if random.bool() { "workspace-write" } else { "danger-full-access" });
        world.write(job::EFFECTS, "");
        Self {
            world,
            provider,
            random: random.fork(),
            discard: options.discard,
            unacknowledged: (1..).zip(job::prompts()).collect(),
        }
    }

    /// Kills up to `kills` processes, each within `longest_life` of its start.
    pub(crate) fn run(mut self, kills: usize, longest_life: Duration, tally: &mut Tally) -> Result<()> {
        let (harms, mut audit) = (tally.harms.len(), Audit::new(tally));
        for life in 0.. {
            let process = self.start()?;
            let output = if life < kills.min(MOST_KILLS) {
                std::thread::sleep(longest_life.mul_f64(self.random.f64()));
                process.kill()
            } else {
                process.wait()
            };
            let frames = output.stdout.lines().filter(|line| line.contains("\"messageId\""));
            for frame in frames.filter_map(|line| serde_json::from_str::<Value>(line).ok()) {
                self.unacknowledged.retain(|(id, _)| frame["id"] != *id || frame["result"].is_null());
            }
            for orphan in orphans::end_survivors(&self.world.workspace())? {
                audit.found(Harm::Orphan, format!("`{orphan}` outlived the harness"));
            }
            self.provider.wait_hung_up();
            match output.code {
                0 => break,
                code if code == -Signal::KILL.as_raw() => audit.after_kill(&self.world, &self.provider),
                code => {
                    audit.found(Harm::Loss, format!("the harness exited with {code}: {}", output.stderr));
                    break;
                }
            }
        }
        audit.at_end(&self.world, &self.provider);
        if tally.harms.len() > harms && !self.discard {
            eprintln!("that job's files are kept in {}", self.world.root().display());
            std::mem::forget(self.world);
        }
        Ok(())
    }

    /// Starts `troupe resume`, or a server that has to find the unfinished work by itself.
    fn start(&mut self) -> Result<Process> {
        if self.unacknowledged.is_empty() && self.random.bool() {
            return Ok(self.world.spawn(["resume", job::SESSION]));
        }
        let request = |id, method, params| json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params});
        let start = json!({
            "cwd": self.world.workspace(),
            "provider": "deepseek-official",
            "model": "deepseek-flash",
            "continueUnfinished": "workspace",
        });
        let mut requests = vec![request(100, "initialize", start)];
        if !self.unacknowledged.is_empty() {
            // It fails if there is no session yet, and then the prompt makes one.
            requests.push(request(101, "session/resume", json!({"sessionId": job::SESSION, "continue": true})));
        }
        for (id, text) in &self.unacknowledged {
            let blocks = json!([{"type": "text", "text": text}]);
            let prompt = json!({"sessionId": job::SESSION, "contentBlocks": blocks, "idempotencyKey": id.to_string()});
            requests.push(request(*id, "session/prompt", prompt));
        }
        // At the end of its input the server answers this, and exits.
        requests.push(request(102, "session/wait", json!({"sessionId": job::SESSION})));
        let lines: String = requests.iter().map(|request| format!("{request}\n")).collect();
        let input = File::open(self.world.write(self.world.root().join("requests"), lines))?;
        Ok(Process::spawn(self.world.profile("sdk").stdin(input)))
    }
}
