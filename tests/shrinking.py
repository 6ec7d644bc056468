"""Shrinks any model type of `transformers`, from its default configuration, and initialises it at random.

Widths are all divided by one number, so that those that must be equal, or multiples of one another, stay so. One layer
of each kind is kept. Where a model does not run like that, it is tried with fewer of its settings changed.
"""

import copy
import functools
import itertools
import math
import re
import tomllib
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from transformers.models.auto import modeling_auto

VOCABULARY = 256
MOST_WEIGHTS = 120_000_000

WIDTHS = re.compile(
    r"(?!.*(vocab|_per_group|mel_|_layers|feature_projection_input|input_dim$|input_feat|patch_dim|pos_emb|patch_embed_))"
    r"(.*(hidden|intermediate|embed(ding)?|ffn|proj(ection)?|classifier_proj|pooler_output|head|feed_forward)_sizes?\w*"
    r"|.*_dims?(_per_stage)?|dim(_\w+)?|d_\w+|dff|n_embd|.*_rank|.*_channels?(_list)?|.*_units|.*_width|num_filters"
    r"|.*_(in|out)_features|.*feedforward|.*_d_(ssm|head|state)|mamba_headdim|coordinate_size|shape_size"
    r"|(mask|fpn)_feature_size|num_pos_feats|query_pre_attn_scalar|intra_bottleneck_size|hc_lowrank"
    r"|upsample_groups|.*_dimension|out_features)"
)
LAYER_COUNTS = re.compile(r"(?!.*(shared|dense|max_window|nextn))(\w*_layers?|layers|(\w+_)?depth|num_blocks)")
LAYER_INDICES = re.compile(r".*(ind(ex|ic)es|idxs|_ids|layers?|_blocks)")
STAGE_DEPTHS = re.compile(r"depths?|blocks_per_stage|stage_num_blocks|num_block_repeats|stage_numb_of_layers")
TOKEN_IDS = re.compile(r".*(token_(ids?|index)|_id|suppress_tokens)")
# The most that these settings are left with
CAPS = {
    r"(\w+_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts": 2,
    r"n_group|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers|moe_layer_start_index": 1,
    r"base_channels": 32,  # which group norms divide
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
}
LENGTHS = {
    r"(max_position_embeddings|n_positions|n_ctx|max_seq_len)": 2048,
    r"sliding_window(_size)?|attention_window|(mamba_)?chunk_size|attention_chunk_size|index_topk": 8,
    r"max_source_positions": 48,
    r"num_queries|max_text_length": 10,
    r"resolution|canvas_length": 32,
    r"context_length": 128,
    r"H_cycles|L_cycles": 1,
    r"frames_per_clip|num_frames": 4,
}


class Plan(NamedTuple):
    """What is shrunk."""

    divisor: int = 8
    heads: int = 1  # the part of the divisor that makes heads of attention fewer, and not narrower
    layers: int = 1  # the fewest to keep, or 0 for all
    vocabulary: bool = True
    lengths: bool = True  # of windows, tables of positions and images


# From the smallest model to the least changed
PLANS = [
    Plan(divisor=32, heads=4),
    Plan(),
    Plan(layers=4),
    Plan(divisor=2),
    Plan(divisor=1),
    Plan(divisor=4, heads=4),
    Plan(lengths=False),
    Plan(divisor=1, lengths=False),
    Plan(divisor=4, heads=4, layers=4, vocabulary=False, lengths=False),
    Plan(layers=0, lengths=False),
    Plan(divisor=1, layers=4, vocabulary=False, lengths=False),
    Plan(divisor=1, layers=0, vocabulary=False, lengths=False),
]


class NotShrunk(Exception):
    pass


@functools.cache
def model_types():
    """The class for each type that an auto class has: `AutoModel`'s, or else that of the first task."""
    mappings = [value for name, value in vars(modeling_auto).items() if re.fullmatch(r"MODEL\w*_MAPPING_NAMES", name)]
    classes = {}
    for mapping in [modeling_auto.MODEL_MAPPING_NAMES, *mappings]:
        for name, found in mapping.items():
            classes.setdefault(name, found if isinstance(found, str) else found[0])
    return dict(sorted(classes.items()))


