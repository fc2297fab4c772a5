"""A narrowed space, and the pure steps from a choice of values to effective settings and a launch plan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from tuner._runtime.base.tolerance import is_lossy
from tuner._runtime.options import HOLD_THREADS, SHARE_PORT
from tuner._space.catalog import CATALOG
from tuner._space.catalog.model import backend_in
from tuner._space.catalog.placement import layout_of
from tuner._space.layout import Layout, Place, Unfit, place
from tuner._space.placeholders import placeholders_in
from tuner._space.plan import LaunchPlan
from tuner._space.setting import Context, Setting
from tuner._space.spec import Kind
from tuner._space.values import Settings, Value, as_number, render
from tuner._worker.facts import ModelSurvey

THREADS, INSTANCES = "threads_per_instance", "instances_per_socket"
# A pseudo-setting that tells the baseline from a trial that differs only in not inheriting tuning variables.
STREAMS = "streams"
INHERITED = "inherited_variables"
_IMPLY_PINNING = ("smt", "performance_cores_only", "numa_bind")
_LAYOUT = (THREADS, "pinned", *_IMPLY_PINNING)


@dataclass(frozen=True)
class Axis:
    """One setting, with the values that a study may give it."""

    name: str
    kind: Kind
    values: tuple[Value, ...]
    fixed: bool = False
    major: bool = True
    # Listed by the user, not by a built-in space.
    explicit: bool = True
    # It stays at its first value, though an enqueued trial may give it another.
    held: bool = False
    # No trial is spent on these. They stay listed, since Optuna cannot change a parameter's choices.
    ruled_out: tuple[Value, ...] = ()

    @cached_property
    def numbers(self) -> list[float]:
        """The values in order if they are numbers; empty for categories."""
        numbers = [as_number(value) for value in self.values if value is not None]
        return [] if None in numbers or len(numbers) < 2 else sorted(number for number in numbers if number is not None)


@dataclass(frozen=True)
class LeftOut:
    name: str
    values: tuple[Value, ...]
    reason: str

    def __str__(self) -> str:
        return f"Left out {self.name}={','.join(map(render, self.values))}: {self.reason}."


SettingsKey = frozenset[tuple[str, str]]


def key_of(settings: Settings) -> SettingsKey:
    return frozenset((name, render(value)) for name, value in settings.items() if value is not None)


@dataclass(frozen=True)
class Space:
    axes: dict[str, Axis]
    baseline: Settings
    context: Context
    clears_inherited: bool = True
    left_out: tuple[LeftOut, ...] = ()
    survey: ModelSurvey | None = None
    # What the baseline's weights are in.
    own_dtype: str = "fp32"
    # The model's settings that screening found best. None where nothing was screened.
    advice: tuple[Settings, ...] | None = None
    # All that it timed, each with the logarithm of its cost over the baseline's.
    screened: tuple[tuple[Settings, float], ...] = ()
    _places: dict[Layout, tuple[Place, ...] | str] = field(default_factory=dict, compare=False, init=False)

    @cached_property
    def start(self) -> Settings:
        """The baseline, moved as little as needed to lie among the listed values."""
        listed = {name: axis.values for name, axis in self.axes.items() if self.baseline.get(name) not in axis.values}
        return self.baseline | {name: values[0] for name, values in listed.items()}

    @cached_property
    def searched(self) -> list[Axis]:
        return [axis for axis in self.axes.values() if len(axis.values) > 1 and not axis.held]

    @cached_property
    def baseline_plan(self) -> LaunchPlan:
        return self.plan(self.baseline)

    @property
    def own_threads(self) -> int | None:
        """The count that the program sets for itself, if it does."""
        return self.survey.own_threads if self.survey else None

    @cached_property
    def _implied(self) -> Settings:
        """The listed values that only spell out a default which is listed too."""
        settings = [self.setting(name) for name, axis in self.axes.items() if None in axis.values]
        implied = {setting.name: setting.implied(self.context) for setting in settings if setting}
        return {name: value for name, value in implied.items() if value not in (None, self.baseline.get(name))}

    def after(self, survey: ModelSurvey) -> "Space":
        """Without the settings that cannot matter to this model, unless the user asked for them."""
        axes, left_out = dict(self.axes), list(self.left_out)
        # Only now is it known whether a program trains.
        context = replace(self.context, training=self.context.training or survey.is_frozen is False)
        for axis in self.searched:
            others, setting = () if axis.explicit else axis.values[1:], CATALOG.get(axis.name)
            found = {x: setting.pointless(x, survey) or setting.futile(x, context) for x in others if setting}
            reasons = {value: why for value, why in found.items() if why}
            is_held = len(reasons) == len(axis.values) - 1
            axes[axis.name] = replace(axis, held=is_held, ruled_out=() if is_held else tuple(reasons))
            for reason in dict.fromkeys(reasons.values()):
                left_out.append(LeftOut(axis.name, tuple(v for v, why in reasons.items() if why == reason), reason))
        return replace(self, axes=axes, left_out=tuple(left_out), survey=survey)

    def as_loaded(self, survey: ModelSurvey) -> "Space":
        """For a program whose weights have 16 bits: its baseline is called so, and fp32 is what can be searched."""
        dtype, axis = survey.dtype, self.axes.get("dtype")
        is_ours = axis and self.setting("dtype") and "dtype" not in placeholders_in(self.context.command)
        if not (axis and is_ours and dtype in ("bf16", "fp16") and not survey.autocasts):
            return self
        values = axis.values if axis.explicit else (dtype, "fp32")
        axes = self.axes | {"dtype": replace(axis, values=values, held=False, ruled_out=())}
        space = replace(self, axes=axes, baseline=self.baseline | {"dtype": dtype}, own_dtype=dtype)
        backends = self.axes["backend"].values if "backend" in self.axes and not self.axes["backend"].explicit else ()
        graphs = [name for name in backends[1:] if not backend_in({"backend": name}).widens(survey.generates)]
        return space.without("backend", dict.fromkeys(graphs, f"it needs a model that is loaded in fp32, not {dtype}"))

    def without(self, name: str, reasons: Mapping[Value, str]) -> "Space":
        """No trial is spent on these values."""
        axis = self.axes.get(name)
        new = {value: why for value, why in reasons.items() if axis and not axis.held and value not in axis.ruled_out}
        if not (axis and new):
            return self
        axes = self.axes | {name: replace(axis, ruled_out=(*axis.ruled_out, *new))}
        left_out = (LeftOut(name, (value,), why) for value, why in new.items())
        return replace(self, axes=axes, left_out=(*self.left_out, *left_out))

    def advised(self, advice: Sequence[Settings], screened: Sequence[tuple[Settings, float]]) -> "Space":
        return replace(self, advice=tuple(advice), screened=tuple(screened))

    def changes_answers(self, settings: Settings, same_text: bool | None = None) -> bool:
        """Whether they must stay out of best.env: for a lower precision that the user has not named, or other text.

        Another precision that writes the same for a few prompts does not for all, so it counts as other text.
        """
        if not self.context.keeps_answers:
            return False
        generates = self.context.generates or bool(self.survey and self.survey.generates)
        changed = self.changes(settings).items()
        if rough := [name for name, value in changed if is_lossy({name: value}) or (name == "dtype" and generates)]:
            return not all(self.axes[name].explicit for name in rough)
        return same_text is False

    def setting(self, name: str) -> Setting | None:
        """The built-in setting of that name, unless the user's own entry has taken the name."""
        return CATALOG.get(name) if name not in self.axes or self.axes[name].kind == "settings" else None

    def is_minor(self, name: str) -> bool:
        """Whether it seldom gives much, and leaves the work and its CPUs as they are."""
        axis = self.axes.get(name)
        return bool(axis and (name == "openmp" or not axis.major) and self.setting(name) and name not in _LAYOUT)

    def are_alike(self, one: Settings, other: Settings) -> bool:
        """Whether they differ only in minor settings. A thread count may spell out the default."""
        differing = {name for name in one | other if one.get(name) != other.get(name)} - {THREADS}
        return self.cores(one) == self.cores(other) and all(map(self.is_minor, differing))

    def resolve(self, choice: Settings) -> Settings:
        """The effective settings: implied values filled in, and those with no effect taken out."""
        settings = self.baseline | choice
        self._resolve_layout(settings)
        built_in = [setting for setting in map(self.setting, settings) if setting]
        for setting in built_in:
            if settings[setting.name] != setting.default and setting.moot(settings):
                settings[setting.name] = setting.default
        in_command = placeholders_in(self.context.command)
        # What a command applies by itself need not suit the hook.
        for setting in (each for each in built_in if not (each.by_hook and each.name in in_command)):
            if settings[setting.name] != setting.default and (reason := setting.conflict(settings)):
                raise Unfit(f"{setting.name}={render(settings[setting.name])}: {reason}.")
        return {name: value for name, value in settings.items() if value is not None or not self.setting(name)}

    def try_resolve(self, choice: Settings) -> Settings | None:
        """None where the values do not fit together, or imply one that the user ruled out."""
        defaults: Settings = {name: None for name, value in self._implied.items() if choice.get(name) == value}
        try:
            settings = self.resolve(choice | defaults)
        except Unfit:
            return None
        if any(choice.get(axis.name) in axis.ruled_out for axis in self.searched if axis.ruled_out):
            return None
        if self.own_dtype != "fp32" and not self._runs_16_bits(settings):
            return None
        unpinnable = "pinned" in self.axes and True not in self.axes["pinned"].values
        return None if unpinnable and settings.get("pinned") else settings

    def vary(self, settings: Settings, name: str, value: Value) -> Settings | None:
        """One setting changed. A thread count that filled its share goes on filling it."""
        choice = settings | {name: value}
        refills = THREADS not in self.axes or None in self.axes[THREADS].values
        if (
            name in (INSTANCES, "instances", "pinned", "smt", "performance_cores_only")
            and refills
            and self.setting(THREADS)
        ):
            refilled = self.try_resolve(choice | {THREADS: None})
            fills = self.cores(self.try_resolve(settings | {THREADS: None}) or settings) == self.cores(settings)
            return refilled if fills else self.try_resolve(choice) or refilled
        return self.try_resolve(choice)

    def plan(self, settings: Settings) -> LaunchPlan:
        env: dict[str, str] = {}
        preload, hooked = [], False
        in_command = placeholders_in(self.context.command)
        for name, value in settings.items():
            if setting := self.setting(name):
                # A command that takes the dtype as an argument applies it by itself.
                variables = {} if name in in_command and name != THREADS else self._variables(setting, value)
                env, hooked = env | variables, hooked or (self.context.hooked and setting.by_hook and bool(variables))
                preload += [kind] if value != setting.default and (kind := setting.preload(value)) else []
            elif name in self.axes and self.axes[name].kind == "env" and value is not None:
                env[name] = render(value)
        # The hook keeps an allocator from the program's children.
        hooked |= bool(self.context.hooked and self.context.command and set(preload) - {"iomp"})
        if self.own_threads and "OMP_NUM_THREADS" in env and key_of(settings) != key_of(self.baseline):
            env[HOLD_THREADS], hooked = "true", True
        layout = self._layout(settings)
        if self.context.serves and self.instances(settings) > 1:
            env[SHARE_PORT], hooked = "true", True
        if self.instances(settings) == 1:
            # What was measured as one instance must stay one on a host with more sockets.
            layout = replace(layout, instances_per_socket=None)
        return LaunchPlan(
            layout=layout if layout.pinned else Layout(),
            env=env,
            preload=tuple(preload),
            placeholders={name: render(settings[name]) for name in sorted(in_command) if name in settings},
            clears_inherited=self.clears_inherited and key_of(settings) != key_of(self.baseline),
            data_parallel=self.context.training and self.instances(settings) > 1,
            settings=settings,
            hooked=hooked,
        )

    def instances(self, settings: Settings) -> int:
        return len(self._place(self._layout(settings)))

    def cores(self, settings: Settings) -> float:
        """How many CPUs the settings keep busy."""
        threads = as_number(settings.get(THREADS) or settings.get("OMP_NUM_THREADS"))
        return self.instances(settings) * (threads or self.own_threads or len(self.context.hardware.cores))

    def changes(self, settings: Settings) -> Settings:
        """Where the settings differ from the baseline."""
        names = self.baseline | settings
        return {
            name: settings.get(name) for name in names if render(settings.get(name)) != render(self.baseline.get(name))
        }

    def _runs_16_bits(self, settings: Settings) -> bool:
        """Only eager leaves such a model as it is, and only a decoder's own runtime takes it to a third dtype."""
        dtype, backend = settings.get("dtype"), backend_in(settings)
        return backend.name == "eager" if dtype == self.own_dtype else dtype == "fp32" or backend.decodes

    def _variables(self, setting: Setting, value: Value) -> dict[str, str]:
        if setting.name == "dtype" and self.own_dtype != setting.default:
            return {} if value == self.own_dtype else {"TUNE_DTYPE": render(value)}
        return setting.variables(value)

    def _layout(self, settings: Settings) -> Layout:
        return layout_of({name: value for name, value in settings.items() if self.setting(name)})

    def _resolve_layout(self, settings: Settings) -> None:
        hardware = self.context.hardware
        layout = self._layout(settings)
        several = (layout.instances or (layout.instances_per_socket or 0) * hardware.sockets) > 1
        if several or any(settings.get(name) for name in _IMPLY_PINNING if self.setting(name)):
            settings["pinned"] = True
        elif not layout.pinned:
            return
        places = self._place(replace(layout, pinned=True))
        settings[THREADS] = len(places[0].cpus)
        if layout.bind_memory and all(where.numa_node is None for where in places):
            settings["numa_bind"] = False
        confines = places[0].cpus != hardware.cpus or any(settings.get(name) for name in _IMPLY_PINNING)
        if not confines and "pinned" in self.axes and False in self.axes["pinned"].values:
            settings["pinned"] = False
        batch = settings.get("batch_size")
        if self.context.training and not self.context.command and isinstance(batch, int) and batch % len(places):
            raise Unfit(f"a global batch of {batch} does not divide among {len(places)} ranks.")

    def _place(self, layout: Layout) -> tuple[Place, ...]:
        if layout not in self._places:
            try:
                self._places[layout] = place(layout, self.context.hardware)
            except Unfit as error:
                self._places[layout] = str(error)
        places = self._places[layout]
        if isinstance(places, str):
            raise Unfit(places)
        return places
