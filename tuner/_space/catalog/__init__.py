"""Every built-in setting, each defined in one place."""

from tuner._space.catalog import memory, model, onednn, openmp, placement
from tuner._space.setting import Setting

CATALOG: dict[str, Setting] = {
    setting.name: setting for group in (placement, model, openmp, onednn, memory) for setting in group.SETTINGS
}
