"""Fine-tunes a language model with LoRA. The text is Python's own help, of which each site has half."""

from pydoc_data.topics import topics

import fedferry.client as flare
import torch
from fedferry.client.tracking import SummaryWriter
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from transformers import AutoModelForCausalLM, AutoTokenizer

LENGTH = 64
BATCH = 4

flare.init()
config = flare.job_config()
writer = SummaryWriter()
site = int(flare.get_site_name().rsplit("-", 1)[1])
torch.set_num_threads(1)  # the sites may share one machine

# Load the site's own text here.
text = " ".join(" ".join(list(topics.values())[site - 1 :: 2]).split())
tokens = AutoTokenizer.from_pretrained(config["base"])(text, return_tensors="pt", verbose=False).input_ids[0]
passages = tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH)
is_held_out = torch.arange(len(passages)) % 50 == 0
ours, held_out = passages[~is_held_out], passages[is_held_out]

# The same adapter as in new_adapter.py. Its values come with each task.
settings = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True)
net = get_peft_model(AutoModelForCausalLM.from_pretrained(config["base"]), settings)

while model := flare.receive():
    set_peft_model_state_dict(net, model.params)
    if flare.is_evaluate():
        with torch.no_grad():
            loss = net.eval()(held_out, labels=held_out).loss
        flare.send(flare.FLModel(metrics={"loss": loss}), weight=len(held_out))
        continue

    first_step = config["steps"] * (model.current_round or 0)
    torch.manual_seed(site + first_step)  # by round, so that a round which is repeated after a crash is the same
    optimizer = torch.optim.AdamW([it for it in net.train().parameters() if it.requires_grad], lr=config["lr"])
    for step in range(config["steps"]):
        batch = ours[torch.randint(len(ours), [BATCH])]
        loss = net(batch, labels=batch).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        writer.add_scalar("train_loss", loss, global_step=first_step + step)
    flare.send(flare.FLModel(params=get_peft_model_state_dict(net)), weight=len(ours))
