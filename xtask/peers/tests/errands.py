"""A server workflow for the tests. It sends one site each kind of task, and fails unless the answers are right."""

import numpy as np
from nvflare.app_common.abstract.fl_model import FLModel, ParamsType
from nvflare.app_common.workflows.model_controller import ModelController
from nvflare.fuel.utils import fobs


def flat(params, prefix=""):
    for key, value in params.items():
        yield from flat(value, f"{prefix}{key}/") if isinstance(value, dict) else [(f"{prefix}{key}", value)]


class Errands(ModelController):
    def __init__(self, tensors, streamed=False, leave_out=None):
        super().__init__(persistor_id="")
        self.tensors, self.streamed, self.leave_out = tensors, streamed, leave_out

    def model(self):
        grid = np.arange(6 * 500_000, dtype=np.float32).reshape(6, -1)  # large enough to be sent as a datum
        params = {
            "large": grid,
            "encoder": {"layer/0": np.arange(6, dtype=np.float16).reshape(2, 3), "deep": {"count": np.array(7)}},
            "empty": np.zeros((0, 3), np.float64),
            **{f"small.{n}": np.full(3, n, np.int32) for n in range(40)},
        }
        if not self.streamed:
            params["state"] = {0: np.ones(2, np.uint8)}
        if self.tensors == "pytorch":
            import torch
            from nvflare.app_opt.pt.decomposers import TensorDecomposer

            def convert(value):
                return {k: convert(v) for k, v in value.items()} if isinstance(value, dict) else torch.from_numpy(value)

            fobs.register(TensorDecomposer)
            params = convert(params)
        elif not self.streamed:
            params |= {"transposed": grid.T, "swapped": np.arange(5, dtype=">i4"), "tied": grid}
        return params | {"note": "not a tensor", "mean": np.float64(0.5)}

    def ask(self, task, params, **meta):
        self.round += 1
        [reply] = self.send_model_and_wait(task, FLModel(params=params, current_round=self.round, meta=meta))
        return reply

    def check(self, reply, change, others):
        got, sent = dict(flat(reply.params)), dict(flat(self.model()))
        assert (got.pop("note", None), sent.pop("note")) == (others, "not a tensor")
        assert float(got.pop("mean")) == change(sent.pop("mean"))
        assert got.keys() == sent.keys() and reply.params["encoder"]["deep"].keys() == {"count"}
        assert self.streamed or reply.params["state"].keys() == {0}
        for name, value in sent.items():
            assert type(got[name]) is type(value), name
            want = np.asarray(change(np.asarray(value)))
            np.testing.assert_array_equal(np.asarray(got[name]), want, name, strict=True)

    def run(self):
        self.round = -1
        reply = self.ask("train", self.model(), points=500, leave_out=self.leave_out, salt=b"\0" * 100)
        self.check(reply, lambda value: value + 1, "not a tensor")
        assert "encoder/deep/count" in reply.meta["names"] and reply.meta["seen"]["salt"] == b"\0" * 100
        if not self.streamed:  # NVFlare's streamer cannot send a task that has no model
            self.check(self.ask("submit_model", {}), lambda value: value + 1, "not a tensor")
            assert self.ask("validate", {"w": np.arange(5.0)}).metrics == {"sum": 10.0}
        reply = self.ask("train", self.model(), difference=True)
        assert reply.params_type == ParamsType.DIFF
        self.check(reply, lambda value: np.ones_like(value + 1), None)
