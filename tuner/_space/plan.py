"""`LaunchPlan`: the one description of a launch, from which trials, `tune run` and every export are made."""

import os
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from tuner._core.errors import TuneError
from tuner._host.libraries import LIBRARIES
from tuner._host.machine import Hardware
from tuner._host.ports import free_port
from tuner._runtime.backends import BACKENDS
from tuner._runtime.backends.interface import Backend
from tuner._runtime.options import LAUNCH, SHARE_PORT, STATUS, ModelOptions
from tuner._space.environment import overlay, without_tuning
from tuner._space.layout import Layout, Place, place
from tuner._space.values import Settings

_SHAPE_COMPILED_CODE = (
    "TUNE_DTYPE",
    "TUNE_SKIP_PADDING",
    "OMP_NUM_THREADS",
    "ATEN_CPU_CAPABILITY",
)


@dataclass(frozen=True)
class LaunchPlan:
    """Holds no CPU ids and no paths, so it means the same on any host of the same kind."""

    layout: Layout = field(default_factory=Layout)
    env: dict[str, str] = field(default_factory=dict)
    preload: tuple[str, ...] = ()
    placeholders: dict[str, str] = field(default_factory=dict)
    clears_inherited: bool = False
    data_parallel: bool = False
    settings: Settings = field(default_factory=dict, compare=False)
    # Whether the start-up hook applies the model's settings. Without it, only `tuner.apply` does.
    hooked: bool = False

    @property
    def changes_model(self) -> bool:
        return ModelOptions.from_environment(self.env) != ModelOptions()

    @property
    def ranks(self) -> tuple[int | None, int | None] | None:
        """What decides how the batch is shared."""
        return (self.layout.instances_per_socket, self.layout.instances) if self.data_parallel else None

    @property
    def backend(self) -> Backend:
        return BACKENDS[self.env.get("TUNE_BACKEND", "eager")]

    @property
    def compilation(self) -> Hashable | None:
        """Plans that are equal in this find each other's compiled code in the cache. None if nothing is compiled."""
        variables = tuple(map(self.env.get, _SHAPE_COMPILED_CODE))
        return (self.layout, variables, frozenset(self.placeholders.items())) if self.backend.compiles else None


@dataclass(frozen=True)
class Instance:
    cpus: tuple[int, ...]
    numa_node: int | None
    env: dict[str, str]


def variables_of(plan: LaunchPlan, libraries: Mapping[str, str]) -> dict[str, str]:
    variables = dict(plan.env)
    for kind in reversed(plan.preload):
        if kind not in libraries:
            raise TuneError(
                f"{LIBRARIES[kind].stems[0]} is not installed on this host.\nInstall it: {LIBRARIES[kind].install}"
            )
        folder, name = os.path.split(libraries[kind])
        # The loader splits LD_PRELOAD at spaces, and has no way to quote one.
        found_by = {"LD_PRELOAD": name, "LD_LIBRARY_PATH": folder} if " " in folder else {"LD_PRELOAD": libraries[kind]}
        variables = overlay(variables, found_by)
    return variables


def rank_variables(rank: int, ranks: int) -> dict[str, str]:
    return {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}


def instances_of(plan: LaunchPlan, hardware: Hardware, libraries: Mapping[str, str]) -> tuple[Instance, ...]:
    places = place(plan.layout, hardware)
    shared, total = variables_of(plan, libraries), str(len(places))
    instances = []
    for index, where in enumerate(places):
        env = {**shared, "TUNE_INSTANCE": str(index), "TUNE_INSTANCES": total}
        env |= rank_variables(index, len(places)) if plan.data_parallel else {}
        # Every container on the host would pick the same CPUs.
        where = Place(hardware.cpus, None) if hardware.is_shared else where
        instances.append(Instance(where.cpus, where.numa_node, env))
    return tuple(instances)


def shared_environment(plan: LaunchPlan, inherited: Mapping[str, str]) -> dict[str, str]:
    """What each instance's own variables are laid over."""
    environment = without_tuning(inherited) if plan.clears_inherited else dict(inherited)
    if STATUS in inherited:
        environment[STATUS] = inherited[STATUS]
    if SHARE_PORT in plan.env:
        environment[LAUNCH] = os.urandom(8).hex()
    if plan.data_parallel:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
        environment = meeting | environment
    return environment
