-- One row for each session. An id or a workspace may be any text of any length, which a text key
-- cannot hold, so they are found by their SHA-256.
CREATE TABLE sessions (
    log         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    key         bytea NOT NULL UNIQUE,
    owner       bytea,
    workspace   bytea NOT NULL,
    header      text NOT NULL, -- JSON
    title       text,          -- JSON
    unfinished  boolean NOT NULL DEFAULT false,
    -- Moves only with the title or `unfinished`, so that most appends change no index of this table.
    updated_at  timestamptz NOT NULL DEFAULT clock_timestamp(),
    next_seq    bigint NOT NULL DEFAULT 0,
    -- Rises with each new writer.
    epoch       bigint NOT NULL DEFAULT 1,
    -- The advisory lock that the writer's process holds for as long as it lives.
    holder      bigint,
    holder_name text,
    -- The holder that it was taken from, who may not open it again before another has.
    ousted      bigint,
    -- Chosen by the call that made or opened the session, which so knows its own work if it must ask again.
    claim       bigint
) WITH (fillfactor = 70);

CREATE INDEX sessions_newest ON sessions (updated_at) WHERE owner IS NULL;
CREATE INDEX sessions_unfinished ON sessions (updated_at) WHERE unfinished;
CREATE INDEX sessions_owned ON sessions (owner) WHERE owner IS NOT NULL;

-- Each event as a line of a log file has it. `jsonb` would reorder its keys, and refuse \u0000.
CREATE TABLE events (
    log   bigint NOT NULL,
    seq   bigint NOT NULL,
    type  text NOT NULL,
    event text NOT NULL,
    PRIMARY KEY (log, seq)
);

-- A session is the events of each `source` below `until`: its own, and for a fork its ancestors'.
CREATE TABLE parts (
    session bigint NOT NULL REFERENCES sessions ON DELETE CASCADE,
    source  bigint NOT NULL,
    until   bigint NOT NULL DEFAULT 9223372036854775807,
    PRIMARY KEY (session, source)
);

CREATE INDEX parts_source ON parts (source, until);

-- Logs that a removed session had parts of, until the events that no session needs are deleted.
CREATE TABLE unswept (source bigint NOT NULL);

CREATE TABLE attachments (
    id   text PRIMARY KEY,
    file bytea NOT NULL
);

-- What workers must agree on, such as a tree's spending. Any of them may change a note.
CREATE TABLE notes (
    session bigint REFERENCES sessions ON DELETE CASCADE,
    key     bytea PRIMARY KEY,
    version bigint NOT NULL,
    text    bytea NOT NULL,
    -- Chosen by the call that last changed it.
    claim   bigint NOT NULL
);

CREATE INDEX notes_session ON notes (session);
