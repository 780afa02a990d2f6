//! Servers, and a schema on one for each test.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use serde_json::{Value, json};
use tempfile::TempDir;
use troupe_conformance::{Place, Rig};
use troupe_messages::host::Host;

pub(crate) struct Server {
    pub(crate) folder: PathBuf,
    own: Option<TempDir>,
}

impl Server {
    /// Runs a command of the `server` script, and gives what it printed.
    pub(crate) fn run(&self, command: &str, arguments: &[&str]) -> String {
        let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("server");
        let output = Command::new(script).arg(command).arg(&self.folder).args(arguments).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    }

    /// Its `port` or `password`.
    pub(crate) fn fact(&self, name: &str) -> String {
        fs::read_to_string(self.folder.join(name)).unwrap().trim().to_owned()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if self.own.is_some() {
            self.run("crash", &[]);
        }
    }
}

#[derive(Clone)]
pub(crate) struct Schema {
    pub(crate) server: Arc<Server>,
    pub(crate) name: String,
    pub(crate) url: String,
    pub(crate) config: Value,
}

impl Schema {
    /// On the server that `run` has started.
    pub(crate) fn shared() -> Self {
        let folder = std::env::var_os("TROUPE_TEST_SERVER").expect("tests/postgres/run sets it");
        Self::on(Server { folder: folder.into(), own: None })
    }

    /// On a server of its own, which the test may stop.
    pub(crate) fn apart() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let server = Server { folder: folder.path().to_owned(), own: Some(folder) };
        server.run("start", &[]);
        Self::on(server)
    }

    fn on(server: Server) -> Self {
        let name = format!("test_{}", uuid::Uuid::new_v4().simple());
        let url = format!("postgres://troupe:{}@127.0.0.1:{}/troupe", server.fact("password"), server.fact("port"));
        Self { server: Arc::new(server), config: json!({"schema": name, "maxConnections": 2}), name, url }
    }

    pub(crate) fn at(&self, url: String) -> Self {
        Self { url, ..self.clone() }
    }

    /// Runs SQL as the superuser, and gives the bare rows.
    pub(crate) fn sql(&self, sql: &str) -> String {
        self.server.run("psql", &["-Atc", &format!("SET search_path = {}; {sql}", self.name)])
    }
}

impl Place for Schema {
    async fn boot(&self) -> Rig {
        let env = [("TROUPE_POSTGRES_URL".to_owned(), self.url.clone())].into();
        let row = troupe_postgres::plugins()[0].row(self.config.clone()).unwrap();
        Rig::boot(row, Host::new("/nowhere".into(), "/elsewhere".into(), "test".into(), env)).await
    }
}
