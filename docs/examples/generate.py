"""A language model writes text from static StableHLO modules, and eager PyTorch writes the same.

python docs/examples/generate.py "What is the capital of France?"
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import fxhlo

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
chat = [{"role": "user", "content": " ".join(sys.argv[1:]) or "Explain in one paragraph what a compiler does."}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")

generator = fxhlo.export_generator(model, max_length=256)
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
tokens = generator.generate(**prompt, max_new_tokens=32, streamer=streamer)

if not tokens.equal(model.generate(**prompt, max_new_tokens=32)):
    raise SystemExit("Eager PyTorch gives other tokens.")
print("The tokens equal eager PyTorch's.")
