"""Real images for the vision models: an image folder, or CIFAR-10 as it is distributed."""

from __future__ import annotations

import os
import pickle
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import datasets, transforms

_CIFAR_RECORD = 1 + 3 * 32 * 32
_SAMPLES_PER_EPOCH = 1 << 20


class _ArrayUnpickler(pickle.Unpickler):
    """CIFAR-10's batches are pickles. Only what builds an array is allowed, so a data file cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        is_array = module.startswith("numpy") and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype")
        if not is_array and (module, name) != ("_codecs", "encode"):
            raise pickle.UnpicklingError(f"not a CIFAR-10 batch: it refers to {module}.{name}")
        return super().find_class(module, name)


class _Cifar10(Dataset):  # type: ignore[type-arg]
    classes = range(10)

    def __init__(self, files: list[Path], transform: Any) -> None:
        self._records = torch.cat([self._read(file) for file in files])
        self._transform = transforms.Compose([transforms.ToPILImage(), transform])

    @staticmethod
    def _read(file: Path) -> torch.Tensor:
        if file.suffix == ".bin":
            return torch.frombuffer(bytearray(file.read_bytes()), dtype=torch.uint8).view(-1, _CIFAR_RECORD)
        with file.open("rb") as stream:
            batch = {os.fsdecode(key): value for key, value in _ArrayUnpickler(stream, encoding="bytes").load().items()}
        return torch.cat([torch.tensor(batch["labels"], dtype=torch.uint8)[:, None], torch.tensor(batch["data"])], 1)

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        record = self._records[index]
        return self._transform(record[1:].view(3, 32, 32)), int(record[0])


def image_loader(folder: str, side: int, batch_size: int, *, training: bool) -> tuple[Any, torch.Tensor, int]:
    """This instance's loader, a batch for the accuracy gate, and the number of classes."""
    root = Path(folder)
    crop = [transforms.Resize(side), transforms.CenterCrop(side)]
    augment = [transforms.RandomResizedCrop(side), transforms.RandomHorizontalFlip()]
    normalise = [transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.25] * 3)]
    transform = transforms.Compose((augment if training else crop) + normalise)
    cifar_files = sorted(root.glob("data_batch_*")) or sorted(root.glob("cifar-10*/data_batch_*"))
    if cifar_files:
        dataset = _Cifar10(cifar_files, transform)
    else:
        dataset = datasets.ImageFolder(root / "train" if (root / "train").is_dir() else root, transform)
    instance, instances = int(os.environ["TUNE_INSTANCE"]), int(os.environ["TUNE_INSTANCES"])
    # One long epoch: restarting the workers of a small data set would be most of what is measured.
    order = RandomSampler(dataset, True, _SAMPLES_PER_EPOCH, torch.Generator().manual_seed(instance))
    size = batch_size // instances if training else batch_size
    workers = int(os.environ.get("TUNE_LOADER_WORKERS", "0"))
    held_out = torch.stack([dataset[index % len(dataset)][0] for index in range(size)])
    return DataLoader(dataset, size, sampler=order, num_workers=workers, drop_last=True), held_out, len(dataset.classes)
