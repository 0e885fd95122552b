"""Which tests `make quick`, `make test-slow` and `make test-windows` run.

Names have no folder, so that a file can move.
"""

#: The core's files. They may import only what the `quick` extra of setup.cfg installs.
QUICK_FILES = {
    "test_interrupts",
    "test_checkout_deadline",
    "test_connector",
    "test_cursor",
    "test_release",
    "test_events",
    "test_health",
    "test_state",
    "test_label_limits",
    "test_leaks",
    "test_connection",
    "test_locks",
    "test_query",
    "test_queue_target",
    "test_options",
    "test_pool",
    "test_maintenance",
    "test_reset",
    "test_retry",
    "test_selection",
    "test_statements",
    "test_validation",
}

#: Files and tests that count as marked `slow`.
SLOW = {
    "test_drills",
    "test_shop",
    "test_interrupt_at_every_point_where_a_signal_handler_can_run",
    "test_ten_thousand_reads_in_another_process_see_their_writes",
    "test_thousand_clients_share_twenty_backends",
    "test_twenty_failovers_lose_and_double_no_row",
    # These need a network namespace, which not every machine grants.
    "test_borrowers_get_errors_when_packets_are_dropped",
    "test_primarys_packets_are_dropped",
}

#: What `make test-windows` runs in full, beside the quick tests.
PORTABLE_FILES = {"test_descriptors", "test_every_platform", "test_statement_deadline"}
WINDOWS_FILES = QUICK_FILES | PORTABLE_FILES

_SIGNAL = "sends a POSIX signal"
#: The tests of those files that can't run on Windows, each with the reason.
NOT_ON_WINDOWS = {
    "test_interrupt_in_a_query": _SIGNAL,
    "test_interrupt_in_a_return": _SIGNAL,
    "test_interrupt_in_a_wait": _SIGNAL,
    "test_storm_of_real_signals_never_leaves_the_lock_held": _SIGNAL,
    "test_making_a_pool_starts_no_thread_and_opens_no_socket": "counts POSIX descriptors",
    "test_callers_own_read_only_transaction_is_no_demotion_behind_a_pooler": "starts PgBouncer",
    "test_deadline_works_behind_pgbouncer": "starts PgBouncer",
    "test_twenty_pools_wait_on_a_stopped_server_without_a_stampede": "its 200 threads swamp Wine",
    "test_own_socket_is_detached_after_a_fork": "is about fork",
    "test_default_timeout_does_not_change_the_mode_of_a_socket_that_has_taken_over": "reads a POSIX flag",
}


def is_slow(item):
    return bool(item.get_closest_marker("slow") or {item.path.stem, item.originalname} & SLOW)


def is_quick(item):
    """Return whether a test of a quick file needs only one server, and not `FailoverPool`."""
    return not (is_slow(item) or "pair" in item.fixturenames or "FailoverPool" in item.name)


def runs_on_windows(item):
    return (item.path.stem in PORTABLE_FILES or is_quick(item)) and item.originalname not in NOT_ON_WINDOWS
