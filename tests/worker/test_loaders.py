"""Which data sets may get other workers."""

import random

import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

from tuner._runtime.hook import loaders

SEEN = []
SCALE = 1
TALLY = {}


class Data:
    def __init__(self, load):
        self.load, self.rows, self.notes, self.gain = load, torch.arange(48.0).view(24, 2), [], 1

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return self.load(self, index)


def plain(data, index):
    sample = {"row": data.rows[index].clone()}
    sample["row"] *= data.gain * SCALE
    return sample["row"].add_(1)


def seeded(data, index):
    return torch.rand(2, generator=torch.Generator().manual_seed(index))


def notes_one(data, index):
    notes = data.notes
    if index == 20:
        notes.append(index)
    return data.rows[index]


def notes_through_a_helper(data, index):
    return notes_one(data, index)


def counts(data, index):
    data.gain += 1
    return data.rows[index] * data.gain


def writes_in_place(data, index):
    row = data.rows[index]
    row += 1
    return row.clone()


def logs(data, index):
    with open("loaded", "a") as file:
        print(index, file=file)
    return data.rows[index]


def with_own_generator():
    generator = random.Random(0)
    return lambda data, index: data.rows[index] * generator.getrandbits(4)


@pytest.fixture
def epochs(monkeypatch):
    """Two epochs' batches, the data set afterwards, and how many workers were started."""

    def run(make, workers, between=lambda data, step: None):
        with monkeypatch.context() as patch:
            patch.setattr(DataLoader, "__iter__", DataLoader.__iter__)
            patch.setattr(loaders, "STARTED", set())
            loaders.patch(workers)
            random.seed(0), torch.manual_seed(0)
            data, batches = make(), []
            loader = DataLoader(data, batch_size=4, shuffle=True)
            for _ in range(2):
                for batch in loader:
                    batches.append(repr(batch))
                    between(data, len(batches))
            return (batches, getattr(data, "notes", None)), max(count for _, count in loaders.STARTED)

    return run


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "gets_workers"),
    [
        (lambda: Data(plain), True),
        (lambda: Data(seeded), True),
        (lambda: Subset(TensorDataset(torch.arange(30)), list(range(24))), True),
        (lambda: Data(notes_one), False),
        (lambda: Data(notes_through_a_helper), False),
        (lambda: Data(counts), False),
        (lambda: Data(writes_in_place), False),
        (lambda: Data(logs), False),
        (lambda: Data(with_own_generator()), False),
        (lambda: Data(lambda data, index: SEEN.append(index) or index), False),
        (lambda: Data(lambda data, index: index + random.gauss(0, 1)), False),
        (lambda: Data(lambda data, index: torch.randn(2) if index == 20 else torch.zeros(2)), False),
    ],
)
def test_only_a_data_set_without_state_gets_workers(make, gets_workers, epochs, capsys):
    assert epochs(make, 2) == (epochs(make, None)[0], 2 * gets_workers)
    assert ("keeps its own number of workers, since" in capsys.readouterr().err) != gets_workers


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "change",
    [
        lambda data, step: setattr(data, "gain", step // 2),
        lambda data, step: data.rows.add_(step == 3),
        lambda data, step: globals().update(SCALE=1 + (3 < step < 9)),
    ],
    ids=["attribute", "tensor", "global"],
)
def test_a_change_within_an_epoch_reaches_the_very_next_batch(change, epochs):
    assert epochs(lambda: Data(plain), 2, change) == (epochs(lambda: Data(plain), None, change)[0], 2)


class Corrupt(Exception):
    def __init__(self, index, reason):
        super().__init__(f"{index}: {reason}")


def tally():
    return TALLY


def counts_unseen(data, index):
    found = tally()
    found["loaded"] += index == 20
    return found["loaded"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "load",
    [
        lambda data, index: torch.nn.functional.dropout(data.rows[index], 0.5 * (index == 20)),
        lambda data, index: data.rows[index] * torch.ones(1, requires_grad=True),
        counts_unseen,
    ],
    ids=["draws", "cannot be sent", "writes"],
)
def test_what_the_reading_misses_is_caught_in_the_worker(load, epochs):
    def make():
        TALLY["loaded"] = 0
        return Data(load)

    assert epochs(make, 2) == (epochs(make, None)[0], 2)


def test_an_exception_keeps_its_class(epochs):
    def load(data, index):
        raise Corrupt(index, "cut short")

    with pytest.raises(Corrupt):
        epochs(lambda: Data(load), 2)


@pytest.mark.parametrize(("own", "workers"), [(0, 2), (2, 0)])
def test_two_shuffled_loaders_keep_their_order(own, workers, monkeypatch):
    def pairs():
        torch.manual_seed(0)
        two = [DataLoader(torch.arange(8), 4, shuffle=True, num_workers=own) for _ in range(2)]
        return repr(list(zip(*two, strict=True)))

    want = pairs()
    monkeypatch.setattr(DataLoader, "__iter__", DataLoader.__iter__)
    loaders.patch(workers)
    assert pairs() == want


@pytest.mark.filterwarnings("ignore")
def test_torchvisions_folder_gets_workers_unless_its_transforms_are_random(epochs, tmp_path):
    vision = pytest.importorskip("torchvision")
    (tmp_path / "cats").mkdir()
    for number in range(8):
        vision.utils.save_image(torch.rand(3, 8, 8), tmp_path / f"cats/{number}.png")
    stock = vision.transforms

    def workers_with(*first):
        steps = stock.Compose([*first, stock.Resize(4), stock.ToTensor(), stock.Normalize(0.5, 0.5)])
        return epochs(lambda: vision.datasets.ImageFolder(tmp_path, steps), 2)[1]

    assert [workers_with(), workers_with(stock.RandomHorizontalFlip()), workers_with(stock.ColorJitter(1))] == [2, 0, 0]
