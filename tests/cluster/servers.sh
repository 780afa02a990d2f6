# shellcheck shell=bash
# Source this from the repository's root. It builds the binary, starts PostgreSQL and Temporal until the shell exits,
# and exports where they are.

TROUPE_CLUSTER=$(tests/postgres/binary)
TROUPE_TEST_SERVERS=$(mktemp -d)
chmod 755 "$TROUPE_TEST_SERVERS" # As root, PostgreSQL runs as another user.

stop_servers() {
    tests/cluster/temporal stop "$TROUPE_TEST_SERVERS/temporal"
    tests/postgres/server stop "$TROUPE_TEST_SERVERS/postgres"
    rm -rf "$TROUPE_TEST_SERVERS"
}
trap stop_servers EXIT

TROUPE_POSTGRES_URL=$(tests/postgres/server start "$TROUPE_TEST_SERVERS/postgres")
unset "${!TEMPORAL_@}"
TEMPORAL_ADDRESS=$(tests/cluster/temporal start "$TROUPE_TEST_SERVERS/temporal")
TEMPORAL_CONFIG_FILE=/dev/null
export TROUPE_CLUSTER TROUPE_TEST_SERVERS TROUPE_POSTGRES_URL TEMPORAL_ADDRESS TEMPORAL_CONFIG_FILE
