"""The package as a user gets it: built, installed in a new environment, and run outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import psycopg
import pytest

from .helpers import ROOT
from .test_docs import SHOP, examples, promised_output

WITH_LIMITS = """
import os, syncpool
url = os.environ["DATABASE_URL"]
with syncpool.ConnectionPool(url, queue_target=0.1, label_limits={"report*": 1}) as pool:
    with pool.connection(label="report") as conn:
        try:
            with syncpool.deadline(0.2):
                conn.execute("select pg_sleep(60)")
        except syncpool.DeadlineExceeded as error:
            print(type(error).__name__)
            conn.rollback()
    print(pool.query("select 1", label="report"))
"""
# Neither of these imports syncpool. Each shows that a second loan has the first one's backend, after a reset.
LOOK = "select pg_backend_pid(), current_setting('lock_timeout'), set_config('lock_timeout', '7s', false)"
DJANGO_AS_AN_APP = f"""
import os, django, psycopg
from django.conf import settings
from django.db import connection
address = psycopg.conninfo.conninfo_to_dict(os.environ["DATABASE_URL"])
alias = dict(ENGINE="django.db.backends.postgresql", NAME=address.pop("dbname"))
alias["OPTIONS"] = dict(address, pool=dict(max_size=1))
settings.configure(INSTALLED_APPS=["syncpool.django"], DATABASES=dict(default=alias))
django.setup()
for _ in range(2):
    print(connection.cursor().execute({LOOK!r}).fetchone()[:2])
    connection.close()
print(type(connection.pool).__module__.partition(".")[0])
"""
SQLALCHEMY_BY_URL = f"""
import os, sqlalchemy
url = os.environ["DATABASE_URL"].replace("postgresql:", "postgresql+syncpool:")
engine = sqlalchemy.create_engine(url, pool_size=1, max_overflow=0)
for _ in range(2):
    with engine.begin() as conn:
        print(conn.exec_driver_sql({LOOK!r}).one()[:2])
print(type(engine.pool).__module__.partition(".")[0])
"""
INTEGRATIONS = ("cli", "compat", "django", "flask", "opentelemetry", "prometheus", "sqlalchemy")

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]  # these download packages


def attempt(*command, cwd, **variables):
    # A git hook's variables would point git at the real repository.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("GIT_", "PYTHONPATH"))}
    return subprocess.run(command, cwd=cwd, env=env | variables, capture_output=True, text=True)


def run(*command, cwd, **variables):
    done = attempt(*command, cwd=cwd, **variables)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def copy_checkout(destination):
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")

    def ignore(folder, names):
        return ignored(folder, names) | {name for name in names if Path(folder, name, "pyvenv.cfg").exists()}

    return shutil.copytree(ROOT, destination, ignore=ignore)


def install(folder, *requirements):
    run(sys.executable, "-m", "venv", "env", cwd=folder)
    python = folder / "env/bin/python"
    run(python, "-m", "pip", "install", "--no-compile", *requirements, cwd=folder)
    return python


def assert_works(folder, requirement, server):
    """Install it outside the checkout. Use it with nothing but the driver, and then with the frameworks."""
    python = install(folder, requirement, f"psycopg[binary]=={psycopg.__version__}")
    url = f"postgresql://postgres:{server.password}@{server.host}:{server.port}/postgres"

    def output(program):
        done = run(python, "-I", "-W", "error", "-c", program, cwd=folder, DATABASE_URL=url)
        assert done.stderr == ""
        return done.stdout.splitlines()

    [location] = output("import syncpool; print(syncpool.__file__)")
    assert Path(location).resolve().is_relative_to((folder / "env").resolve())
    others = "django", "flask", "psycopg_pool", "sqlalchemy"
    assert output(f"from importlib.util import find_spec; print(any(map(find_spec, {others})))") == ["False"]
    server.sql(SHOP)
    readme = examples(ROOT / "README.rst")
    assert output(readme[0]) == promised_output(readme[0]) != []
    assert output(WITH_LIMITS) == ["DeadlineExceeded", "[(1,)]"]
    command = attempt(python.with_name("syncpool"), "--help", cwd=folder)
    assert command.returncode == 2
    assert "pip install 'syncpool[cli]'" in command.stderr

    run(python, "-m", "pip", "install", "--no-compile", "syncpool[django,flask,sqlalchemy]", cwd=folder)
    assert output("\n".join(readme)) == promised_output("\n".join(readme))
    for program in (DJANGO_AS_AN_APP, SQLALCHEMY_BY_URL):
        first, second, package = output(program)
        assert (second, package) == (first, "syncpool")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built by way of the source distribution, so that is shown to be complete too."""
    source = copy_checkout(tmp_path_factory.mktemp("wheel") / "source")
    run(sys.executable, "-m", "build", cwd=source)
    [built] = source.glob("dist/*.whl")
    return built


