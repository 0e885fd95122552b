"""Tells from the text of a failed login whether it is a refusal, and why. libpq gives it no SQLSTATE.

The texts of hosted services are kept in `hosting.py`, with all else that is known of each.
"""

import re

import psycopg

from ..errors import one_line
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

#: The server, a role, a database or a pooler has no slot left. In the same languages as below.
_FULL = (
    r"(?i:too many (clients|connections)|max client(s| connections) reached)|connection slots are reserved"
    r"|no more connections allowed|client connections exceeded|zu viele Verbindungen"
    r"|verbleibenden Verbindungen|demasiad.s (clientes|conexiones)|conexiones restantes"
    r"|trop de (clients|connexions)|connexions restants|tropp. (client|conness)|rimanenti slot"
    r"|(クライアント数|接続)が多すぎ|残りの接続スロット|ბევრი (კლიენტი|კავშირი)"
    r"|접속(자 )?수를 초과|남은 연결 슬롯|слишком много (клиентов|подключений)|оставшиеся слоты"
    r"|för många (klienter|uppkopplingar)|resterande anslutningsslottar"
    r"|багато (клієнтів|підключень)|слоти підключень|太多的客户|连接太多|已保留的连接"
)

#: (cause, regular expression). The first that is found in the error counts.
_TEXTS = (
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
    # PostgreSQL
    (TEMPORARY, _FULL),
    (TEMPORARY, r"the database system is"),
    (TEMPORARY, r"out of (shared )?memory|deadlock detected|(terminating connection|canceling \w+) due to"),
    (TEMPORARY, r"No space left on device|Too many open files"),
    # Its translations of a restart: de, es, fr, it, ja, ka, ko, ru, sv, uk and zh_CN.
    (TEMPORARY, r"das Datenbanksystem|el sistema de bases? de datos|le système de bases? de données"),
    (TEMPORARY, r"il (sistema di database|database (si sta|è in mod))|データベースシステムは"),
    (TEMPORARY, r"მონაცემთა ბაზის სისტემ|데이터베이스 시스템[이은]|система (баз данных|БД)"),
    (TEMPORARY, r"databassystemet|система бази даних|数据库系统"),
    # PgBouncer
    (TEMPORARY, r"cannot connect|shutting down"),
    (TEMPORARY, r'server login has been failing|(query_wait|client_login)_timeout|database ".*" is disabled'),
    # Pgpool-II
    (
        TEMPORARY,
        r"not accepting any new connections|failed to create a backend|unable to get session context",
    ),
    # Hosted services
    *((TEMPORARY, service.temporary) for service in SERVICES if service.temporary),
)

# In every language, libpq puts two spaces after the severity of a server's error, and in none of its own.
_SERVER_ERROR = re.compile(rb"\S:  .")


def is_out_of_slots(error: BaseException) -> bool:
    """Return whether a login failed because the server, which is up, allows no more connections."""
    return bool(re.search(_FULL, str(error)))


def limit_holder(error: str) -> str | None:
    """Return the role or database whose own limit such an error names, or None if it is the server's."""
    # Each address's part begins with the host, in quotes too. The server's words come last.
    part = next((part for part in error.split("; ") if re.search(_FULL, part)), "")
    quoted = re.search(r'["«»]\s*(.+?)\s*["«»](?!.*["«»])', part.split(" failed: ")[-1])
    # These two are named as the roles that may use the server's last slots.
    return quoted[1] if quoted and quoted[1] not in ("pg_use_reserved_connections", "rds_reserved") else None


def cause_of(error: psycopg.Error) -> str:
    """Return why a login was refused, or `TEMPORARY` if it wasn't.

    Any answer from the server that is not known counts as a refusal, since to repeat a wrong password could
    lock the account.
    """
    text = one_line(error)
    for cause, pattern in _TEXTS:
        if re.search(pattern, text):
            return cause
    has_answer = error.pgconn is not None and _SERVER_ERROR.search(error.pgconn.error_message)
    return UNKNOWN if has_answer else TEMPORARY
