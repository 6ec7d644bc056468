"""`fxhlo generate`"""

import argparse
import contextlib
import time
import wave
from typing import TYPE_CHECKING, Any

from fxhlo_tools import flags, options
from fxhlo_tools.errors import SUCCESS, UsageError
from fxhlo_tools.sources import generation, saved
from fxhlo_tools.terminal import Terminal

if TYPE_CHECKING:
    import fxhlo

SUMMARY = "write text with a language model"
EXAMPLES = """\
examples:
  fxhlo generate hf:HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?"
  fxhlo export hf:openai-community/gpt2 --task generate --max-length 128 -o gpt2
  fxhlo generate gpt2 "A compiler is" --max-new-tokens 20 --backend iree
  fxhlo generate hf:openai/whisper-tiny speech.wav"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder from fxhlo export --task generate, or hf:NAME")
    parser.add_argument("prompt", metavar="PROMPT", help="the text; for Whisper, a WAV file")
    parser.add_argument("--raw", action="store_true", help="leave out the tokenizer's chat template")
    group = parser.add_argument_group("choosing tokens (default: as the model's generation config says)")
    group.add_argument("--max-new-tokens", metavar="N", type=flags.count, help="default: as many as there is room for")
    group.add_argument("--greedy", action="store_true", help="always take the likeliest token")
    group.add_argument("--temperature", metavar="T", type=float, help="sample, at this temperature")
    group.add_argument("--top-k", metavar="K", type=flags.count, help="sample from the K likeliest tokens")
    group.add_argument("--top-p", metavar="P", type=float, help="sample from the likeliest that add up to P")
    group.add_argument("--seed", metavar="N", type=int, help="repeat the draws of an earlier run")
    group = parser.add_argument_group("for hf:NAME")
    generation.add_max_length(group)
    group.add_argument("--dtype", choices=["float16", "bfloat16", "float32", "float64"], help="cast the weights")
    options.add_arguments(parser)
    options.add_backend(parser)


def run(call: argparse.Namespace, terminal: Terminal) -> int:
    settings = _settings(call)
    with contextlib.ExitStack() as stack:
        backend = options.backend(call) or call.device
        if call.timeout:  # only on request, since each token would send the weights to the child process
            from fxhlo.backends.child import Child

            backend = stack.enter_context(Child(backend or "cpu", call.timeout, call.cache))
        if saved.is_named(call):
            generator = saved.read(call, terminal, device=None, backend=backend)[0]
        else:
            generator = generation.export(call, terminal, device=None, backend=backend)
        import fxhlo

        if not isinstance(generator, fxhlo.Generator):
            raise UsageError(f"{call.model} is no generator; make one with fxhlo export hf:NAME --task generate")
        try:
            _generate(generator, settings, call, terminal)
        except fxhlo.InputError as error:
            raise UsageError(str(error)) from error
    return SUCCESS


def _settings(call: argparse.Namespace) -> dict[str, Any]:
    sampling = {name: x for name in ("temperature", "top_k", "top_p") if (x := getattr(call, name)) is not None}
    if call.greedy and sampling:
        raise UsageError(f"--greedy does not sample, so --{min(sampling).replace('_', '-')} does not apply")
    if not sampling.get("temperature", 1) > 0:
        raise UsageError("--temperature must be above 0; --greedy takes the likeliest token")
    if not 0 <= (call.seed or 0) < 2**64:
        raise UsageError("--seed must be from 0 to 2**64 - 1")
    way = {"do_sample": bool(sampling), "num_beams": 1} if call.greedy or sampling else {}
    return sampling | way


def _generate(generator: "fxhlo.Generator", settings: Any, call: argparse.Namespace, terminal: Terminal) -> None:
    import torch

    if generator.generation_config.get("num_beams", 1) != 1 and "num_beams" not in settings:
        raise UsageError(f"{call.model} asks for beam search, which is not implemented; give --greedy or --temperature")
    tokenizer = generation.from_attachments(generator, "AutoTokenizer", call)
    inputs = _sound(generator, call) if generator.kind == "whisper" else _tokens(tokenizer, call)
    room = min(generator.layout.max_length, generator.positions or generator.layout.max_length)
    if call.max_new_tokens:
        settings |= {"max_new_tokens": call.max_new_tokens}
    else:
        settings |= {"max_new_tokens": None, "max_length": room}
    torch.seed() if call.seed is None else torch.manual_seed(call.seed)
    printer = _Printer(tokenizer, terminal)
    try:
        generator.generate(inputs, attention_mask=torch.ones_like(inputs), streamer=printer, **settings)
    finally:
        printer.finish()
    start, first, last, count = *printer.times[:2], printer.times[-1], len(printer.tokens)
    rate = f", and then {(count - 1) / (last - first):.1f} tokens a second" if count > 1 else ""
    terminal.note(f"{count} token{'s' * (count > 1)}: the first after {first - start:.1f} s{rate}")
    if printer.prompt_length + count == generator.layout.max_length and not call.max_new_tokens:
        terminal.note(f"The text has filled the generator's --max-length of {generator.layout.max_length}.")


def _tokens(tokenizer: Any, call: argparse.Namespace) -> Any:
    if tokenizer.chat_template and not call.raw:
        chat = [{"role": "user", "content": call.prompt}]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    if not (ids := tokenizer(call.prompt, return_tensors="pt")["input_ids"]).numel():
        raise UsageError("the prompt has no tokens")
    return ids


def _sound(generator: "fxhlo.Generator", call: argparse.Namespace) -> Any:
    import numpy as np

    extractor = generation.from_attachments(generator, "AutoFeatureExtractor", call)
    try:
        with wave.open(call.prompt) as file:
            form, frames = file.getparams(), file.readframes(extractor.n_samples)
    except (OSError, EOFError, wave.Error) as error:
        raise UsageError(f"cannot read {call.prompt} as a WAV file: {error}") from error
    if (form.sampwidth, form.framerate) != (2, extractor.sampling_rate) or form.nframes > extractor.n_samples:
        needed = f"16-bit samples at {extractor.sampling_rate} Hz, and last at most {extractor.chunk_length} seconds"
        raise UsageError(f"{call.prompt} must have {needed}")
    samples = np.frombuffer(frames, "<i2").reshape(-1, form.nchannels).mean(1) / 2**15
    return extractor(samples, sampling_rate=form.framerate, return_tensors="pt")["input_features"]


class _Printer:
    """A streamer. It holds back a character of which some bytes are still to come."""

    def __init__(self, tokenizer: Any, terminal: Terminal) -> None:
        self._tokenizer, self._terminal, self._printed = tokenizer, terminal, 0
        self.prompt_length, self.tokens, self.times = 0, list[int](), [time.perf_counter()]

    def put(self, tokens: Any) -> None:
        if tokens.dim() == 2:
            self.prompt_length = tokens.shape[1]
            return
        self.times.append(time.perf_counter())
        self.tokens += tokens.tolist()
        self._print(self._text().rstrip("\N{REPLACEMENT CHARACTER}"))

    def end(self) -> None:
        pass

    def finish(self) -> None:
        if self.tokens:
            self._print(self._text() + "\n")

    def _text(self) -> str:
        return self._tokenizer.decode(self.tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _print(self, text: str) -> None:
        self._terminal.write(text[self._printed :])
        self._printed = max(self._printed, len(text))
