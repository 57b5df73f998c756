"""Checks at start-up that a library still has the internals that we replace or depend on."""

from cortex_worker.base.errors import ConfigError


def require_attributes(owner: object, *names: str) -> None:
    """Raises ConfigError unless `owner`, a module, class or instance, has each attribute.

    Assigning to an attribute that a library has renamed raises nothing, and disables the patch.
    """
    if missing := [name for name in names if not hasattr(owner, name)]:
        owner_name = getattr(owner, "__name__", type(owner).__name__)
        if module := getattr(owner, "__module__", None):
            owner_name = f"{module}.{owner_name}"
        raise ConfigError(
            f"{owner_name} has no attribute {', '.join(missing)}, which Cortex Worker requires. "
            "Install the library version that cortex-worker pins; `pip check` names it."
        )
