"""Charges each step of an Opacus trainer to its site's ledger, and gives it the system's randomness."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping, DPPerLayerOptimizer
from opacus.utils.uniform_sampler import UniformWithReplacementSampler

from fedferry import client
from fedferry._native import Error

__all__ = ["attach"]

# Others split their noise among processes or spend some of it on clipping, which the ledger would not count.
_OPTIMIZERS = (DPOptimizer, DPPerLayerOptimizer, DPOptimizerFastGradientClipping)
# Noise is made for so many values at a time.
_PIECE = 1 << 20


def attach(optimizer: Any, loader: Any, dataset: str) -> None:
    """Takes the optimizer and the loader that `make_private` has returned, and one of the job's datasets.

    From then on each step is charged before its noise is added, with the settings that it really has. One that would
    pass the budget raises `fedferry.BudgetSpent`. Noise and sampling ignore every seed, since whoever knows a job's
    seed could take the noise off again.
    """
    client.dataset(dataset)
    if type(optimizer) not in _OPTIMIZERS:
        raise Error(
            f"attach() cannot count the steps of a {type(optimizer).__name__}; pass the optimizer that "
            "make_private returns, in one process and with a fixed clipping norm"
        )
    if "add_noise" in vars(optimizer):
        raise Error("the optimizer is attached already, or makes its noise in a way of its own; attach it once")
    sampler = _poisson_sampler_of(loader)
    add_no_noise, signal_unseen = optimizer.add_noise, optimizer.signal_skip_step

    def add_noise() -> None:
        noise_multiplier = optimizer.noise_multiplier
        if hasattr(optimizer, "_adjusted_noise_multiplier"):
            raise Error("attach() cannot count adaptive clipping; use a fixed clipping norm")
        if optimizer.accumulated_iterations > 1 or sampler.unused < 1:
            raise Error("each step needs one batch of its own from the attached loader, and this one has not")
        sampler.unused -= 1
        client.spend_privacy(dataset, noise_multiplier=noise_multiplier, sample_rate=sampler.charged_rate(), steps=1)
        for parameter in optimizer.params:
            # In place, since Opacus marks that very tensor to see whether the gradients have been cleared.
            parameter.summed_grad.copy_(_noised(parameter.summed_grad, noise_multiplier * optimizer.max_grad_norm))
        optimizer.noise_multiplier = 0.0
        try:
            add_no_noise()
        finally:
            optimizer.noise_multiplier = noise_multiplier

    def signal_skip_step(do_skip: bool = True) -> None:
        sampler.is_step_put_off = do_skip
        signal_unseen(do_skip)

    optimizer.add_noise = add_noise
    optimizer.signal_skip_step = signal_skip_step


class _SystemSampler(UniformWithReplacementSampler):  # type: ignore[misc]
    """Opacus's Poisson sampling, with the system's randomness."""

    # Batches that have been drawn, and that no step has had.
    unused = 0
    # Whether the gradients of the latest batch wait for more.
    is_step_put_off = False

    def __iter__(self) -> Iterator[list[int]]:
        for _ in range(len(self)):
            if self.is_step_put_off:
                raise Error("a step cannot span several batches; use one larger batch, and a BatchMemoryManager")
            self.unused += 1
            yield np.flatnonzero(_uniform(self.num_samples) < self.sample_rate).tolist()

    def charged_rate(self) -> float:
        """Opacus counts one over an epoch's length, which rounding can make more than the rate."""
        is_epoch = len(self) == int(1 / self.sample_rate)
        return float(max(self.sample_rate, 1 / len(self)) if is_epoch else self.sample_rate)


def _poisson_sampler_of(loader: Any) -> _SystemSampler:
    sampler: Any = getattr(loader, "batch_sampler", None)
    # A BatchMemoryManager's loader splits the batches of another sampler.
    if type(sampler).__name__ == "BatchSplittingSampler":
        sampler = sampler.sampler
    if type(sampler) not in (UniformWithReplacementSampler, _SystemSampler):
        raise Error(
            "the loader does not use Poisson sampling, which the count assumes; pass the loader that make_private "
            "returns, with poisson_sampling=True"
        )
    # A loader's sampler cannot be replaced once it is made.
    sampler.__class__ = _SystemSampler
    return sampler  # type: ignore[no-any-return]


def _uniform(count: int) -> npt.NDArray[np.float64]:
    """Between 0 and 1, and never either."""
    whole = np.frombuffer(os.urandom(8 * count), dtype=np.uint64) >> np.uint64(12)
    return (whole.astype(np.float64) + 0.5) / 2.0**52


def _noised(gradient: Any, deviation: float) -> Any:
    """It is summed in 64 bits and rounded once, so the gaps between the noise's own values do not show."""
    noised = gradient.detach().flatten().clone()
    for piece in noised.split(_PIECE):
        noise = torch.special.ndtri(torch.from_numpy(_uniform(len(piece))))
        piece.copy_(piece.cpu().double() + deviation * noise)
    return noised.view_as(gradient)
