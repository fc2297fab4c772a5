"""Decides how the launches of a user's code are protected, and gathers what they were kept from."""

import contextlib
import functools
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from tuner._core.errors import InputError
from tuner._core.failures import Cause, Failed, quoted_end
from tuner._core.warnings import StudyWarning
from tuner._protection import kept, wording
from tuner._protection.messages import Abilities, Copied, Left, MustBeAlone, NoRoom, Privacy, Refused, Rules
from tuner._protection.scratch import Scratch
from tuner._protection.waiting import awaited_pipe, is_named_pipe
from tuner._runtime.base.folders import cache_folder, chosen_inductor_folder
from tuner._runtime.base.messages import Message, decode
from tuner._space.plan import LaunchPlan
from tuner._worker.bootstrap import TRIAL_SITE, module_command
from tuner._worker.protocol import CALLS_HELD

# A baseline and a group of trials, and room for one more.
_MOST_AT_ONCE = 6
# A failure of these kinds may come from something that was refused.
_EXPLAINED = (Cause.CRASH, Cause.NO_STEPS, Cause.TIMEOUT, Cause.REFUSED, Cause.METRIC)
# In offline mode the hub's client tries no connection, and says so in one of these ways.
_HUB_IS_OFFLINE = re.compile("OfflineModeIsEnabled|LocalEntryNotFoundError|#offline-mode")
_CANNOT_RENAME = re.compile("Invalid cross-device link|Device or resource busy: .* -> ")
_OTHER_GROUP = "Value too large for defined data type"
_READ_ONLY = "Read-only file system"
_OUTPUT_LINES = 12


@functools.cache
def abilities() -> Abilities:
    command = module_command(sys.executable, "tuner._protection.abilities", "-I", "-S")
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise InputError(f"tune could not find out how to protect your files here: {cause}")
    found: Abilities = decode(done.stdout)
    return found


