//! The servers in a `.mcp.json`, as Claude Code, VS Code, Cursor and other clients write it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Map, Value};
use troupe_messages::host::Host;
use troupe_messages::mcp::{Server, Transport};

use crate::project;
use crate::settings::Variables;

pub(crate) const PROJECT_FILE: &str = ".mcp.json";
/// In troupe's home.
pub(super) const USER_FILE: &str = "mcp.json";
/// The keys under which a file lists its servers.
const WRAPPERS: [&str; 4] = ["mcpServers", "servers", "mcp_servers", "mcp"];
/// The keys that hold a server's address.
pub(crate) const ADDRESS_KEYS: [&str; 3] = ["url", "httpUrl", "serverUrl"];
/// The variables that stand for the project's folder.
pub(crate) const FOLDER_VARIABLES: [&str; 4] = ["workspaceFolder", "workspaceRoot", "CLAUDE_PROJECT_DIR", "PWD"];

/// One server. Other clients keep keys of their own here, so unknown ones are let be.
#[derive(Deserialize)]
struct Listed {
    command: Option<Program>,
    args: Option<Vec<Value>>,
    cwd: Option<String>,
    #[serde(alias = "environment")]
    env: Option<Map<String, Value>>,
    headers: Option<Map<String, Value>>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Program {
    Line(String),
    Words(Vec<String>),
}

/// What a file's paths and variables refer to.
pub(super) struct Context<'a> {
    pub(super) host: &'a Host,
    /// The project's folder.
    pub(super) folder: &'a Path,
    /// From Claude Code's settings. They come before troupe's environment.
    pub(super) variables: &'a Variables,
}

impl Context<'_> {
    /// The servers in a file, each with the folder that it starts in. One that is set wrongly spoils no other.
    pub(super) fn servers(&self, bytes: &[u8]) -> Vec<Result<(Server, PathBuf), String>> {
        let listed = match project::object(bytes).and_then(unwrapped) {
            Ok(listed) => listed,
            Err(why) => return vec![Err(why)],
        };
        let server = |(name, listed): (String, Value)| match self.server(&listed) {
            Ok((transport, cwd)) => Ok((Server::new(name, transport), cwd)),
            Err(why) => Err(format!("server `{name}`: {why}")),
        };
        listed.into_iter().filter(|(_, listed)| !is_disabled(listed)).map(server).collect()
    }

    fn server(&self, server: &Value) -> Result<(Transport, PathBuf), String> {
        // The decoder's own message would quote the value, which may be a key.
        let shape = "`command` and `cwd` must be text, `args` a list, and `env` and `headers` objects";
        let listed = Listed::deserialize(server).map_err(|_| shape)?;
        let cwd = self.folder.join(self.path(listed.cwd.as_deref().unwrap_or_default())?).components().collect();
        let first_text = |keys: &[&str]| keys.iter().find_map(|key| server[key].as_str());
        let kind =
            first_text(&["type", "transport", "transportType"]).map(|kind| kind.to_lowercase().replace(['-', '_'], ""));

        let transport = match (kind.as_deref(), listed.command, first_text(&ADDRESS_KEYS)) {
            (None | Some("stdio" | "local"), Some(program), _) => {
                let args = listed.args.unwrap_or_default();
                let words = words(program, !args.is_empty());
                let (command, first_args) = words.split_first().ok_or("its `command` is empty")?;
                let args = first_args.iter().map(|word| self.expand(word)).chain(args.iter().map(|arg| self.text(arg)));
                let command = self.path(command)?;
                let args = args.collect::<Result<_, _>>()?;
                Transport::Stdio { command, args, env: self.texts(listed.env)? }
            }
            (None | Some("http" | "streamablehttp" | "httpstream" | "remote"), _, Some(url)) => {
                Transport::Http { url: self.expand(url)?, headers: self.texts(listed.headers)? }
            }
            (Some("sse"), ..) => return Err("the old `sse` transport is not supported; use its `http` address".into()),
            _ => return Err("it needs a `command` (type `stdio`) or a `url` (type `http`)".into()),
        };
        Ok((transport, cwd))
    }

    fn path(&self, text: &str) -> Result<PathBuf, String> {
        let path = PathBuf::from(self.expand(text)?);
        if path.starts_with("~") { self.host.path(&path) } else { Ok(path) }
    }

    fn text(&self, value: &Value) -> Result<String, String> {
        value.as_str().map_or_else(|| Ok(value.to_string()), |text| self.expand(text))
    }

    fn texts(&self, values: Option<Map<String, Value>>) -> Result<BTreeMap<String, String>, String> {
        let set = values.into_iter().flatten().filter(|(_, value)| !value.is_null());
        set.map(|(name, value)| Ok((name, self.text(&value)?))).collect()
    }

    /// Fills in `${NAME}`, `${env:NAME}` and `${NAME:-default}`.
    fn expand(&self, mut text: &str) -> Result<String, String> {
        let mut expanded = String::new();
        while let Some((before, rest)) = text.split_once("${")
            && let Some((inside, after)) = rest.split_once('}')
        {
            let inside = inside.strip_prefix("env:").unwrap_or(inside);
            let value = match inside.split_once(":-") {
                Some((name, default)) => self.variable(name).filter(|value| !value.is_empty()).unwrap_or(default),
                None if inside.starts_with("input:") => {
                    return Err(format!("nobody is asked for ${{{inside}}}; use a variable, as in ${{API_KEY}}"));
                }
                None => self.variable(inside).ok_or_else(|| format!("the variable {inside} is not set"))?,
            };
            expanded.extend([before, value]);
            text = after;
        }
        Ok(expanded + text)
    }

    fn variable(&self, name: &str) -> Option<&str> {
        match name {
            _ if FOLDER_VARIABLES.contains(&name) => self.folder.to_str(),
            "workspaceFolderBasename" => self.folder.file_name()?.to_str(),
            "userHome" => self.host.var("HOME"),
            "pathSeparator" | "/" => Some("/"),
            _ => self.variables.get(name).or(self.host.env.get(name)).map(String::as_str),
        }
    }
}

