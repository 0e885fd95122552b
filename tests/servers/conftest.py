from contextlib import ExitStack

import pytest


@pytest.fixture
def start(server):
    """Starts a `Service`, and shows its log if the test fails."""
    with ExitStack() as stack:

        def enter(service):
            stack.enter_context(service)
            stack.callback(lambda: print(service.log()))
            return service

        yield enter
