"""Greedy decoding from a saved decoder-only generator, with NumPy, safetensors and IREE, as docs/generation.md says.

python docs/examples/drive_folder.py FOLDER NEW_TOKENS ID...
"""

import json
import sys
from pathlib import Path

import numpy as np
from iree import compiler, runtime
from safetensors.numpy import load_file

folder, count, text = Path(sys.argv[1]), int(sys.argv[2]), [*map(int, sys.argv[3:])]
manifest = json.loads((folder / "manifest.json").read_text())
settings, modules = manifest["generation"], {each["entry_point"]: each for each in manifest["modules"]}
stored = {}
for file in {weight["file"] for weight in manifest["weights"].values()}:
    stored |= load_file(folder / file)


def compiled(module):
    source = (folder / module["folder"] / "module.mlir").read_text()
    flags = ["--iree-llvmcpu-target-cpu=host"]
    binary = compiler.compile_str(source, target_backends=["llvm-cpu"], input_type="stablehlo", extra_args=flags)
    return runtime.load_vm_flatbuffer(binary, driver="local-sync").main


def call(name, tokens):
    ids = np.tile(tokens, (settings["batch"], 1))
    given = {"input_ids": ids, "attention_mask": np.ones_like(ids), "tokens": np.array(len(tokens))}
    arguments = []
    for slot in modules[name]["arguments"]:
        array = (given if slot["role"] in ("input", "size") else stored)[slot["name"]]
        if "padded_shape" in slot:
            array = np.pad(array, [(0, room - size) for room, size in zip(slot["padded_shape"], array.shape)])
        arguments.append(array.astype(slot["dtype"], copy=False))
    results = [np.array(result) for result in functions[name](*arguments)]
    stored.update({state: results[position] for state, position in modules[name]["state"].items()})
    return results[0][0]


functions = {name: compiled(module) for name, module in modules.items()}
for start in range(0, len(text), settings["chunk"]):
    piece = text[start : start + settings["chunk"]]
    logits = call("prefill" if len(piece) > 1 else "decode", piece)
for _ in range(min(count, settings["max_length"] - len(text))):
    text.append(int(logits.argmax()))
    if text[-1] in np.ravel(settings["config"].get("eos_token_id", [])):
        break
    logits = call("decode", text[-1:])
print(*text)
