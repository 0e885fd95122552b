"""A session and its loan, and the connection and cursors that a borrower gets.

Importing it checks that the installed psycopg has the private names that these rely on.
"""

import re
import warnings

import psycopg

from .private_names import find_changes

# The same range as in setup.cfg.
_OLDEST, _FIRST_UNTESTED = (3, 2, 4), (3, 4)
_REMEDY = "Run: pip install 'psycopg>=3.2.4,<3.4'"
#: Even a patch release can fail the check, so a refusal names the newest one that is known to pass.
_NEWEST_TESTED = "3.3.11"
#: psycopg's version where its metadata is left out, as in a frozen application. Then its names alone decide.
_NO_METADATA = "0.0.0.0"


def _check_psycopg() -> None:
    found = psycopg.__version__
    version = tuple(map(int, re.findall(r"\d+", found)[:3]))
    if version < _OLDEST and found != _NO_METADATA:
        raise ImportError(f"syncpool needs psycopg 3.2.4 or later, and found {found}. {_REMEDY}")
    if not psycopg.Pipeline.is_supported():
        raise ImportError("syncpool needs libpq 14 or later. To get one, run: pip install 'psycopg[binary]'")
    if changes := list(find_changes()):
        raise ImportError(
            f"syncpool can't work safely with psycopg {found}, in which {'; '.join(changes[:5])}. "
            f"Upgrade syncpool, or run: pip install 'psycopg>=3.2.4,<={_NEWEST_TESTED}'"
        )
    if version >= _FIRST_UNTESTED:
        warnings.warn(
            f"syncpool has not been tested with psycopg {found}, though that has every name that it relies "
            f"on. Upgrade syncpool, or use a psycopg that it was tested with. {_REMEDY}",
            RuntimeWarning,
            stacklevel=1,
        )


_check_psycopg()
