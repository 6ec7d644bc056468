"""Shrink each causal and sequence-to-sequence type of `transformers`, and compare a generator's tokens with eager's."""

import argparse
import gc
import logging
import random
import re
import sys
import time
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

sys.path.insert(0, str(Path(__file__).parent))

import fxhlo
from fxhlo.generation import exporting, probe  # noqa: F401 (loaded before the workers fork)
from shrinking import shrunk_type
from support import compiling_quickly

from .conformance.outcomes import Outcome, Status, merge_results, read_results
from .conformance.workers import run_all

TYPES = {
    **{("causal", name): kind for name, kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()},
    **{("seq2seq", name): kind for name, kind in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES.items()},
}
# The prompt takes two chunks, and the text outgrows a shrunk model's sliding window.
SIZES = dict(batch=2, max_length=24, chunk=8)
GREEDY = dict(max_new_tokens=8, min_new_tokens=8, do_sample=False, num_beams=1)
TYPES_PER_PROCESS = 40


def prompts(is_padded):
    ids, mask = torch.randint(4, 90, (2, 11), generator=torch.Generator().manual_seed(1)), torch.ones(2, 11).long()
    mask[1, : 3 * is_padded] = 0
    return dict(input_ids=ids, attention_mask=mask)


def lively(model):
    """With the usual small weights, a model repeats one token whatever its cache holds."""
    with torch.no_grad():
        for weight in model.parameters():
            if weight.dim() > 1 and weight.requires_grad and weight.is_floating_point():
                weight.normal_(std=1.5 * max(weight.shape[-1], 16) ** -0.5)
    if model.config.is_encoder_decoder and model.generation_config.decoder_start_token_id is None:
        model.generation_config.decoder_start_token_id = 2
    logits = model.generate(**prompts(False), **GREEDY, output_logits=True, return_dict_in_generate=True).logits
    if any(each.isnan().any() for each in logits):
        raise ArithmeticError("eager gives NaN")


def shrunk(kind, name):
    architecture = getattr(transformers, TYPES[kind, name])
    if architecture.config_class.model_type in transformers.CONFIG_MAPPING:
        name = architecture.config_class.model_type  # the language model of a type that has other parts too
    is_encoder = kind == "causal" and hasattr(transformers.CONFIG_MAPPING[name], "is_decoder")
    return shrunk_type(name, lively, architecture, **{"is_decoder": True} if is_encoder else {})


def compare(model, only_proof):
    if only_proof:
        probe.steps_for(model, **SIZES)
        return Status.PASS, ""
    generator = fxhlo.export_generator(model, **SIZES)
    given = prompts(generator.layout.takes_padding)
    ours, theirs = generator.generate(**given, **GREEDY), model.generate(**given, **GREEDY)
    if not ours.equal(theirs):
        return Status.WRONG, f"{ours[:, -8:].tolist()}, but eager gives {theirs[:, -8:].tolist()}"
    remark = "" if generator.layout.takes_padding else ", without padding"
    return Status.PASS, f"{len(theirs[:, -8:].unique())} distinct tokens, chunk {generator.layout.chunk}{remark}"


def try_type(kind, name, only_proof):
    start = time.process_time()
    try:
        model = shrunk(kind, name)
    except Exception as error:
        return Outcome(Status.LEFT_OUT, " ".join(str(error).split())[:600])
    try:
        status, detail = compare(model, only_proof)
    except (fxhlo.UnsupportedError, fxhlo.InputError) as error:
        status, detail = Status.REFUSED, " ".join(str(error).split())[:600]
    return Outcome(status, detail, round(time.process_time() - start, 1))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.generation_sweep", description=__doc__)
    add = parser.add_argument
    add("-k", default="", metavar="REGEX", help="only the types in whose name this is found")
    add("--results", type=Path, default=Path(__file__).parents[1] / "build/generation.json")
    add("--missing", action="store_true", help="only what has no result yet")
    add("--failed", action="store_true", help="only what has failed; both flags may be given")
    add("--only-proof", action="store_true", help="stop before the import, once the cache is proved in eager")
    add("--jobs", type=int, default=1, help="how many processes to use")
    call = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    gc.set_threshold(50_000, 20, 20)
    gc.freeze()

    def is_wanted(task):
        return (
            (call.missing or not call.failed)
            if task not in results
            else (call.failed and results[task].failed) or not (call.failed or call.missing)
        )

    results, chosen = read_results(call.results), [task for task in TYPES if re.search(call.k, task[1])]
    random.Random(0).shuffle(chosen)
    tasks = [(*task, call.only_proof) for task in chosen if is_wanted(task)]
    with compiling_quickly():
        for start in range(0, len(tasks), size := TYPES_PER_PROCESS * call.jobs):
            for task, outcome in run_all(try_type, tasks[start : start + size], call.jobs, 200):
                merge_results(call.results, {task[:2]: outcome})
                print(*task[:2], f"{outcome.status} ({outcome.seconds} s):", outcome.detail, flush=True)
    results = read_results(call.results)
    counts = Counter(results[task].status for task in chosen if task in results)
    print(", ".join(f"{count} {status}" for status, count in counts.items()))
    return int(Status.WRONG in counts)


if __name__ == "__main__":
    sys.exit(main())
