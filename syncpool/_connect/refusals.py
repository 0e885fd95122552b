"""What is known of the ways in which a login fails, by their text and by their SQLSTATE. Data only.

The texts of hosted services are kept in `hosting.py`, with all else that is known of each.
"""

from .hosting import SERVICES

CREDENTIALS = "the server rejected the credentials"
DATABASE = "the database does not exist"
WANTS_TLS = "the server takes only TLS connections, so set sslmode=require"
TLS = "TLS can't be set up as sslmode asks"
CLIENT_KEY = "the client's certificate or key can't be used"
WEAK_LOGIN = "the server's login falls short of channel_binding, require_auth or gssencmode"
STARTUP_OPTION = "the pooler refuses a startup option, so move it to `settings`"
OPTION = "a connection option is not valid"
SERVICE = "the service file can't be used"
TENANT = "the host can't tell which project is meant"
ADDRESS = "the server doesn't admit this client's address"
UNKNOWN = "the server refused the login"
#: Not a refusal: the server is restarting or full, or a proxy can't reach it.
TEMPORARY = ""

#: (cause, regular expression). The first that is found in the error counts.
TEXTS = (
    # PostgreSQL
    (CREDENTIALS, r"authentication failed(?! because of too many)|permission denied for database"),
    (CREDENTIALS, r'role ".*" (does not exist|is not permitted to log in)'),
    (CREDENTIALS, r"no pg_hba\.conf entry|pg_hba\.conf rejects"),
    (DATABASE, r'database ".*" does not exist'),
    (OPTION, r"unrecognized configuration parameter|invalid value for parameter"),
    # libpq
    (CREDENTIALS, r"no password supplied"),
    (TLS, r"server does not support SSL|certificate verify failed|does not match host name|weak sslmode"),
    (TLS, r"root certificate file"),
    (CLIENT_KEY, r"private key file|could not (open|read) certificate file"),
    (CLIENT_KEY, r"alert (unknown ca|bad certificate|certificate (expired|revoked|required|unknown))"),
    (WEAK_LOGIN, r"channel binding (is )?required|authentication method requirement"),
    (WEAK_LOGIN, r"GSSAPI encryption(, but it was)? required"),
    (WEAK_LOGIN, r"server did not request an SSL certificate|without a valid SSL certificate"),
    (OPTION, r"invalid \S+ value|invalid port number|invalid connection option|could not match \d+ "),
    (OPTION, r"definition of service .* not found"),
    (SERVICE, r'service file "'),
    # PgBouncer
    (CREDENTIALS, r"no such user"),
    (DATABASE, r"no such database"),
    (WANTS_TLS, r"SSL required"),
    (STARTUP_OPTION, r"unsupported startup parameter"),
    # Hosted services
    *(
        (cause, text)
        for service in SERVICES
        for cause, text in (
            (CREDENTIALS, service.bad_credentials),
            (WANTS_TLS, service.wants_tls),
            (TENANT, service.unknown_tenant),
            (ADDRESS, service.barred_address),
        )
        if text
    ),
    # PostgreSQL. Its SQLSTATE says the same, but costs a second login.
    (TEMPORARY, r"the database system is|(?i:too many (clients|connections))|connection slots are reserved"),
    # Proxies, whose SQLSTATE is much the same for every error. PgBouncer:
    (TEMPORARY, r"no more connections allowed|client connections exceeded|cannot connect|shutting down"),
    (TEMPORARY, r'server login has been failing|(query_wait|client_login)_timeout|database ".*" is disabled'),
    # Pgpool-II
    (
        TEMPORARY,
        r"not accepting any new connections|failed to create a backend|unable to get session context",
    ),
    # Hosted services
    *((TEMPORARY, service.temporary) for service in SERVICES if service.temporary),
)

#: (cause, start of the SQLSTATE), for a text that is not above. The first that fits counts.
SQLSTATES = (
    (CREDENTIALS, "28P01"),
    (DATABASE, "3D000"),
    (UNKNOWN, "08P01"),  # protocol_violation, which PgBouncer sends for everything
    (UNKNOWN, "08004"),  # the server rejected the connection
    (TEMPORARY, "08"),  # a proxy's own connection failed
    (TEMPORARY, "40"),  # a deadlock, or a conflict with recovery
    (TEMPORARY, "53"),  # out of connections, memory or disk
    (TEMPORARY, "55P03"),  # a lock timed out
    (TEMPORARY, "57"),  # starting up, shutting down or cancelled
    (TEMPORARY, "58"),  # an error of the operating system
    (UNKNOWN, ""),
)
