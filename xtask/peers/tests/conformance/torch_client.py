import copy
import sys

import nvflare.client as flare
import torch
from net import Net, data
from nvflare.app_common.app_constant import AlgorithmConstants, ModelName
from nvflare.client.tracking import SummaryWriter

RATE = 0.1

flare.init()
net, writer, (x, y) = Net(), SummaryWriter(), data(flare.get_site_name())
trained = None
if scaffold := "--scaffold" in sys.argv:
    from nvflare.app_opt.pt.scaffold import PTScaffoldHelper

    helper = PTScaffoldHelper()
    helper.init(net)

while flare.is_running():
    model = flare.receive()
    if flare.is_submit_model():
        assert model.params is None and model.meta["submit_model_name"] == ModelName.BEST_MODEL
        flare.send(flare.FLModel(params=trained))
        continue
    names = model.params if "--by-name" in sys.argv else net.state_dict()
    net.load_state_dict(dict(zip(names, model.params.values(), strict=True)))
    with torch.no_grad():
        scores = {"accuracy": -(net.eval()(x) - y).square().mean().item()}
    if flare.is_evaluate():
        flare.send(flare.FLModel(metrics=scores))
        continue

    start, meta = copy.deepcopy(net), {"NUM_STEPS_CURRENT_ROUND": int(flare.get_site_name()[-1])}
    if scaffold:
        helper.load_global_controls(model.meta[AlgorithmConstants.SCAFFOLD_CTRL_GLOBAL])
        controls = helper.get_params()
    optimizer = torch.optim.SGD(net.parameters(), RATE)
    for step in range(3):
        optimizer.zero_grad()
        loss = (net.train()(x) - y).square().mean()
        loss.backward()
        optimizer.step()
        if scaffold:
            helper.model_update(net, RATE, *controls)
        writer.add_scalar("loss", loss.item(), 3 * model.current_round + step)
    if scaffold:
        helper.terms_update(net, RATE, *controls, start)
        meta[AlgorithmConstants.SCAFFOLD_CTRL_DIFF] = helper.get_delta_controls()
    trained = copy.deepcopy(net.state_dict())
    flare.send(flare.FLModel(params=net.state_dict(), metrics=scores, meta=meta))
