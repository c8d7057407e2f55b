"""What the sections of a run's config have in common."""

from typing import TYPE_CHECKING, Any


class Section:
    """Hands a name that it lacks to the config that holds it, which knows the aliases and the nearest key."""

    __slots__ = ("_place",)
    _place: tuple[Any, str]  # that config, and this section's name in it

    if not TYPE_CHECKING:  # which would then accept any name

        def __getattr__(self, name: str) -> Any:
            return getattr(*self._field_for(name))

        def __setattr__(self, name: str, value: Any) -> None:
            try:
                object.__setattr__(self, name, value)
                return
            except AttributeError:
                if name.startswith("_") or hasattr(type(self), name):
                    raise
            setattr(*self._field_for(name), value)

    def _field_for(self, name: str) -> tuple[Any, str]:
        if name.startswith("_") or not hasattr(self, "_place"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}", name=name, obj=self)
        config, section = self._place
        return config.field_for(f"{section}.{name}")