class Protection:
    def __init__(
        self, folder: str, command: Sequence[str], *, keeps_files: bool, blocks_network: bool, interleaves: bool
    ) -> None:
        self._folder, self._command, self._most_at_once = folder, command, _MOST_AT_ONCE if interleaves else 1
        self.keeps_files, self.blocks_network = keeps_files, blocks_network
        self._scratch: Scratch | None = None
        # What was refused since the last measurement, and what the program has been seen to do without.
        self._refused: dict[Refused, None] = {}
        self._survived: set[Refused] = set()
        self._is_retrying = self._must_be_alone = False
        self._warnings: dict[StudyWarning, None] = {}

    @property
    def is_active(self) -> bool:
        return self.keeps_files or self.blocks_network

    @property
    def uses_real_files(self) -> bool:
        """Whether runs make their new files among the real ones, where two at once would meet."""
        return self.keeps_files and (not self._uses_view or self._must_be_alone or self._works_uncovered)

    @property
    def _uses_view(self) -> bool:
        return self.keeps_files and abilities().no_view is None

    @functools.cached_property
    def _works_uncovered(self) -> bool:
        return any(kept.is_within(os.path.realpath(self._folder), each) for each in abilities().uncovered)

    @property
    def variables(self) -> dict[str, str]:
        """For each instance."""
        variables = {"PYTHONPATH": TRIAL_SITE, CALLS_HELD: "true"} if self.is_active else {}
        # Its client would otherwise retry for half a minute before it takes a model from its cache.
        return variables | ({"HF_HUB_OFFLINE": "1"} if self.blocks_network else {})

    def check(self) -> None:
        """Raises if this system cannot give the protection."""
        if (self.uses_real_files or self.blocks_network) and abilities().no_holding:
            raise InputError(
                wording.cannot_protect(abilities(), files=self.uses_real_files, network=self.blocks_network)
            )
        for path in _named_paths(self._folder, self._command) if self.keeps_files else ():
            if is_named_pipe(path):
                raise InputError(f"{wording.named_pipe(path)}.")

    def rules(self, plan: LaunchPlan, argv: Sequence[str], channels: Sequence[str], keeps: kept.Keeps) -> Rules:
        """`channels` are the folders of the sockets through which the launch talks to tune."""
        channels = list(map(os.path.realpath, channels))
        privacy = self._privacy(plan, argv, channels, keeps) if self.keeps_files else None
        return Rules(privacy, channels if self.blocks_network else None)

    def prune_kept(self, since: float) -> bool:
        """Drops the kept files that were written from `since` on, caches apart. True if there were any."""
        return self.keeps_files and kept.prune(self._kept_folder(), since)

    def note(self, event: Message) -> tuple[Cause, str] | None:
        """Takes a supervisor's event. Returns why the launch cannot go on, if it cannot."""
        if isinstance(event, MustBeAlone):
            self._must_be_alone = True
            return Cause.CRASH, f"it makes {event.path}, which only one run at a time can"
        if isinstance(event, Refused) and (refusal := replace(event, is_retried=False)) not in self._survived:
            self._refused[refusal] = None
            self._is_retrying |= event.is_retried
        elif isinstance(event, Left):
            self._warnings[wording.left(event)] = None
        elif isinstance(event, Copied):
            self._warnings[wording.copied(event)] = None
        return (Cause.INPUT, wording.no_room(event)) if isinstance(event, NoRoom) else None

    def why_idle(self, processes: Collection[int]) -> tuple[Cause, str] | None:
        """The failure of an idle launch, if it waits for something that it is kept from."""
        if self._uses_view and (path := awaited_pipe(processes)):
            return Cause.INPUT, wording.named_pipe(path)
        return (Cause.TIMEOUT, "it did nothing but wait and try again") if self._is_retrying else None

    def after_success(self) -> tuple[StudyWarning, ...]:
        """What the user should know of the launches since the last measurement."""
        refusals = self._take_refusals()
        self._survived.update(refusals)
        # Libraries renew what is in their caches when they can, and do as well without.
        worth_telling = [each for each in refusals if not (each.is_file and kept.is_cache(each.what))]
        return (*wording.ran_without(worth_telling), *self.take_warnings())

    def explain(self, failed: Failed, *, is_baseline: bool) -> None:
        """Adds to a failure what was refused. If even the baseline fails so, no other settings would help."""
        failure = failed.failure
        refusals = [each for each in self._take_refusals() if "/__pycache__" not in each.what]
        if self.blocks_network and _HUB_IS_OFFLINE.search(failed.log):
            refusals.insert(0, Refused(os.environ.get("HF_ENDPOINT", "huggingface.co"), is_file=False))
        causes = [wording.why_it_failed(refusals, abilities())] if refusals else []
        causes += _limits_of_the_view(failure.detail, failed.log) if self._uses_view else ()
        if not causes or failure.cause not in _EXPLAINED:
            return
        lines = [f"{failure.detail.rstrip('.')}.", ".\n".join(causes)]
        if is_baseline:
            lines[1:1] = quoted_end(failed.log, _OUTPUT_LINES)
        failed.failure = replace(failure, cause=Cause.INPUT if is_baseline else failure.cause, detail="\n".join(lines))

    def take_warnings(self) -> tuple[StudyWarning, ...]:
        warnings, self._warnings = tuple(self._warnings), {}
        return warnings

    def close(self) -> None:
        if self._scratch:
            self._scratch.close()
        self._scratch = None

    def _take_refusals(self) -> list[Refused]:
        refusals, self._refused, self._is_retrying = list(self._refused), {}, False
        return refusals

    def _kept_folder(self) -> str:
        self._scratch = self._scratch or Scratch()
        return f"{self._scratch.folder}/kept"

    def _privacy(self, plan: LaunchPlan, argv: Sequence[str], channels: list[str], keeps: kept.Keeps) -> Privacy:
        folder = self._folder
        named = _named_paths(folder, [word for word in argv if os.sep in word])
        written = [folder, os.path.expanduser("~"), tempfile.gettempdir(), sys.prefix]
        written += [*named, *map(os.path.dirname, named)]
        # Prepared models are meant to outlive the trial: production starts from them.
        shared = [*channels, cache_folder()]
        if os.access(os.path.dirname(os.path.dirname(cache_folder())), os.W_OK):
            os.makedirs(cache_folder(), exist_ok=True)
        if plan.backend.compiles and (chosen := chosen_inductor_folder(os.environ | plan.env)):
            with contextlib.suppress(OSError):
                os.makedirs(compiled := os.path.join(folder, chosen), exist_ok=True)
                shared.append(compiled)
        return Privacy(
            written=list(map(os.path.realpath, written)),
            shared=list(map(os.path.realpath, shared)),
            kept=self._kept_folder(),
            keeps=keeps,
            has_view=self._uses_view,
            can_hold_calls=abilities().no_holding is None,
            most_at_once=1 if self.uses_real_files else self._most_at_once,
        )


def _limits_of_the_view(detail: str, log: str) -> Iterator[str]:
    """Those that a failed program's last words point to."""
    last_words = "\n".join([*log.splitlines()[-_OUTPUT_LINES:], detail])
    if _CANNOT_RENAME.search(detail):
        yield wording.CANNOT_RENAME
    if _OTHER_GROUP in last_words:
        yield wording.OTHER_GROUP
    if _READ_ONLY in last_words and abilities().uncovered and abilities().no_holding:
        yield wording.read_only(abilities())


def _named_paths(folder: str, words: Sequence[str]) -> list[str]:
    return [os.path.join(folder, word.rpartition("=")[2]) for word in words]
