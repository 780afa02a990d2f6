//! Standard input and output, as lines.

use std::io::{self, BufRead, BufReader, Read};

use agent_client_protocol::Lines;
use futures::{Sink, Stream};
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc;
use troupe_text::saved;

const LINE_LIMIT: u64 = 32 << 20;

pub(super) fn standard_streams()
-> io::Result<Lines<impl Sink<String, Error = io::Error> + Send, impl Stream<Item = io::Result<String>> + Send>> {
    let (lines, mut incoming) = mpsc::channel(1);
    // A read of standard input cannot be cancelled. On the runtime's own pool it would hold up the exit.
    std::thread::Builder::new().name("acp-input".into()).spawn(move || {
        let mut input = BufReader::new(io::stdin());
        while let Some(line) = next_line(&mut input).transpose() {
            let broken = line.is_err();
            if lines.blocking_send(line).is_err() || broken {
                break;
            }
        }
    })?;
    let outgoing = futures::sink::unfold(tokio::io::stdout(), async |mut output, line: String| {
        output.write_all((line + "\n").as_bytes()).await?;
        output.flush().await.map(|()| output)
    });
    Ok(Lines::new(outgoing, futures::stream::poll_fn(move |task| incoming.poll_recv(task))))
}

/// The next line that is not blank.
fn next_line(input: &mut impl BufRead) -> io::Result<Option<String>> {
    loop {
        let mut line = String::new();
        match input.take(LINE_LIMIT + 1).read_line(&mut line)? as u64 {
            0 => return Ok(None),
            length if length > LINE_LIMIT => return Err(io::Error::other("a message is longer than 32 MiB")),
            _ if line.trim().is_empty() => {}
            // What is not text goes on as it is, to be answered with a parse error.
            _ => return Ok(Some(saved::text(line.as_bytes()).unwrap_or(&line).trim_end().to_owned())),
        }
    }
}
