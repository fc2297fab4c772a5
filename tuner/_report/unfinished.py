"""What is known of a study that has no result yet."""

from collections.abc import Iterator

from tuner._report.deploying import resume_command
from tuner._report.wording import best_trial_rows
from tuner._storage.store import Store


def so_far(store: Store) -> Iterator[str]:
    trials = store.trials()
    yield f"It has made {len(trials)} trial(s). None is confirmed, so each figure may be luck."
    yield from (f"{speedup} in trial {number}: {settings}" for speedup, number, settings in best_trial_rows(trials))
    if command := resume_command(store.typed()):
        yield from ("This command resumes it:", command)
    else:
        yield "Run its command again to finish it."