def shrunk_type(name, run, architecture=None, plans=PLANS, **settings):
    """The smallest model of this type on which `run(model)` does not raise. `settings` go over the shrunk ones."""
    given = _given().get(name, {})
    architecture = architecture or getattr(transformers, given.get("architecture", model_types()[name]))
    default = transformers.AutoConfig.for_model(name, **copy.deepcopy(given.get("before", {})))
    tried, errors = [], []
    if given and "plan" not in given:
        plans = [plan for plan in plans if plan.divisor <= 8]  # which those settings are written for
    for plan in [Plan(**given["plan"])] if "plan" in given else plans:
        values = _merged(_shrunk(default.to_dict(), plan, {}), _merged(given.get("after", {}), settings))
        if values in tried:
            continue
        tried.append(copy.deepcopy(values))
        try:
            model = _built(architecture, type(default).from_dict(values))
            run(model)
            return model
        except ImportError:
            raise
        except Exception as error:
            errors.append(f"{type(error).__name__}: {' '.join(str(error).split())[:400]}")
    raise NotShrunk(" | ".join(list(dict.fromkeys(errors))[:3]))


@functools.cache
def _given():
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text())


def _built(architecture, config):
    with torch.device("meta"):
        weights = sum(each.numel() for each in architecture._from_config(copy.deepcopy(config)).parameters())
    if weights > MOST_WEIGHTS:
        raise MemoryError("too many weights")
    torch.manual_seed(0)
    return architecture._from_config(config, dtype=torch.float32).eval()


def _merged(values, changes):
    return values | {
        key: _merged(values[key], change) if isinstance(change, dict) and isinstance(values.get(key), dict) else change
        for key, change in changes.items()
    }


def _each(function, value):
    if isinstance(value, list | tuple):
        return [_each(function, each) for each in value]
    return function(value) if type(value) is int else value


