"""Every built-in setting, each defined in one place."""

from tuner._space.catalog import memory, model, onednn, openmp, placement

CATALOG = {setting.name: setting for group in (placement, model, openmp, onednn, memory) for setting in group.SETTINGS}
