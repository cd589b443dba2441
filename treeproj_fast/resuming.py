"""What a training needs to end the same after a kill: seeds, and its optimiser as named tensors."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor


def seed_from(*key: object) -> int:
    """A seed that follows from ``key``, such as a run's seed and a step, in any process."""
    return random.Random(repr(key)).getrandbits(63)


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Within it torch's generators start from ``seed``; the caller's are put back afterwards.

    They are the CPU's and ``device``'s, or with no device every GPU's.
    """
    gpus: list[torch.device] = [device] if device and device.type == "cuda" else []
    if device is None:
        gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield


@contextmanager
def repeatable(device: torch.device) -> Iterator[None]:
    """On a GPU, torch's own sums then have a fixed order too."""
    if device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def optimiser_state(optimiser: torch.optim.Optimizer) -> dict[str, Tensor]:
    states = optimiser.state_dict()["state"]
    return {f"{at}.{key}": value for at, state in states.items() for key, value in state.items()}


def restore_optimiser(optimiser: torch.optim.Optimizer, tensors: Mapping[str, Tensor]) -> None:
    states: dict[int, dict[str, Tensor]] = {}
    for name, value in tensors.items():
        at, key = name.split(".")
        states.setdefault(int(at), {})[key] = value
    optimiser.load_state_dict(optimiser.state_dict() | {"state": states})
