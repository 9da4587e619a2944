"""Writes an untrained LoRA adapter for the job's language model into the folder `model`."""

import tomllib
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

base = tomllib.loads(Path("job.toml").read_text())["config"]["base"]
torch.manual_seed(0)
settings = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True)
get_peft_model(AutoModelForCausalLM.from_pretrained(base), settings).save_pretrained("model")
