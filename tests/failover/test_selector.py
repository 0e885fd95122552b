"""Whatever is listed and seen, the choice never goes back in time, and doesn't change without a cause."""

from hypothesis import given
from hypothesis import strategies as st

from syncpool._connect.addresses import Address
from syncpool._connect.server import Identity
from syncpool._failover.selector import Primary, PrimarySelector

addresses = st.sampled_from([Address("db", f"10.0.0.{n}", "5432") for n in range(4)])
refusals = st.sampled_from(["", "", "is a standby"])
identities = st.builds(Identity, refusals, st.sampled_from("ab"), st.integers(1, 2), st.integers(1, 3))
rounds = st.tuples(st.lists(addresses, unique=True), st.dictionaries(addresses, identities), st.booleans())


@given(st.lists(rounds, max_size=12))
def test_choice_is_writable_never_older_and_steady(history):
    selector, followed = PrimarySelector({}), {}
    for listed, seen, lost in history:
        if lost:
            selector.suspect("stopped answering")
        chosen = selector.choose(listed, seen)
        if chosen not in seen:
            continue
        server = seen[chosen]
        assert not server.refusal
        assert server.timeline >= followed.get(server.cluster, 0)
        writable = [seen[address] for address in listed if address in seen and not seen[address].refusal]
        assert all(rival.timeline <= server.timeline for rival in writable if rival.cluster == server.cluster)
        followed[server.cluster] = server.timeline
        selector.follow(Primary(chosen, server, None), listed)
        assert selector.choose(listed[::-1], seen) == chosen
