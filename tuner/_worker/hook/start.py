"""What happens when a program in a trial has imported torch."""

from __future__ import annotations

import os

from tuner._runtime.base.messages import decode
from tuner._runtime.hook.start import listen
from tuner._worker.contexts import keep_contexts
from tuner._worker.hook.trial import Trial
from tuner._worker.protocol import TRIAL, Brief


def start() -> None:
    brief: Brief = decode(os.environ[TRIAL])
    keep_contexts(schedules_audits=brief.as_deployed)
    trial = Trial(brief)
    listen(trial.listeners, trial.fail)
