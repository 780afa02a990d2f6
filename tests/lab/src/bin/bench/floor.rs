//! The floor: a process that makes troupe's requests, reads and syncs with no harness around them.
//!
//! It has no sandbox, events, validation or compression, and looks at a reply only for its call's id.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use troupe_lab::{Provider, World};

use crate::compared::{ONE_SHOT_RUNS, SWARM_STEPS, one_shot_task};
use crate::subject::{Cost, Subject, reader};
use crate::{Figures, percentile};

/// Makes this program the bare loop. It names the file that holds the [`Job`].
pub(crate) const JOB_VARIABLE: &str = "TROUPE_BENCH_FLOOR";

#[derive(Serialize, Deserialize)]
struct Job {
    address: String,
    /// troupe's own request body, up to where its messages begin.
    prefix: String,
    task: String,
    sessions: usize,
    /// Answer calls by running a command, not by reading a file.
    shell: bool,
}

pub(crate) fn measure(troupe: &Subject, sessions: usize, steps: usize) -> Result<Figures> {
    let provider = Provider::start();
    let world = troupe.world(&provider, steps.max(SWARM_STEPS));
    world.headless(["hello"]).success();
    let mut body = provider.last_request().json();
    body.as_object_mut().context("a request is an object")?.remove("messages");
    provider.forget_requests();
    let prefix = format!("{},\"messages\":[", body.to_string().strip_suffix('}').unwrap_or_default());
    let address = provider.url().replace("http://", "");
    let job = |task, sessions, shell| Job { address: address.clone(), prefix: prefix.clone(), task, sessions, shell };

    let shots =
        (0..ONE_SHOT_RUNS).map(|_| Ok(run(&world, &job(one_shot_task(), 1, true))?.0)).collect::<Result<_>>()?;
    let swarm = run(&world, &job(reader("swarm", SWARM_STEPS - 1), sessions, false))?.1;
    let long = run(&world, &job(reader("long", steps), 1, false))?.1;
    ensure!(
        provider.attempts("swarm", SWARM_STEPS - 1) == sessions && provider.attempts("long", steps) == 1,
        "steps were missed"
    );
    Ok(vec![
        ("one-shot wall, ms", percentile(shots, 0.5)),
        ("swarm CPU a step, ms", swarm / (sessions * SWARM_STEPS) as f64),
        ("long CPU a step, ms", long / steps as f64),
    ])
}

/// Gives the wall time and the CPU time, in milliseconds.
fn run(world: &World, job: &Job) -> Result<(f64, f64)> {
    let file = world.write("job.json", serde_json::to_vec(job)?);
    let started = Instant::now();
    let output = world.program(std::env::current_exe()?).env(JOB_VARIABLE, file).output()?;
    ensure!(output.status.success(), "the bare loop failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok((started.elapsed().as_secs_f64() * 1e3, String::from_utf8(output.stdout)?.trim().parse()?))
}

pub(crate) fn serve(job: &OsStr) -> Result<()> {
    let job: &Job = &serde_json::from_slice(&std::fs::read(job)?)?;
    std::thread::scope(|scope| {
        let sessions: Vec<_> = (0..job.sessions).map(|n| scope.spawn(move || converse(job, n))).collect();
        sessions.into_iter().try_for_each(|session| session.join().map_err(|_| anyhow!("a session panicked"))?)
    })?;
    println!("{}", Cost::of(std::process::id())?.cpu_ms);
    Ok(())
}

fn converse(job: &Job, session: usize) -> Result<()> {
    let mut log = File::create(format!("floor-{session}.log"))?;
    let mut socket = BufReader::new(TcpStream::connect(&job.address)?);
    socket.get_ref().set_nodelay(true)?;
    let mut new = json!({"role": "user", "content": job.task}).to_string();
    let mut body = job.prefix.clone();
    for step in 0.. {
        log.write_all(new.as_bytes())?;
        log.sync_data()?;
        body.push_str(&new);
        let reply = post(&mut socket, &body)?;
        log.write_all(reply.as_bytes())?;
        let Some(start) = reply.lines().find(|line| line.contains("content_block_start") && line.contains("tool_use"))
        else {
            break;
        };
        let call = serde_json::from_str::<Value>(start.trim_start_matches("data: "))?["content_block"].take();
        let result = if job.shell {
            log.sync_data()?;
            String::from_utf8(Command::new("bash").args(["-c", "echo $((40 + 2))"]).output()?.stdout)?
        } else {
            std::fs::read_to_string(format!("{step}.txt"))?
        };
        let answer =
            json!({"role": "user", "content": [{"type": "tool_result", "tool_use_id": call["id"], "content": result}]});
        new = format!(",{},{answer}", json!({"role": "assistant", "content": [call]}));
    }
    Ok(log.sync_data()?)
}

/// Sends `body` with its closing brackets, and gives the whole chunked response.
fn post(socket: &mut BufReader<TcpStream>, body: &str) -> Result<String> {
    let head = format!("POST /v1/messages HTTP/1.1\r\ncontent-length: {}\r\n\r\n", body.len() + 2);
    socket.get_mut().write_all([&head, body, "]}"].concat().as_bytes())?;
    let (mut line, mut reply) = (String::new(), String::new());
    while !line.ends_with("\r\n\r\n") {
        ensure!(socket.read_line(&mut line)? > 0, "the provider hung up");
    }
    ensure!(line.starts_with("HTTP/1.1 200"), "the provider refused: {line}");
    loop {
        line.clear();
        socket.read_line(&mut line)?;
        let size = u64::from_str_radix(line.trim(), 16)?;
        socket.take(size + 2).read_to_string(&mut reply)?;
        if size == 0 {
            return Ok(reply);
        }
    }
}
