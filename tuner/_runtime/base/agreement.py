"""How well an int8 model does what the original is for, and how well it must."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tuner._runtime.base.messages import Message
from tuner._runtime.base.tolerance import Tolerance

LABELS, ORDER, EMBEDDINGS, WORDS = "labels", "order", "embeddings", "words"
REQUIRED = {LABELS: 0.99, ORDER: 0.98, EMBEDDINGS: 0.995, WORDS: 0.95}
# With fewer inputs, an agreement says too little to take the place of the tolerance.
FEWEST_INPUTS = 64
# Where the task or the user's accuracy decides, outputs may move this far. Further is a fault, whatever the score.
GROSS_ERROR = 0.5
GROSS = Tolerance(GROSS_ERROR, is_lossy=True)
# The folder of judged models beside an env file, and the file in which each has its agreement.
INT8_FOLDER, AGREEMENT_FILE = "int8", "agreement.json"
# Standard errors, for a one-sided bound of 95%.
_BOUND = 1.645
_PHRASES = {
    LABELS: "the same top label for {:.1%}",
    ORDER: "the same order for {:.1%} of the pairs",
    EMBEDDINGS: "a mean cosine of {:.4f}",
    WORDS: "the same next token for {:.1%}",
}


@dataclass(frozen=True)
class Agreement(Message):
    task: str
    value: float
    # The least that it is, with 95% confidence.
    bound: float
    inputs: int
    # For embeddings: the share of the inputs whose nearest neighbour among the others stays the same.
    neighbours: float | None = None
    # Names the stored model that it is about, and that model's contents.
    model: str | None = None

    def describe(self) -> str:
        bound = f"{self.bound:.4f}" if self.task == EMBEDDINGS else f"{self.bound:.1%}"
        neighbours = "" if self.neighbours is None else f" {self.neighbours:.0%} kept their nearest neighbour."
        return (
            f"Against fp32, on {self._counted} that it was not calibrated on, int8 gave "
            f"{_PHRASES[self.task].format(self.value)} (at least {bound}, with 95% confidence).{neighbours}"
        )

    def shortfall(self) -> str:
        phrase = _PHRASES[self.task].format(self.value)
        return f"on {self._counted} int8 gave {phrase}, and it must give {REQUIRED[self.task]:g}"

    @property
    def _counted(self) -> str:
        return f"{self.inputs} tokens of fp32's text" if self.task == WORDS else f"{self.inputs} inputs"


def is_judged_otherwise(agreement: Agreement | None, is_widened: bool) -> bool:
    """By its task, or against fp32 where the original has 16 bits. The original then bounds only a gross error."""
    return is_widened or bool(agreement and agreement.model)


def bounds_of_share(share: float, count: int, errors: float = _BOUND) -> tuple[float, float]:
    """Wilson's interval."""
    weight = errors * errors / count
    reach = math.sqrt(weight * share * (1 - share) + weight * weight / 4)
    return (share + weight / 2 - reach) / (1 + weight), (share + weight / 2 + reach) / (1 + weight)


def bounds_of_mean(mean: float, deviation: float, count: int, errors: float = _BOUND) -> tuple[float, float]:
    reach = errors * deviation / math.sqrt(count)
    return mean - reach, mean + reach