def test_the_wheel_holds_the_whole_typed_package_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    modules = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("syncpool/**/*.py")}
    data = {"syncpool/py.typed", "syncpool/prometheus/alerts.yml", "syncpool/prometheus/dashboard.json"}
    assert shipped == modules | data


def test_the_wheel_installs_and_runs(wheel, server, tmp_path):
    assert_works(tmp_path, wheel, server)


def test_the_extras_bring_what_the_integrations_and_the_command_need(wheel, tmp_path):
    python = install(tmp_path, f"{wheel}[binary,{','.join(INTEGRATIONS)}]")
    modules = [f"syncpool.{name}" for name in (*INTEGRATIONS, "django.base")]
    run(python, "-I", "-c", f"import {', '.join(modules)}", cwd=tmp_path)
    assert "doctor" in run(python.with_name("syncpool"), "--help", cwd=tmp_path).stdout


def test_a_git_url_installs_and_runs(server, tmp_path):
    source = copy_checkout(tmp_path / "source")
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run("git", *author, "commit", "--no-verify", "--no-gpg-sign", "-m", "Add everything", cwd=source)
    assert_works(tmp_path, f"git+{source.as_uri()}", server)


def test_a_real_psycopg_that_is_too_old_gets_a_clear_error(wheel, tmp_path):
    python = install(tmp_path, "--no-deps", wheel, "psycopg==3.2.3", "typing_extensions")
    done = attempt(python, "-I", "-c", "import syncpool", cwd=tmp_path)
    if "no pq wrapper available" in done.stderr:
        pytest.skip("this machine has no libpq")
    assert done.stderr.splitlines()[-1].startswith("ImportError: syncpool needs psycopg 3.2.4 or later")


@pytest.mark.parametrize("version", ["3.1.20", "3.2.3"])
def test_an_unsupported_psycopg_is_named_along_with_the_remedy(version):
    script = f"import psycopg; psycopg.__version__ = {version!r}; import syncpool"
    error = attempt(sys.executable, "-c", script, cwd=ROOT).stderr.splitlines()[-1]
    assert error.startswith("ImportError: syncpool needs psycopg")
    assert f"found {version}." in error
    remedy = error.partition("pip install ")[2].strip("'")
    assert f"    {remedy}\n" in (ROOT / "setup.cfg").read_text()


def test_a_real_django_that_is_too_old_is_named(wheel, tmp_path):
    python = install(tmp_path, wheel, f"psycopg[binary]=={psycopg.__version__}", "Django==4.2")
    script = (
        "from django.conf import settings; from django.db import connection; "
        "settings.configure(DATABASES={'default': {'ENGINE': 'syncpool.django'}}); connection.cursor()"
    )
    error = attempt(python, "-I", "-c", script, cwd=tmp_path).stderr.splitlines()[-1]
    assert "ImproperlyConfigured: syncpool.django needs Django 5.2 or later, and found 4.2." in error
