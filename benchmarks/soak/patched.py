"""gunicorn's configuration for a soak under gevent, which has to patch before the application is imported."""

from gevent import monkey

monkey.patch_all()
