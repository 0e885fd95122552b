"""What is known of hosted services, from their own documentation and source. Data only.

`poolers.py` matches a connection against the endpoints, and `refusals.py` takes in the texts of failed
logins. docs/pgbouncer.rst describes each service for its users.
"""

from __future__ import annotations

from typing import NamedTuple

from .._config.options import Pooler


class Endpoint(NamedTuple):
    """A proxy that a service puts in front of its servers."""

    #: What messages call it.
    name: str
    #: A regular expression for the whole host name.
    host: str
    #: None for any.
    port: int | None
    #: The value of `pooler` to pass. None if each client has a session to itself.
    pooler: Pooler | None
    #: Whether it is certain to share sessions, so that pooler="session" would leak their state.
    always_shares: bool = False
    #: Where `pooler` is None: a query that is true only if the session is the client's own.
    evidence: bytes = b""


class Service(NamedTuple):
    name: str
    #: The first that matches counts.
    endpoints: tuple[Endpoint, ...] = ()
    #: A function that only its servers have, if its replicas read the primary's storage and can't diverge.
    shared_storage_function: str = ""
    # Regular expressions for the texts of failed logins, by their cause.
    bad_credentials: str = ""
    wants_tls: str = ""
    unknown_tenant: str = ""
    barred_address: str = ""
    temporary: str = ""


SERVICES = (
    Service(
        "Neon",
        endpoints=(
            Endpoint(
                "Neon's pooled endpoint",
                r"ep-[\w-]+-pooler\.(.+\.)?neon\.tech",
                None,
                "transaction",
                always_shares=True,
            ),
            # Its proxy invents a process id here too. A login can also name the pooled endpoint in `options`
            # or in the password, and Neon's PgBouncer then logs in to the server under its own name.
            Endpoint(
                "Neon's direct endpoint",
                r"ep-[\w-]+\.(.+\.)?neon\.tech",
                None,
                None,
                evidence=b"select pg_catalog.current_setting('neon.endpoint_id', true) <> '' "
                b"and reset_val <> 'pgbouncer' from pg_catalog.pg_settings where name = 'application_name'",
            ),
        ),
        wants_tls=r"connection is insecure",
        unknown_tenant=r"Endpoint ID is not specified",
        barred_address=r"This IP address .*is not allowed",
        temporary=r"Couldn't connect to compute node|Failed to acquire permit|Authentication timed out"
        r"|Control plane request failed",
    ),
    Service(
        "Supabase",
        endpoints=(
            Endpoint("Supabase's session pooler", r".+\.pooler\.supabase\.com", 5432, "session"),
            Endpoint(
                "Supabase's transaction pooler",
                r".+\.pooler\.supabase\.com|db\.\w+\.supabase\.co",
                6543,
                "transaction",
                always_shares=True,
            ),
        ),
        unknown_tenant=r"Tenant or user not found|tenant/user .*not found",
        temporary=r"(?i:max client(s| connections) reached|connection to database not available"
        r"|new connections are temporarily blocked)",
    ),
    Service(
        "RDS Proxy",
        # It keeps a session for a client that sets anything on it, so pooler="session" is safe, and wasteful.
        endpoints=(
            Endpoint("RDS Proxy", r".+\.proxy-\w+\.[\w.-]+\.amazonaws\.com(\.cn)?", None, "transaction"),
        ),
        bad_credentials=r"password that was provided for the role .* is wrong"
        r"|has no credentials for the role",
        wants_tls=r"requires TLS connections|IAM is allowed only with SSL",
        temporary=r"too many competing requests|to (the )?proxy exceeded|Timed-out waiting to acquire",
    ),
    Service("Aurora", shared_storage_function="aurora_version"),
    Service(
        "Azure",
        # Its mode can be changed, and "transaction" is safe in each.
        endpoints=(
            Endpoint("Azure's PgBouncer", r".+\.postgres\.database\.azure\.com", 6432, "transaction"),
        ),
    ),
    Service(
        "PlanetScale",
        endpoints=(
            Endpoint("PlanetScale's PgBouncer", r".+\.psdb\.cloud", 6432, "transaction", always_shares=True),
        ),
    ),
)
