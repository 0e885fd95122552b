"""The ways to run SQL on a loan.

Each way can `ask` for the value of an expression, `insert` two rows into `entries`, and, if it takes
statements that return no rows, `send` one.
"""

INSERT = "insert into entries values (%s, %s)"
INSERT_TWO = INSERT + ", (%s, %s)"


class Loan:
    """What a borrower works with. An entry point that has an `execute` of its own passes that."""

    def __init__(self, conn, execute=None):
        self.conn = conn
        self.execute = execute or (lambda query, params=None: rows_of(conn.execute(query, params)))


def rows_of(cursor):
    return cursor.fetchall() if cursor.description else []


class Execute:
    """With no parameters, psycopg uses the simple protocol."""

    def ask(self, loan, expression):
        return loan.execute(f"select {expression}")[0][0]

    def insert(self, loan, key, fate):
        loan.execute(INSERT_TWO % ((key, f"'{fate}'") * 2))

    def send(self, loan, statement):
        loan.execute(statement)


class ExecuteWithParameters:
    def ask(self, loan, expression):
        return loan.execute(f"select {expression} where %s", (True,))[0][0]

    def insert(self, loan, key, fate):
        loan.execute(INSERT_TWO, (key, fate) * 2)


class ExecuteMany:
    def ask(self, loan, expression):
        cursor = loan.conn.cursor()
        cursor.executemany(f"select {expression} where %s", [(True,), (False,)], returning=True)
        return cursor.fetchone()[0]

    def insert(self, loan, key, fate):
        loan.conn.cursor().executemany(INSERT, [(key, fate)] * 2)

    def send(self, loan, statement):
        loan.conn.cursor().executemany(statement, [()])


class Stream:
    def ask(self, loan, expression):
        [(value,)] = loan.conn.cursor().stream(f"select {expression}")
        return value

    def insert(self, loan, key, fate):
        list(loan.conn.cursor().stream(INSERT_TWO + " returning key", (key, fate) * 2))


class Copy:
    """Its values arrive as text."""

    def ask(self, loan, expression):
        with loan.conn.cursor().copy(f"copy (select {expression}) to stdout") as copy:
            [(value,)] = copy.rows()
        return value

    def insert(self, loan, key, fate):
        with loan.conn.cursor().copy("copy entries (key, fate) from stdin") as copy:
            copy.write_row((key, fate))
            copy.write_row((key, fate))


class Pipeline:
    def ask(self, loan, expression):
        with loan.conn.pipeline():
            cursor = loan.conn.execute(f"select {expression}")
        return cursor.fetchone()[0]

    def insert(self, loan, key, fate):
        with loan.conn.pipeline():
            loan.conn.execute(INSERT, (key, fate))
            loan.conn.execute(INSERT, (key, fate))

    def send(self, loan, statement):
        with loan.conn.pipeline():
            loan.conn.execute(statement)


WAYS = {
    "execute": Execute(),
    "parameters": ExecuteWithParameters(),
    "executemany": ExecuteMany(),
    "stream": Stream(),
    "copy": Copy(),
    "pipeline": Pipeline(),
}
