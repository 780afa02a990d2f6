//! Why a statement failed, and whether to try it again.

use std::io::ErrorKind;
use std::time::Duration;

/// It has no source, since sqlx's errors already repeat theirs.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error("{}", explain(.0))]
    Sql(sqlx::Error),
    #[error("no answer in {} s", .0.as_secs())]
    TimedOut(Duration),
    /// This troupe cannot work with this database.
    #[error("{0}")]
    Unusable(String),
}

impl From<sqlx::Error> for Failure {
    fn from(error: sqlx::Error) -> Self {
        Self::Sql(error)
    }
}

impl Failure {
    /// Whether it should pass with nobody's help, as a restart or a failover does.
    pub(crate) fn is_outage(&self) -> bool {
        match self {
            Self::TimedOut(_) => true,
            Self::Sql(sqlx::Error::Io(error)) => !is_about_certificates(error),
            // A lost connection, a deadlock, no resources, a shutdown, an I/O error, a standby, a busy lock.
            _ => self.has_code(&["08", "40", "53", "57", "58", "25006", "55P03"]),
        }
    }

    /// Whether the same data would fail again, whatever an operator mends meanwhile.
    pub(crate) fn is_permanent(&self) -> bool {
        // Bad data, a broken constraint, a limit of the server's.
        matches!(self, Self::Unusable(_) | Self::Sql(sqlx::Error::Encode(_))) || self.has_code(&["22", "23", "54"])
    }

    fn has_code(&self, starts: &[&str]) -> bool {
        let Self::Sql(sqlx::Error::Database(error)) = self else { return false };
        error.code().is_some_and(|code| starts.iter().any(|start| code.starts_with(start)))
    }
}

/// rustls reports a certificate that it rejects as invalid data.
fn is_about_certificates(error: &std::io::Error) -> bool {
    error.kind() == ErrorKind::InvalidData
}

fn explain(error: &sqlx::Error) -> String {
    match error {
        sqlx::Error::Database(error) => error.message().to_owned(),
        sqlx::Error::Io(error) if is_about_certificates(error) => {
            format!("{error}; the URL's host must be a name in the certificate, and `sslrootcert` name who signed it")
        }
        sqlx::Error::Io(error) if error.kind() == ErrorKind::UnexpectedEof => "the connection was closed".to_owned(),
        sqlx::Error::Io(error) => error.to_string(),
        other => other.to_string(),
    }
}
