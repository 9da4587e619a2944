import nvflare.client as flare
import torch
import torch.distributed as dist
from net import Net, data
from nvflare.client.tracking import SummaryWriter

dist.init_process_group("gloo")
rank = dist.get_rank()
flare.init(rank=rank)
net, (x, y) = Net(), data(flare.get_site_name(), rank)
parallel = torch.nn.parallel.DistributedDataParallel(net)
while True:
    model = flare.receive() if rank == 0 and flare.is_running() else None
    shared = [model and model.params]
    dist.broadcast_object_list(shared)
    if not shared[0]:
        break
    net.load_state_dict(shared[0])
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    optimizer.zero_grad()
    loss = (parallel(x) - y).square().mean()
    loss.backward()
    optimizer.step()
    if rank == 0:
        SummaryWriter().add_scalar("loss", loss.item(), model.current_round)
        flare.send(flare.FLModel(params=net.state_dict(), metrics={"accuracy": -loss.item()}))
dist.destroy_process_group()
