"""Plain Optuna searches, to stand beside ours."""

import optuna


def plain_search(machine, values, trials, sampler, resolve=dict):
    """The settings of the best trial. `resolve` gives None for a combination that cannot run."""
    study = optuna.create_study(sampler=sampler)
    best = (float("inf"), None)
    for _ in range(trials):
        trial = study.ask()
        settings = resolve({name: listed[_suggest_index(trial, name, listed)] for name, listed in values.items()})
        if settings is None:
            study.tell(trial, state=optuna.trial.TrialState.FAIL)
            continue
        cost = machine.run(settings)
        study.tell(trial, cost)
        best = min(best, (cost, settings), key=lambda pair: pair[0])
    return best[1]


def _suggest_index(trial, name, listed):
    if all(type(value) is int for value in listed):
        return trial.suggest_int(name, 0, len(listed) - 1)
    return trial.suggest_categorical(name, range(len(listed)))