def _shrunk(values, plan, tokens):
    """`tokens` has the new id of each special token, for all the parts of a model."""

    def token(old):
        return old if old < VOCABULARY // 2 else tokens.setdefault(old, VOCABULARY - 1 - len(tokens))

    def narrower(width, divisor=plan.divisor):
        if plan.divisor > 8:  # too much for every width to be a multiple of
            return min(width, -(-width // (8 * divisor)) * 8)
        return width // divisor if width % divisor == 0 and width >= 2 * divisor else width

    values = _with_fewer_layers(values, plan.layers) if plan.layers else dict(values)
    for key, value in values.items():
        caps = CAPS | (LENGTHS if plan.lengths else {})
        if isinstance(value, dict):
            values[key] = _shrunk(value, plan, tokens) if key != "id2label" else value
        elif (cap := next((caps[each] for each in caps if re.fullmatch(each, str(key))), None)) is not None:
            values[key] = _each(functools.partial(min, cap), value)
        elif re.search("head_?dim|rotary_dim|^d_kv|d_head|dim_head|head_size", str(key)):
            values[key] = _each(functools.partial(narrower, divisor=plan.divisor // plan.heads), value)
        elif re.search("(heads|n_head)$", str(key)):
            values[key] = _each(lambda heads: max(heads // plan.heads, 1), value)
        elif value is None and re.fullmatch("(image|video|audio)_token_(id|index)", str(key)):
            values[key] = tokens.setdefault(key, VOCABULARY - 1 - len(tokens))
        elif WIDTHS.fullmatch(str(key)):
            values[key] = _each(narrower, value)
        elif plan.vocabulary and re.search("vocab(_size|$)", str(key)):
            values[key] = _each(functools.partial(min, VOCABULARY), value)
        elif plan.vocabulary and TOKEN_IDS.fullmatch(str(key)):
            values[key] = _each(token, value)
    if plan.lengths and type(patch := values.get("patch_size", 16)) is int and patch > 4 and "image_size" in values:
        values["image_size"] = _each(functools.partial(min, 4 * patch), values["image_size"])
    _fit_heads(values)
    _fit_parts(values)
    return values


def _fit_heads(values):
    """Rotary embeddings need heads that they can halve twice, and sections that add up to them."""
    key = next((key for key in ("num_attention_heads", "num_heads") if type(values.get(key)) is int), None)
    if not (key and type(width := values.get("embed_dim") or values.get("hidden_size")) is int):
        return
    if not values.get("head_dim") and width % (4 * values[key]) and width % 4 == 0:
        values[key] = width // math.gcd(width, 16)
        values |= {"num_key_value_heads": values[key]} if "num_key_value_heads" in values else {}
    if values[key] % (values.get("num_key_value_heads") or 1):
        values["num_key_value_heads"] = 1
    usual = {"head_dim": width // values[key], "num_key_value_heads": values[key], "num_experts_per_tok": 2}
    values |= {name: value for name, value in usual.items() if values.get(name, value) is None}
    rope = values.get("rope_parameters") or {}
    if "rope_type" in rope and "mrope_section" in {*rope, *_further_rope_keys(values.get("model_type"))}:
        half = int((values.get("head_dim") or usual["head_dim"]) * rope.get("partial_rotary_factor", 1)) // 2
        values["rope_parameters"] = rope | {"mrope_section": [half // 3, half // 3, half - half // 3 * 2]}


def _further_rope_keys(name):
    kinds = transformers.CONFIG_MAPPING
    return (name in kinds and kinds[name].ignore_keys_at_rope_validation) or ()


def _fit_parts(values):
    """The defaults of a tower often belong to another size of the language model."""
    text, vision = (values.get(f"{name}_config") or {} for name in ("text", "vision"))
    for part in values.values():
        for key in {"out_hidden_size", "text_hidden_size"} & set(part) if isinstance(part, dict) else ():
            part[key] = text.get("hidden_size", part[key])
    if values.get("image_grid_pinpoints") and type(side := vision.get("image_size")) is int:
        values["image_grid_pinpoints"] = [[side, 2 * side]]


def _with_fewer_layers(values, fewest):
    values = dict(values)
    for key, value in values.items():
        if STAGE_DEPTHS.fullmatch(key := str(key)) and isinstance(value, list | tuple) and fewest == 1:
            # Blocks often alternate, as Swin's windows do.
            values[key] = [min(depth, 1 if stage else 2) for stage, depth in enumerate(value)]
    if any("expert" in str(key) and value for key, value in values.items()):
        fewest = max(fewest, 2)  # a dense layer may come first
    counts = {key: n for key, n in values.items() if LAYER_COUNTS.fullmatch(str(key)) and type(n) is int and n > fewest}
    original = dict(values)
    for key, count in counts.items():
        if not re.search("feature|extract|max_|min_|_id|select|insert|timestamp_layer|boundary", key):
            kept = _kept_layers(original, values, count, fewest)
            values[key] = len(kept)
    return values


def _kept_layers(original, values, count, fewest):
    """The last layer of each kind. The lists in `values` that go by layer are cut to those."""
    lists = {key: value for key, value in original.items() if isinstance(value, list | tuple) and value}
    indices = {
        key: value
        for key, value in lists.items()
        if LAYER_INDICES.fullmatch(key) and "token" not in key and all(type(i) is int and i <= count for i in value)
    }
    rows = {key: value for key, value in lists.items() if len(value) == count and key not in indices}
    rows |= {key: indices.pop(key) for key in list(indices) if len(set(lists[key])) < len(lists[key]) == count}
    first = {key: int(count in value or key == "out_indices") for key, value in indices.items()}  # some count from 1
    own = {int(index): each for index, each in (original.get("per_layer_config") or {}).items()}

    def kind(layer):
        listed = [layer + first[key] in value for key, value in indices.items()]
        # A model may need as many results as it lists.
        is_apart = fewest > 2 and any(layer + first[key] in value for key, value in indices.items() if len(value) < 7)
        patterns = [row[layer] for row in rows.values() if len(set(map(repr, row))) < 5]
        return repr((patterns, listed, own.get(layer), layer if is_apart else None))

    kept = set({kind(layer): layer for layer in range(count)}.values())
    kept = sorted(kept | set(itertools.islice((i for i in range(count) if i not in kept), max(fewest - len(kept), 0))))
    for key, row in rows.items():
        values[key] = [row[layer] for layer in kept]
    for key, listed in indices.items():
        from_end = [max(i, -len(kept)) for i in listed if i < 0]
        values[key] = [at + first[key] for at, layer in enumerate(kept) if layer + first[key] in listed] + from_end
    if own:
        values["per_layer_config"] = {str(at): own[layer] for at, layer in enumerate(kept) if layer in own}
    if "out_indices" in indices:
        values["out_features"] = None
        values.pop("stage_names", None)
    return kept
