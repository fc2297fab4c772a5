"""Where the latest study in this folder spent its time.

python -m benchmarks.time_split [STUDY]
"""

import statistics
import sys

from tuner._storage.database import Database
from tuner._storage.store import Store

store = Store.existing(Database("sqlite:///studies/tune.db", create=False), sys.argv[1] if sys.argv[1:] else None)
seconds = store.finished_result().seconds
total = seconds["search"] + seconds["finals"]
parts = {name: seconds.get(name, 0) for name in ("import", "build", "warm-up", "measurement")}
parts["proof, references, teardown and controller"] = total - sum(parts.values())
print(f"{total:.0f} s: search {seconds['search']:.0f} s, finals {seconds['finals']:.0f} s")
print(", ".join(f"{name} {part:.0f} s" for name, part in parts.items()))
trials = store.trials()
print(f"a trial: {statistics.mean(trial.seconds for trial in trials):.1f} s")
print(f"controller between the search's trials: {seconds['search'] - sum(trial.seconds for trial in trials):.1f} s")
