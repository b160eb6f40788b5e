"""The example's settings, on Postgres. The environment chooses the cache and the sessions."""

import os

from shop import settings, settings_redis
from shop.settings import *  # noqa: F403

# A busy machine must not look like an outage, and an outage must not slow the tests.
settings.CACHES["default"]["OPTIONS"] = {"timeout": 30, "connect_wait": 0.1}
CACHES = (settings_redis if "REDIS_URL" in os.environ else settings).CACHES
ROOT_URLCONF = "more_views"
SESSION_ENGINE = f"django.contrib.sessions.backends.{os.environ.get('SESSIONS', 'cache')}"
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": "postgres",
        "USER": "postgres",
        "HOST": "127.0.0.1",
        "PORT": os.environ["PGPORT"],
        "CONN_MAX_AGE": None,
        "ATOMIC_REQUESTS": True,
    }
}
