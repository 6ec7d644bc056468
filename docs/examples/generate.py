"""Greedy text generation on XLA, with the KV cache as the program's state.

    python docs/examples/generate.py "What is the capital of France?"

One module, with a dynamic length, reads the prompt and then each new token.
"""

import argparse
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import fxhlo

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def with_static_cache(model: torch.nn.Module, length: int) -> torch.nn.Module:
    model.generation_config.update(use_cache=True, cache_implementation="static")
    return TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=length)


def import_decoder(decoder: torch.nn.Module, length: int, *, strict: bool = False) -> fxhlo.Program:
    example = {"input_ids": torch.tensor([[1, 2]]), "cache_position": torch.arange(2)}
    tokens = torch.export.Dim("tokens", min=1, max=length - 1)
    shapes = {"input_ids": {1: tokens}, "cache_position": {0: tokens}}
    return fxhlo.import_program(torch.export.export(decoder, (), example, dynamic_shapes=shapes, strict=strict))


def generate(decoder: Callable[..., torch.Tensor], prompt: list[int], count: int) -> list[int]:
    tokens, seen = list(prompt), 0
    for _ in range(count):
        logits = decoder(input_ids=torch.tensor([tokens[seen:]]), cache_position=torch.arange(seen, len(tokens)))
        seen = len(tokens)
        tokens.append(int(logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def main() -> None:
    parser = argparse.ArgumentParser(description="Generate text on XLA, and compare it with eager PyTorch.")
    parser.add_argument("prompt", nargs="?", default="Explain in one paragraph what a compiler does.")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    parser.add_argument("--strict", action="store_true", help="export through Dynamo")
    call = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    chat = [{"role": "user", "content": call.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    length = len(prompt) + call.tokens
    decoder = with_static_cache(model, length)

    ours = generate(import_decoder(decoder, length, strict=call.strict), prompt, call.tokens)
    print(tokenizer.decode(ours))
    with torch.no_grad():
        if ours != generate(decoder, prompt, call.tokens):
            raise SystemExit("Eager PyTorch gives other tokens.")
    print(f"\nAll {len(ours)} tokens equal eager PyTorch's.")


if __name__ == "__main__":
    main()
