"""Loads a trained adapter as any peft adapter is loaded, and has it continue a text."""

import sys

from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

folder, text = sys.argv[1:]
net = AutoPeftModelForCausalLM.from_pretrained(folder)
tokenizer = AutoTokenizer.from_pretrained(net.peft_config["default"].base_model_name_or_path)
tokens = net.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=30, no_repeat_ngram_size=3)
print(tokenizer.decode(tokens[0]))
