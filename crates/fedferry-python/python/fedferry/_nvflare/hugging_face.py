"""Lets a trainer under NVFlare's `patch()` for Hugging Face go on in a new process.

That starts each round from the checkpoint of the round before, but knows of it only in memory. So each is also kept in
the trainer's `state_dir()`.
"""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

from fedferry import client

KEPT = "hugging-face"


def adapt(api: Any) -> None:
    class TaskState(api._HFTaskState):  # type: ignore[misc]
        last_checkpoint_path: str | None

        def _prepare_train_call(self, *arguments: Any) -> None:
            if self.restore_state and self.last_checkpoint_path is None:
                found = _bring_back(Path(self._output_dir())) if self.rank == 0 else None
                if found := api._broadcast_object(found):
                    self.last_checkpoint_path = str(found)
                    self.last_completed_global_step = int(found.name.removeprefix("checkpoint-"))
            super()._prepare_train_call(*arguments)

        def on_train_begin(self, state: Any) -> None:
            super().on_train_begin(state)
            _follow_schedule(self.trainer.lr_scheduler)

        def _send_fl_model(self, *arguments: Any) -> None:
            if self.restore_state and self.task_kind == api.TASK_TRAIN and self.last_checkpoint_path:
                # Each rank adds a file of its own to the checkpoint.
                api._barrier()
                if self.rank == 0:
                    checkpoint = Path(self.last_checkpoint_path)
                    shutil.copytree(checkpoint, client.state_dir() / KEPT / checkpoint.name)
            super()._send_fl_model(*arguments)

    api._HFTaskState = TaskState


def _bring_back(output_dir: Path) -> Path | None:
    """Returns a copy of the kept checkpoint, since NVFlare may write into it."""
    previous = client.previous_state_dir()
    kept = next(previous.glob(f"{KEPT}/*"), None) if previous else None
    return shutil.copytree(kept, output_dir / kept.name, dirs_exist_ok=True) if kept else None


def _follow_schedule(scheduler: Any) -> None:
    """A checkpoint has the rate of its own schedule, which ended at 0 if rounds have been added since."""
    if hasattr(scheduler, "lr_lambdas"):
        rates = zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=True)
        scheduler._last_lr = [base * factor(scheduler.last_epoch) for base, factor in rates]
        for group, rate in zip(scheduler.optimizer.param_groups, scheduler._last_lr, strict=True):
            group["lr"] = rate
