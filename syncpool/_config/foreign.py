"""What other pools, drivers and frameworks call their options, and what does the same job here."""

from __future__ import annotations

import re
from typing import NamedTuple


class Equivalent(NamedTuple):
    #: One of our options. None if there is nothing to set.
    option: str | None
    #: For `settings` and `kwargs`, the key to set in them.
    key: str | None = None

    @property
    def advice(self) -> str:
        if self.option is None:
            return "Nothing takes its place."
        if self.option == "settings":
            return f"It is a server setting: pass settings={{{self.key!r}: ...}}."
        if self.key:
            return f"It is an argument of connect(): pass kwargs={{{self.key!r}: ...}}."
        if self.option == "pooler":
            return "Pass pooler='transaction', or pooler='session' if the pooler is in that mode."
        return f"The pool's option for that is {self.option!r}."


_SERVER_SETTINGS = (
    "default_transaction_isolation default_transaction_read_only idle_in_transaction_session_timeout "
    "idle_session_timeout lock_timeout timezone transaction_timeout work_mem"
)
# From SQLAlchemy, psycopg2, asyncpg, peewee, Prisma, pgx, node-postgres, JDBC, HikariCP, Npgsql and Rails.
_TABLE = {
    Equivalent("conninfo"): "dsn url creator database_url database_uri",
    Equivalent("kwargs"): "connect_args client_encoding",
    Equivalent("min_size"): "minconn min_connections pool_min_conns min_pool_size minimum_idle",
    Equivalent("max_size"): (
        "maxconn max_connections max_overflow pool pool_size connection_limit pool_max_conns max_pool_size "
        "maximum_pool_size"
    ),
    Equivalent("timeout"): "pool_timeout checkout_timeout",
    Equivalent("max_idle"): (
        "idle_timeout pool_max_conn_idle_time max_idle_connection_lifetime max_inactive_connection_lifetime"
    ),
    Equivalent("max_lifetime"): (
        "pool_recycle pool_max_conn_lifetime max_connection_lifetime conn_max_age stale_timeout"
    ),
    Equivalent("ping_after"): "pool_pre_ping pool_health_check_period conn_health_checks",
    Equivalent("reset_session"): "pool_reset_on_return",
    Equivalent("leak_threshold"): "leak_detection_threshold",
    Equivalent("pooler"): "pgbouncer pool_mode",
    Equivalent("replicas"): "replica_url replica_urls",
    Equivalent("replica_cookie"): "cookie read_your_writes",
    Equivalent("replica_fallback"): "fallback",
    Equivalent("kwargs", "dbname"): "database db",
    Equivalent("kwargs", "user"): "username user_id uid",
    Equivalent("kwargs", "password"): "pwd passwd pass",
    Equivalent("kwargs", "host"): "server hostname",
    Equivalent("kwargs", "sslmode"): "ssl ssl_mode sslaccept",
    Equivalent("kwargs", "connect_timeout"): "login_timeout connection_timeout",
    Equivalent("kwargs", "target_session_attrs"): "target_server_type",
    Equivalent("kwargs", "prepare_threshold"): (
        "prepare_threshold prepared_statements statement_cache_size prepared_statement_cache_size "
        "statement_cache_capacity default_query_exec_mode"
    ),
    Equivalent("settings", "search_path"): "search_path schema current_schema",
    Equivalent(
        "settings", "statement_timeout"
    ): "statement_timeout command_timeout query_timeout socket_timeout",
    **{Equivalent("settings", name): name for name in _SERVER_SETTINGS.split()},
    Equivalent(None): "supa pooling reconnect",
}


def _plain(name: str) -> str:
    return re.sub("[-_ ]", "", name).lower()


_BY_NAME = {_plain(name): ours for ours, names in _TABLE.items() for name in names.split()}


def equivalent(name: str) -> Equivalent | None:
    """Return what does the job of `name`, which may be in snake case, camel case or capitals."""
    return _BY_NAME.get(_plain(name))
