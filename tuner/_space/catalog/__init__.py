"""Every built-in setting, each defined in one place. Each module has a tuple `SETTINGS`."""

from importlib import import_module

from tuner._space.setting import Setting

_MODULES = ("placement", "model", "openmp", "onednn", "memory")

CATALOG: dict[str, Setting] = {
    setting.name: setting for name in _MODULES for setting in import_module(f"{__name__}.{name}").SETTINGS
}
