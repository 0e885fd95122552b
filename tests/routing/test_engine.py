"""SQLAlchemy engines on a router."""

import pytest
import sqlalchemy as sa
from sqlalchemy import text
from sqlalchemy.orm import Session

import syncpool
from syncpool.sqlalchemy import create_engine

from ..helpers import in_thread, until
from .conftest import pause, reads_reach

READ = text("select count(*), pg_is_in_recovery() from t")


def test_replica_engine_reads_replicas_and_sees_its_scopes_writes(route, cluster):
    router = route(max_lag=600)
    primary, replica = create_engine(router), create_engine(router, replica=True)
    reads_reach(router, *cluster.standbys)
    for standby in cluster.standbys:
        standby.sql("select pg_wal_replay_pause()")
    with router.use_settings({"app.tenant": 7}):
        with Session(replica) as session:
            assert session.execute(READ).one() == (0, True)
            assert session.scalar(text("show app.tenant")) == "7"
        with Session(primary) as session, session.begin():
            session.execute(text("insert into t values (1)"))
        with Session(replica) as session:
            assert session.execute(READ).one() == (1, False)
            with pytest.raises(sa.exc.InternalError, match="read-only"):
                session.execute(text("insert into t values (2)"))
    with Session(replica) as session:
        assert session.execute(READ).one() == (0, True)


def test_a_session_that_is_open_on_a_replica_waits_for_a_later_write_or_raises(route, cluster):
    router = route(max_lag=600)
    primary, replica = create_engine(router), create_engine(router, replica=True)
    reads_reach(router, *cluster.standbys)

    def resume_once_asked():
        asked = "select 1 from pg_stat_activity where query like '%replay_lsn%' and state like '%transaction'"
        until(lambda: any(standby.sql(asked) for standby in cluster.standbys))
        for standby in cluster.standbys:
            standby.sql("select pg_wal_replay_resume()")

    for count, resumes in enumerate([True, False]):
        with router.use_settings({}), Session(replica) as session:
            until(lambda: all(each.sql(READ.text)[0][0] == count for each in cluster.standbys))  # noqa: B023
            assert session.execute(READ).one() == (count, True)
            for standby in cluster.standbys:
                pause(standby)
            with primary.begin() as conn:
                conn.execute(text("insert into t values (1)"))
            if resumes:
                done = in_thread(resume_once_asked)
                assert session.execute(READ).one() == (1, True)
                done()
                continue
            router.pool._handle.options.timeout = 0.05
            with pytest.raises((sa.exc.OperationalError, syncpool.NoReplica), match="lacks a write"):
                session.execute(READ)