/// The servers by name. A plugin's file has them at the top.
fn unwrapped(mut file: Map<String, Value>) -> Result<Map<String, Value>, String> {
    let is_server = |value: &Value| {
        ["command"].iter().chain(&ADDRESS_KEYS).any(|key| value[key].is_string() || value[key].is_array())
    };
    let wrapper =
        file.iter().find(|(key, value)| WRAPPERS.iter().any(|own| own.eq_ignore_ascii_case(key)) && !is_server(value));
    match wrapper {
        Some((_, Value::Object(inner))) if inner.len() == 1 && inner.contains_key("servers") => {
            unwrapped(inner.clone())
        }
        Some((_, Value::Object(servers))) => Ok(servers.clone()),
        None if file.is_empty() || file.values().any(is_server) => {
            file.retain(|_, value| value.is_object());
            Ok(file)
        }
        _ => Err("it needs an object `mcpServers`, with the servers by name".to_owned()),
    }
}

fn is_disabled(server: &Value) -> bool {
    let says = |key: &str, word: &str| server[key].to_string().trim_matches('"').eq_ignore_ascii_case(word);
    says("disabled", "true") || says("enabled", "false")
}

/// Cursor takes a whole command line for `command`. A path may have spaces too, so only a bare name is split off.
fn words(program: Program, has_args: bool) -> Vec<String> {
    match program {
        Program::Words(words) => words,
        Program::Line(line) => {
            let starts_with_name = line.split_whitespace().next().is_some_and(|first| !first.contains(['/', '$']));
            shlex::split(&line).filter(|_| starts_with_name && !has_args).unwrap_or_else(|| vec![line])
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each server as `name in folder: words variables`, or its error.
    fn read(text: &str) -> Vec<String> {
        let env = [("TOKEN", "${t}"), ("HOME", "/me"), ("PORT", "1")].map(|(name, value)| (name.into(), value.into()));
        let host = Host::new("/home".into(), "/".into(), String::new(), env.into());
        let context =
            Context { host: &host, folder: "/app".as_ref(), variables: &[("PORT".into(), "2".into())].into() };
        let describe = |(server, cwd): (Server, PathBuf)| match server.transport {
            Transport::Stdio { command, args, env } => {
                format!("{} in {}: {} {args:?} {env:?}", server.name, cwd.display(), command.display())
            }
            Transport::Http { url, headers } => format!("{}: {url} {headers:?}", server.name),
            _ => unreachable!("a file gives no other transport"),
        };
        context.servers(text.as_bytes()).into_iter().map(|server| server.map_or_else(|why| why, describe)).collect()
    }

    #[test]
    fn the_layouts_of_other_clients_give_the_same_server() {
        let server = r#"{"command": "npx", "args": ["-y", "a b"]}"#;
        for file in [
            format!("\u{feff}{{\r\n\"mcpServers\": {{\"s\": {server}}}}}"),
            format!(r#"{{"$schema": "https://x", "s": {server}}}"#),
            format!("// VS Code, café\n{{\"inputs\": [], \"servers\": {{/* one */ \"s\": {server},}},}}"),
            format!(r#"{{"mcp": {{"servers": {{"s": {server}}}}}}}"#),
            r#"{"mcp": {"s": {"type": "local", "command": ["npx", "-y", "a b"], "enabled": true}}}"#.to_owned(),
            r#"{"MCPServers": {"s": {"type": "STDIO", "command": "npx -y 'a b'", "env": null, "note": 1}}}"#.to_owned(),
        ] {
            assert_eq!(read(&file), [r#"s in /app: npx ["-y", "a b"] {}"#], "{file}");
        }
        for keys in [r#""type": "streamable_http", "url""#, r#""transport": "streamableHttp", "url""#, r#""httpUrl""#] {
            assert_eq!(read(&format!(r#"{{"s": {{{keys}: "http://x//y"}}}}"#)), ["s: http://x//y {}"]);
        }
    }

    #[test]
    fn variables_are_filled_in_once_and_a_bad_server_spoils_no_other() {
        let servers = read(
            r#"{"mcpServers": {
            "a": {"command": "${BIN:-npx}", "args": ["${PORT}", 80], "env": {"T": "x${env:TOKEN}"}, "cwd": "tools"},
            "b": {"url": "http://localhost/${MISSING}"},
            "c": {"command": "x", "disabled": true},
            "d": {"command": "x", "env": "KEY=secret"},
            "e": {"command": "~/my bin/x", "args": ["${workspaceFolder}/db"], "cwd": "${userHome}"},
            "f": {"url": "${input:address}"},
            "g": {"command": 1, "enabled": "false"}}}"#,
        );
        let expected = [
            r#"a in /app/tools: npx ["2", "80"] {"T": "x${t}"}"#,
            "server `b`: the variable MISSING is not set",
            "server `d`: `command` and `cwd` must be text, `args` a list, and `env` and `headers` objects",
            r#"e in /me: /me/my bin/x ["/app/db"] {}"#,
            "server `f`: nobody is asked for ${input:address}; use a variable, as in ${API_KEY}",
        ];
        assert_eq!(servers, expected);
    }

    #[test]
    fn an_empty_file_has_no_servers_and_another_layout_is_named() {
        assert!(read(" \r\n").is_empty() && read("// none yet").is_empty() && read(r#"{"servers": {}}"#).is_empty());
        for file in [r#"{"mcpServers": []}"#, r#"{"mcpServer": {"s": {"command": "x"}}}"#] {
            assert!(matches!(&read(file)[..], [why] if why.contains("needs an object `mcpServers`")), "{file}");
        }
    }
}
