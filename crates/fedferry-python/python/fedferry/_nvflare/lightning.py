"""Lets a trainer under NVFlare's `patch()` for Lightning go on in a new process.

That carries the optimisers, their schedules and the counts of epochs and steps from round to round, but only in memory.
So they are also kept in the trainer's `state_dir()`.
"""

from __future__ import annotations

import functools
from operator import attrgetter
from typing import Any

import torch
from pytorch_lightning import Callback

from fedferry import client

KEPT = "lightning.pt"
# Those of the fit loop. Loading its whole state would have it catch up on a half epoch, where a new round begins one.
COUNTERS = [
    "epoch_progress",
    "epoch_loop.batch_progress",
    "epoch_loop.scheduler_progress",
    "epoch_loop.automatic_optimization.optim_progress",
    "epoch_loop.manual_optimization.optim_step_progress",
]


def adapt(api: Any) -> None:
    theirs = api.patch

    @functools.wraps(theirs)
    def patch(trainer: Any, *arguments: Any, **named: Any) -> None:
        theirs(trainer, *arguments, **named)
        if not _callback(trainer, KeepState):
            # First, since NVFlare's callbacks restore and send.
            trainer.callbacks.insert(0, KeepState(api))

    api.patch = patch


def _callback(trainer: Any, kind: type) -> Any:
    return next((it for it in trainer.callbacks if isinstance(it, kind)), None)


class KeepState(Callback):  # type: ignore[misc]
    def __init__(self, api: Any) -> None:
        self._exchange, self._restorer = api.FLCallback, api.RestoreState
        # The trainer's `max_epochs` and `max_steps` as the script has set them, from the first fit on.
        self._per_round: tuple[int, int] | None = None

    def on_fit_start(self, trainer: Any, _: Any) -> None:
        if self._per_round is None:
            self._per_round = (trainer.max_epochs or -1, trainer.max_steps)
            if state := trainer.strategy.broadcast(_kept() if trainer.is_global_zero else None):
                self._restore(trainer, state)
        # NVFlare raises these from their values in the last round, and so doubles `max_steps` each time.
        if _callback(trainer, self._exchange)._update_fit_loop:
            epochs, steps = self._per_round
            if epochs > 0:
                trainer.fit_loop.max_epochs = trainer.current_epoch + epochs
            if steps > 0:
                trainer.fit_loop.epoch_loop.max_steps = trainer.global_step + steps

    def _restore(self, trainer: Any, state: dict[str, Any]) -> None:
        if restorer := _callback(trainer, self._restorer):
            vars(restorer).update(state["restorer"])
        for name, counts in state["counters"].items():
            attrgetter(name)(trainer.fit_loop).load_state_dict(counts)

    def on_train_end(self, trainer: Any, _: Any) -> None:
        if not (trainer.is_global_zero and _callback(trainer, self._exchange)._is_training):
            return
        restorer = {}
        if _callback(trainer, self._restorer):
            restorer = {
                "optimizer_states": [it.state_dict() for it in trainer.optimizers],
                "scaler_states": [trainer.scaler.state_dict()] if trainer.scaler else [],
                "lr_scheduler_states": [it.scheduler.state_dict() for it in trainer.lr_scheduler_configs],
            }
        counters = {name: attrgetter(name)(trainer.fit_loop).state_dict() for name in COUNTERS}
        torch.save({"restorer": restorer, "counters": counters}, client.state_dir() / KEPT)


def _kept() -> Any:
    previous = client.previous_state_dir()
    if not (previous and (previous / KEPT).exists()):
        return None
    # This trainer has written it, and a schedule's state may hold any object.
    return torch.load(previous / KEPT, map_location="cpu", weights_only=False)
