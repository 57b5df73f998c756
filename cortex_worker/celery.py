"""The fleet's Celery app, for Celery's own commands: `celery -A cortex_worker inspect active`."""

from cortex_worker.base.errors import ConfigError, CortexError
from cortex_worker.broker.app import build_monitoring_app
from cortex_worker.config.settings import Settings, load_env_file
from cortex_worker.runtime import Runtime

try:
    load_env_file()
    _runtime = Runtime.load(Settings.load())
    if (_fleet := _runtime.fleet) is None:
        raise ConfigError("Set CORTEX_DATABASE_URL and CORTEX_REDIS_URL to name the fleet.")
    app = build_monitoring_app(_fleet.redis_url, _runtime.config.redis.key_prefix)
except CortexError as error:
    raise SystemExit(str(error)) from None
