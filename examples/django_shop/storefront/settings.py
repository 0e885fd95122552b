import os
import secrets

from psycopg.conninfo import conninfo_to_dict

_address = conninfo_to_dict(os.environ["DATABASE_URL"])

DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": _address.pop("dbname", ""),
        "USER": _address.pop("user", ""),
        "PASSWORD": _address.pop("password", ""),
        "HOST": _address.pop("host", ""),
        "PORT": _address.pop("port", ""),
        "ATOMIC_REQUESTS": True,
        "OPTIONS": {
            **_address,
            "pool": {
                "max_size": 4,
                "deadline": os.environ.get("SHOP_DEADLINE", "25s"),
                "queue_target": os.environ.get("SHOP_QUEUE_TARGET", "100ms"),
                "label_limits": {"* /reports/*": 2},  # matched against each request's method and path
                "settings": {"statement_timeout": "30s", "idle_in_transaction_session_timeout": "30s"},
                "command_settings": {"statement_timeout": 0, "idle_in_transaction_session_timeout": 0},
            },
        },
    }
}

SECRET_KEY = secrets.token_hex()  # the shop signs nothing
ALLOWED_HOSTS = ["localhost", "127.0.0.1"]
INSTALLED_APPS = ["syncpool.django", "storefront"]
MIDDLEWARE = ["syncpool.django.middleware.OverloadMiddleware"]
ROOT_URLCONF = "storefront.urls"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
TIME_ZONE = "UTC"
