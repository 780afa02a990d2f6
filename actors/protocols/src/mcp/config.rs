//! The settings of a server, from a row or from a `.mcp.json` file.

use std::collections::BTreeMap;
use std::num::{NonZeroU32, NonZeroU64};
use std::path::PathBuf;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use troupe_messages::host::Host;
use troupe_messages::mcp::{Server, Transport};

use crate::project;

/// All that makes one connection. Agents that ask for equal ones share it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Settings {
    pub(super) server: Server,
    /// Where a program starts.
    pub(super) cwd: PathBuf,
    /// The project that it comes with, which must be trusted at each start.
    pub(super) project: Option<PathBuf>,
    pub(super) timing: Timing,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Timing {
    pub(super) call: Duration,
    pub(super) startup_wait: Duration,
    pub(super) reconnect: Reconnect,
}

impl Timing {
    pub(super) fn new(call_ms: Option<NonZeroU64>, startup_wait_ms: Option<u32>, reconnect: Reconnect) -> Self {
        Self {
            call: Duration::from_millis(call_ms.map_or(60_000, NonZeroU64::get)),
            startup_wait: Duration::from_millis(startup_wait_ms.unwrap_or(5000).into()),
            reconnect,
        }
    }
}

/// What happens when a connection is lost or cannot be made.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub(super) struct Reconnect {
    /// Whether to try again.
    enabled: bool,
    /// The first pause, which doubles with each failure. Default: 500.
    initial_delay_ms: u64,
    /// The longest pause, and how long a connection must last to end an outage. Default: 30000.
    max_delay_ms: u64,
    /// How often to try again in one outage. Default: 10.
    max_attempts: Option<NonZeroU32>,
}

impl Default for Reconnect {
    fn default() -> Self {
        Self { enabled: true, initial_delay_ms: 500, max_delay_ms: 30_000, max_attempts: None }
    }
}

impl Reconnect {
    pub(super) fn longest(&self) -> Duration {
        Duration::from_millis(self.max_delay_ms)
    }

    /// The pause after `earlier` failures and one more, or nothing if it is time to give up.
    pub(super) fn pause(&self, earlier: u32) -> Option<Duration> {
        let pause = Duration::from_millis(self.initial_delay_ms).saturating_mul(2_u32.saturating_pow(earlier));
        (self.enabled && earlier < self.max_attempts.map_or(10, NonZeroU32::get)).then(|| pause.min(self.longest()))
    }
}

/// One server in a file. Other clients keep keys of their own here, so unknown ones are let be.
#[derive(Deserialize)]
struct Listed {
    #[serde(rename = "type")]
    kind: Option<String>,
    command: Option<String>,
    #[serde(default)]
    args: Vec<Value>,
    #[serde(default)]
    env: BTreeMap<String, Value>,
    url: Option<String>,
    #[serde(default)]
    headers: BTreeMap<String, Value>,
    #[serde(default)]
    disabled: bool,
}

/// The servers in a file. One that is set wrongly is an error of its own, and spoils no other.
pub(super) fn parse(bytes: &[u8], host: &Host) -> Vec<Result<Server, String>> {
    let servers = match project::object(bytes) {
        Err(why) => return vec![Err(why)],
        Ok(file) if file.is_empty() => return Vec::new(),
        Ok(mut file) => file.remove("mcpServers"),
    };
    let Some(Value::Object(servers)) = servers else {
        return vec![Err("it needs an object `mcpServers`, with the servers by name".to_owned())];
    };
    let server = |(name, listed): (String, Value)| {
        let transport = transport(listed, host).map_err(|why| format!("server `{name}`: {why}"));
        Some(transport.transpose()?.map(|transport| Server::new(name, transport)))
    };
    servers.into_iter().filter_map(server).collect()
}

