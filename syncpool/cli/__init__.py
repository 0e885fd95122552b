"""The `syncpool` command. Its flags, JSON keys and exit codes are public; its Python names are not."""

import sys

_EXTRA = ("click", "plotille", "rich")


def main() -> int:
    try:
        from .commands import run
    except ModuleNotFoundError as error:
        missing = (error.name or "").partition(".")[0]
        if missing not in _EXTRA:
            raise
        print(f"syncpool: the command needs {missing}. Run: pip install 'syncpool[cli]'", file=sys.stderr)
        return 2
    return run(sys.argv[1:])
