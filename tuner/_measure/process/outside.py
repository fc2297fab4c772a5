"""What can be seen of a launch from outside, where its program gives no evidence of its own."""

from pathlib import Path

from tuner._core.failures import Cause
from tuner._host.libraries import LIBRARIES
from tuner._measure.process.launch import Launch
from tuner._runtime.base.sysfs import format_list, read
from tuner._space.plan import LaunchPlan


class OutsideEvidence:
    def __init__(self, plan: LaunchPlan, launch: Launch) -> None:
        self._plan, self._launch = plan, launch
        # Whether each library was seen mapped. A command too short to be looked at gives no entry.
        self._mapped: dict[str, list[bool]] = {kind: [] for kind in plan.preload}
        launch.on_look = self._look

    def checked(self) -> dict[str, str]:
        """Fails the launch if a library was not loaded."""
        plan, launch = self._plan, self._launch
        for kind, seen in self._mapped.items():
            # One look can fall between fork and exec.
            if "cannot be preloaded" in launch.log() or (len(seen) > 1 and not any(seen)):
                raise launch.failed(
                    Cause.MISMATCH, f"asked for {LIBRARIES[kind].stems[0]}, but the process did not load it"
                )
        facts = {
            "started on CPUs": " ".join(format_list(instance.cpus) for instance in launch.instances),
            "variables": " ".join(f"{name}={value}" for name, value in plan.env.items()),
            "arguments": " ".join(f"{name}={value}" for name, value in plan.placeholders.items()),
            "seen loaded": " ".join(kind for kind, seen in self._mapped.items() if any(seen)),
        }
        return {name: text for name, text in facts.items() if text}

    def _look(self) -> None:
        wanted = [kind for kind, seen in self._mapped.items() if not any(seen)]
        if wanted and (maps := "".join(read(Path(f"/proc/{pid}/maps")) for pid in self._launch.processes)):
            for kind in wanted:
                self._mapped[kind].append(any(stem in maps for stem in LIBRARIES[kind].stems))