fn transport(listed: Value, host: &Host) -> Result<Option<Transport>, String> {
    // The decoder's own message would quote the value, which may be a key.
    let shape = "`command` and `url` must be text, `args` a list, and `env` and `headers` objects";
    let listed: Listed = serde_json::from_value(listed).map_err(|_| shape)?;
    if listed.disabled {
        return Ok(None);
    }
    let text = |value: Value| value.as_str().map_or_else(|| Ok(value.to_string()), |text| expand(text, host));
    let texts = |values: BTreeMap<String, Value>| -> Result<BTreeMap<_, _>, String> {
        values.into_iter().map(|(name, value)| Ok((name, text(value)?))).collect()
    };
    Ok(Some(match (listed.kind.map(|kind| kind.to_lowercase()).as_deref(), listed.command, listed.url) {
        (None | Some("stdio"), Some(command), _) => Transport::Stdio {
            command: expand(&command, host)?.into(),
            args: listed.args.into_iter().map(text).collect::<Result<_, _>>()?,
            env: texts(listed.env)?,
        },
        (None | Some("http" | "streamable-http" | "streamablehttp"), _, Some(url)) => {
            Transport::Http { url: expand(&url, host)?, headers: texts(listed.headers)? }
        }
        (Some("sse"), ..) => return Err("the old `sse` transport is not supported; use its `http` address".into()),
        _ => return Err("it needs a `command` (type `stdio`) or a `url` (type `http`)".into()),
    }))
}

/// Fills in `${NAME}` and `${NAME:-default}`.
fn expand(mut text: &str, host: &Host) -> Result<String, String> {
    let mut expanded = String::new();
    while let Some((before, rest)) = text.split_once("${")
        && let Some((inside, after)) = rest.split_once('}')
    {
        let value = match inside.split_once(":-") {
            Some((name, default)) => host.var(name).unwrap_or(default),
            None => host.env.get(inside).ok_or_else(|| format!("the variable {inside} is not set"))?,
        };
        expanded.extend([before, value]);
        text = after;
    }
    Ok(expanded + text)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(text: &str) -> Vec<Result<Server, String>> {
        let host = Host::new("/home".into(), "/".into(), String::new(), [("TOKEN".into(), "${t}".into())].into());
        parse(text.as_bytes(), &host)
    }

    #[test]
    fn variables_are_filled_in_once_and_a_bad_server_spoils_no_other() {
        let servers = parsed(
            "\u{feff}{\"mcpServers\": {\r\n
            \"a\": {\"command\": \"${BIN:-npx}\", \"args\": [\"--port\", 80], \"env\": {\"T\": \"x${TOKEN}\"}, \"note\": 1},
            \"b\": {\"url\": \"http://localhost/${MISSING}\"},
            \"c\": {\"command\": \"x\", \"disabled\": true},
            \"d\": {\"command\": \"x\", \"env\": \"KEY=secret\"}}}",
        );

        let (args, env) = (vec!["--port".into(), "80".into()], [("T".into(), "x${t}".into())].into());
        assert!(servers[0] == Ok(Server::new("a", Transport::Stdio { command: "npx".into(), args, env })));
        let errors: Vec<_> = servers.into_iter().filter_map(Result::err).collect();
        assert_eq!((errors.len(), &*errors[0]), (2, "server `b`: the variable MISSING is not set"));
        assert!(!errors[1].contains("secret"));
    }

    #[test]
    fn an_empty_file_has_no_servers_and_another_layout_is_named() {
        assert!(parsed(" \r\n").is_empty());
        assert!(matches!(&parsed(r#"{"servers": {}}"#)[..], [Err(why)] if why.contains("mcpServers")));
    }

    #[test]
    fn pauses_double_up_to_a_ceiling_and_then_end() {
        let pauses: Vec<_> = (0..).map_while(|earlier| Reconnect::default().pause(earlier)).collect();
        let seconds: Vec<_> = pauses.iter().map(Duration::as_secs).collect();
        assert_eq!(seconds, [0, 1, 2, 4, 8, 16, 30, 30, 30, 30]);
    }
}
