"""A server workflow that sends one site what only the Client API's own executor can take, and checks the answers."""

from collections import OrderedDict

import numpy as np
from nvflare.apis.controller_spec import Task
from nvflare.apis.dxo import DXO, DataKind, from_shareable
from nvflare.apis.impl.controller import Controller


class Probe(Controller):
    def __init__(self, codes):
        super().__init__()
        self.codes = codes

    def start_controller(self, fl_ctx):
        pass

    def stop_controller(self, fl_ctx):
        pass

    def process_result_of_unknown_task(self, client, task_name, client_task_id, result, fl_ctx):
        pass

    def control_flow(self, abort_signal, fl_ctx):
        control = np.arange(1_000_000, dtype="f4")
        for number, code in enumerate(self.codes):
            params = {"z": np.array([5, 7], "f4"), "trees": 3, "a": [np.ones(2, "i2"), {"b": np.zeros(1)}]}
            data = DXO(DataKind.WEIGHTS, params, {"control": OrderedDict(z=control), "number": number}).to_shareable()
            answers = []
            task = Task(
                "fit",
                data,
                result_received_cb=lambda client_task, fl_ctx, keep=answers.append: keep(client_task.result),
            )
            self.broadcast_and_wait(task, fl_ctx, min_responses=1, abort_signal=abort_signal)
            assert answers[0].get_return_code() == code, (number, answers[0].get_return_code())
            if code == "OK":
                dxo = from_shareable(answers[0])
                assert (dxo.data_kind, list(dxo.data), dxo.data["trees"]) == ("WEIGHT_DIFF", ["z", "trees", "a"], 1)
                np.testing.assert_array_equal(dxo.data["z"], np.ones(2, "f4"), strict=True)
                np.testing.assert_array_equal(dxo.data["a"][0], np.zeros(2, "i2"), strict=True)
                np.testing.assert_array_equal(dxo.meta["control"]["z"], control + 1, strict=True)
