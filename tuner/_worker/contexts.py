"""Keeps the record of each fast path in a trial's process, for its evidence."""

from __future__ import annotations

from typing import Any, Callable

from tuner._runtime.fast_path.context import Context

CONTEXTS: list[Context] = []


def keep_contexts(*, schedules_audits: bool, new_capture: Callable[[Context], Any] | None = None) -> None:
    """Audits would blur a trial's timed steps, so only a run that is measured as deployed schedules them."""

    def keep(context: Context) -> None:
        context.schedules_audits, context.waits_for_conversions = schedules_audits, True
        context.new_capture = new_capture
        CONTEXTS.append(context)

    Context.on_new = keep


def one_off_seconds() -> float:
    """What importing, preparing and first checking have taken so far. A longer job would not spend more on those."""
    return sum(each.setup_seconds - each.audit_seconds + each.first_audit_seconds for each in CONTEXTS)
