"""From `--sampler` to a sampler."""

from optuna.samplers import BaseSampler, GPSampler, RandomSampler, TPESampler

from tuner._study.ledger import Ledger
from tuner._study.sampling.candidates import Candidates
from tuner._study.sampling.default_sampler import DefaultSampler
from tuner._study.sampling.other_sampler import OtherSampler
from tuner._study.sampling.space_sampler import SpaceSampler

_OPTUNAS = {"tpe": TPESampler, "gp": GPSampler, "random": RandomSampler}


def sampler_for(
    wanted: str | BaseSampler, candidates: Candidates, total: int, seed: int, ledger: Ledger
) -> SpaceSampler:
    if wanted == "tune":
        return DefaultSampler(candidates, total, ledger)
    # numpy takes no negative seed.
    return OtherSampler(candidates, _OPTUNAS[wanted](seed=seed % 2**32) if isinstance(wanted, str) else wanted)
