import torch
import transformers


class TinyGpt(transformers.GPT2LMHeadModel):
    def __init__(self):
        torch.manual_seed(0)
        sizes = {"vocab_size": 16, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}
        tokens = {"bos_token_id": 0, "eos_token_id": 0}
        super().__init__(transformers.GPT2Config(**sizes, **tokens, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))
