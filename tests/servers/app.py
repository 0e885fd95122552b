"""The application that every server runs. It has no hook of any kind, and uses its pool at import."""

import json
import os

import syncpool

pool = getattr(syncpool, os.environ["POOL_CLASS"])(
    os.environ["DATABASE_URL"],
    max_size=3,
    timeout=30,
    leak_threshold=None,
    settings={"statement_timeout": "30s", "idle_in_transaction_session_timeout": "30s"},
)
SESSION = "(select pid || ' ' || backend_start from pg_stat_activity where pid = pg_backend_pid())"
AT_IMPORT = [os.getpid(), pool.query(f"select {SESSION}")[0][0]]


def record(number):
    """Write `number` down, and leave a setting behind for the next borrower to find."""

    def write(conn):
        found, session = conn.execute(f"select current_setting('app.number', true), {SESSION}").fetchone()
        conn.execute("select set_config('app.number', %s, false)", [str(number)])
        conn.execute("insert into t (id) values (%s)", [number])
        (echo,) = conn.execute("select current_setting('app.number')::int").fetchone()
        return {"echo": echo, "found": found, "session": session, "pid": os.getpid(), "import": AT_IMPORT}

    try:
        return pool.run(write, attempts=5)
    except syncpool.CommitOutcomeUnknown:
        return None


def application(environ, start_response):
    if environ["PATH_INFO"] == "/gate":
        answer = pool.query("select 'through' from pg_advisory_xact_lock_shared(1)")[0][0]
    else:
        answer = record(int(environ["PATH_INFO"][1:]))
    body = json.dumps(answer).encode()
    start_response("200 OK", [("Content-Type", "application/json"), ("Content-Length", str(len(body)))])
    return [body]
