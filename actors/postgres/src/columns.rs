//! Ids, paths and headers as the tables hold them.

use std::path::{Path, PathBuf};

use troupe_messages::ids::SessionId;
use troupe_messages::log::Header;
use troupe_messages::session::SessionError;

use crate::database::Statement;

/// What the server hashes to find a session.
pub(crate) fn key(id: &SessionId) -> &[u8] {
    id.as_str().as_bytes()
}

/// The same for a workspace. Paths that compare equal give the same bytes.
pub(crate) fn workspace(cwd: &Path) -> Vec<u8> {
    cwd.components().collect::<PathBuf>().into_os_string().into_encoded_bytes()
}

pub(crate) struct EncodedHeader {
    header: Header,
    json: String,
}

impl EncodedHeader {
    pub(crate) fn new(header: &Header) -> Result<Self, SessionError> {
        Ok(Self { json: serde_json::to_string(header).map_err(invalid)?, header: header.clone() })
    }

    /// Binds four parameters: the id, the owner, the workspace and the header.
    pub(crate) fn bind(&self, statement: Statement) -> Statement {
        let Self { header, json } = self;
        statement.bind(key(&header.id)).bind(header.owner().map(key)).bind(workspace(&header.cwd)).bind(json)
    }
}

pub(crate) fn invalid(error: serde_json::Error) -> SessionError {
    SessionError::Invalid(error.to_string())
}
