"""Lets a trainer under NVFlare's `patch()` for Lightning go on in a new process.

That carries the optimisers, their schedules and the counts of epochs and steps from round to round, but only in memory.
So they are also kept in the trainer's `state_dir()`.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from pytorch_lightning import Callback

from fedferry import client

KEPT = "lightning.pt"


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
        self._is_new = True

    def on_fit_start(self, trainer: Any, _: Any) -> None:
        if self._is_new:
            self._is_new = False
            if state := trainer.strategy.broadcast(_kept() if trainer.is_global_zero else None):
                self._restore(trainer, state)

    def _restore(self, trainer: Any, state: dict[str, Any]) -> None:
        if restorer := _callback(trainer, self._restorer):
            vars(restorer).update(state["restorer"])
        trainer.fit_loop.load_state_dict(state["loop"])
        # The last round has run to its end, so there is no half epoch to catch up on.
        trainer.fit_loop.restarting = False
        exchange = _callback(trainer, self._exchange)
        if not exchange._update_fit_loop:
            return
        if (trainer.max_epochs or 0) > 0:
            exchange.max_epochs_per_round = trainer.max_epochs
            trainer.fit_loop.max_epochs += trainer.current_epoch
        if trainer.max_steps > 0:
            exchange.max_steps_per_round = trainer.max_steps
            trainer.fit_loop.epoch_loop.max_steps += trainer.global_step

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
        torch.save({"restorer": restorer, "loop": trainer.fit_loop.state_dict()}, client.state_dir() / KEPT)


def _kept() -> Any:
    previous = client.previous_state_dir()
    if not (previous and (previous / KEPT).exists()):
        return None
    # This trainer has written it, and a schedule's state may hold any object.
    return torch.load(previous / KEPT, map_location="cpu", weights_only=False)
