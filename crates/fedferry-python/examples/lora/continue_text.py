"""Loads a trained adapter as any peft adapter is loaded, and has it continue a text."""

import sys

from peft import PeftConfig, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

folder, text = sys.argv[1:]
base = PeftConfig.from_pretrained(folder).base_model_name_or_path
net = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder)
tokenizer = AutoTokenizer.from_pretrained(base)
tokens = net.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=30, no_repeat_ngram_size=3)
print(tokenizer.decode(tokens[0]))
