"""One transaction for each Flask request. See docs/flask.rst."""

try:
    import flask  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "syncpool.flask needs Flask: pip install 'syncpool[flask]'", name=error.name
    ) from error

from .extension import SyncPool

__all__ = ["SyncPool"]
