"""A process that checks rows of the matrix, for an entry point that can't share one with other tests."""

import logging
import pickle
import subprocess
import sys

from ..helpers import ROOT
from .matrix import check_row


class RowProcess:
    def __init__(self):
        self._child = None

    def check_row(self, *row):
        if self._child is None:
            command = [sys.executable, "-m", __name__]
            self._child = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        try:
            pickle.dump(row, self._child.stdin)
            self._child.stdin.flush()
            return pickle.load(self._child.stdout)
        except BaseException:  # Its late answer would be taken for that of the next row.
            self.close()
            raise

    def close(self):
        if self._child is not None:
            self._child.kill()
            self._child.communicate()
            self._child = None


def _serve():
    logging.getLogger().addHandler(logging.NullHandler())
    while sys.stdin.buffer.peek():
        pickle.dump(check_row(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
