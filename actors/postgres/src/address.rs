//! Where the database is. A URL may hold a password, so no message repeats any part of one that is wrong.

use sqlx::ConnectOptions;
use sqlx::postgres::PgConnectOptions;
use troupe_messages::host::Host;
use url::Url;

const EXAMPLE: &str = "postgres://user@host:5432/database";
/// sqlx would log any other with its value, and then ignore it, which a misspelt `sslmode` must not be.
const PARAMETERS: [&str; 12] = [
    "application_name",
    "dbname",
    "host",
    "hostaddr",
    "options",
    "password",
    "port",
    "sslcert",
    "sslkey",
    "sslmode",
    "sslrootcert",
    "user",
];

/// Reads the row's `url`, or else the environment's.
pub(crate) fn resolve(configured: Option<&str>, host: &Host) -> Result<PgConnectOptions, String> {
    let (text, name) = match (configured, host.setting("POSTGRES_URL")) {
        (Some(text), _) => (text, "`url`"),
        (None, Some(text)) => (text, "TROUPE_POSTGRES_URL"),
        (None, None) => return Err(format!("no database is named; set TROUPE_POSTGRES_URL, or `url`, like {EXAMPLE}")),
    };
    let url = parse(text).map_err(|why| format!("{name} {why}"))?;
    let has_password = url.password().is_some() || url.query_pairs().any(|(key, _)| key == "password");
    if has_password && configured.is_some() {
        return Err("`url` must not hold a password; put the whole URL in TROUPE_POSTGRES_URL, \
                    or the password in PGPASSWORD or ~/.pgpass"
            .into());
    }
    // At the first connection, a file that is missing would pass for a server that is down.
    for (key, path) in url.query_pairs().filter(|(key, _)| matches!(&**key, "sslrootcert" | "sslcert" | "sslkey")) {
        std::fs::File::open(&*path).map_err(|error| format!("the `{key}` of {name} cannot be read: {error}"))?;
    }
    let mut options = PgConnectOptions::from_url(&url).map_err(|_| {
        format!(
            "{name} has a wrong `port`, `hostaddr` or `sslmode`; \
             the modes are disable, prefer, require, verify-ca and verify-full"
        )
    })?;
    if let Some(password) = host.var("PGPASSWORD").filter(|_| !has_password) {
        options = options.password(password);
    }
    if options.get_application_name().is_none() {
        options = options.application_name("troupe");
    }
    Ok(options.disable_statement_logging())
}

fn parse(text: &str) -> Result<Url, String> {
    let url =
        Url::parse(text).ok().filter(|url| matches!(url.scheme(), "postgres" | "postgresql") && url.has_authority());
    // An `@` further on means that a `/`, `?` or `#` in the password has passed the rest off as something else.
    let url = url.filter(|url| !url[url::Position::BeforePath..].contains('@') && url.fragment().is_none());
    let url = url.ok_or_else(|| {
        format!("is not like {EXAMPLE}; within a name or a password, write `/ ? # @ %` as %2F %3F %23 %40 %25")
    })?;
    if url.query_pairs().any(|(key, _)| !PARAMETERS.contains(&&*key)) {
        return Err(format!("has a parameter that is none of {}", PARAMETERS.join(", ")));
    }
    Ok(url)
}

/// The database's place, fit for a message.
pub(crate) fn describe(options: &PgConnectOptions) -> String {
    let host = options.get_socket().map_or_else(|| options.get_host().to_owned(), |path| path.display().to_string());
    format!("{host}:{}/{}", options.get_port(), options.get_database().unwrap_or(options.get_username()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(url: &str) -> Host {
        Host::new("/home".into(), "/work".into(), "test".into(), [("TROUPE_POSTGRES_URL".into(), url.into())].into())
    }

    #[test]
    fn the_row_wins_over_the_environment_and_neither_is_described_with_its_password() {
        let host = host("postgresql://ada:hunter%2F2@db:6543/logs?sslmode=verify-full\r\n");
        assert_eq!(describe(&resolve(None, &host).unwrap()), "db:6543/logs");
        assert_eq!(describe(&resolve(Some("postgres:///logs?host=/run/pg&port=1"), &host).unwrap()), "/run/pg:1/logs");
    }

    #[test]
    fn a_wrong_url_is_refused_without_being_repeated() {
        for (url, hint) in [
            ("mysql://ada:hunter2@db/logs", "is not like"),
            ("host=db password=hunter2", "is not like"),
            ("postgres:ada:hunter2", "is not like"),
            ("postgres://ada:hunter2/x@db/logs", "%2F"),
            ("postgres://ada:12/hunter2@db/logs", "%2F"),
            ("postgres://ada:12?hunter2@db/logs", "%3F"),
            ("postgres://ada:12#hunter2@db/logs", "%23"),
            ("postgres://db/logs?pasword=hunter2", "none of"),
            ("postgres://db/logs?sslmode=hunter2", "verify-full"),
            ("postgres://ada:hunter2@db/logs?sslrootcert=/no/such.crt", "`sslrootcert` of TROUPE_POSTGRES_URL"),
            ("", "no database is named"),
        ] {
            let refusal = resolve(None, &host(url)).unwrap_err();
            assert!(refusal.contains(hint) && !refusal.contains("hunter2"), "{url}: {refusal}");
        }
    }

    #[test]
    fn a_password_in_the_row_is_refused() {
        for url in ["postgres://ada:hunter2@db/logs", "postgres://db/logs?password=hunter2"] {
            assert!(resolve(Some(url), &host("")).unwrap_err().starts_with("`url` must not hold a password"));
        }
    }
}
