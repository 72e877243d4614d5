"""A tiny random model of each architecture in transformers, with inputs that it accepts.

The default config is shrunk by rules on the names of its fields. Fields depend on each other in
ways that no config states, so a few ways to shrink and a few sets of inputs are tried in turn.
Some default configs fetch their backbone's: set HF_HUB_OFFLINE=1 before transformers is imported.
"""

import copy
import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

BATCH, LENGTH, VOCABULARY, WIDTH, HEADS = 2, 12, 128, 32, 4
MAX_ELEMENTS = 12_000_000
Fields = dict[str, Any]

_LAYERS = r"(?!.*(shared|dense|conv|extract|window|mtp))(.*_)?(layers|n_layer|depth|num_blocks)"
_HEADS = r"(.*_)?(heads|n_head)(_per_layer)?|num_query_groups"
_HEAD_WIDTH = r".*(head_?dim|head_size|dim_head|d_head)|d_kv|kv_channels"
_INNER_WIDTH = r".*(intermediate|ffn|feed_?forward|mlp_dim|linear_units).*|d_ff|dff|d_inner|dim_ff"
_WIDTH = (
    r"(?!.*(vocab|patch_size|patch_dim|image_embedding|position_emb|input_dim))"
    r".*(hidden_size|_dim|channels|embedding_size|emb_size|_rank|_width|proj.*_size|output_size).*"
    r"|d_model|dim|n_embd|d_latents|num_filters|upsample_(groups|initial_channel)"
)
# The largest value of other fields. Windows are shorter than the inputs, so that they matter.
_LIMITS = {
    r".*vocab(_size.*)?|num_hash_buckets": VOCABULARY,
    r".*(experts_per_tok(en)?|moe_topk|moe_k|top_k_experts|_layer_period|sparse_step)": 2,
    r".*experts|zero_expert_num": 4,
    r"first_k_dense_replace|.*_layer_offset|n_group|num_group|topk_group|num_dense_layers": 1,
    r"num_kv_shared_layers": 0,
    r"sliding_window(_size)?|attention_window|local_attention|(mamba_)?chunk_size": 4,
    r"(mamba_d_state|(ssm_)?state_size|num_queries|index_topk)": 8,
    r"max_position_embeddings|n_positions": 512,
    r"max_source_positions|codebook_size": 64,
    r"num_frames|frames_per_clip": 4,
    r"depths|num_groups|index_kpool": 2,
}
# For fields that some defaults leave as None, though the model needs them.
_UNSET = {"head_dim": WIDTH // HEADS, "num_key_value_heads": HEADS, "vocab_size": VOCABULARY}
_UNSET |= {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1}
# What the rules cannot know, by the model type of a config or of a sub-config.
_EXCEPTIONS: dict[str, Fields] = {
    "(qwen2(_5)?_(vl|omni)|glm(4v|_ocr|_image|4v_moe)|paddleocr_vl|cosmos3_edge)_text": {
        "rope_parameters": {"rope_theta": 1e4, "mrope_section": [2, 1, 1]},
        "partial_rotary_factor": 1.0,
    },
    "ernie4_5_vl_moe_text": {"rope_parameters": {"rope_theta": 1e4, "mrope_section": [1, 1, 2]}},
    "qwen2_5_omni|qwen3_omni_moe": {"enable_audio_output": False},
    "chameleon": {"vocabulary_map": {"<image>": VOCABULARY - 1}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "efficientnet": {"width_coefficient": 0.1, "depth_coefficient": 0.5, "hidden_dim": 128},
    "align_vision_model": {"width_coefficient": 0.1, "depth_coefficient": 0.5},
    "esm": {"pad_token_id": 1},
    "layoutlmv3": {"coordinate_size": 6, "shape_size": 4, "input_size": 64},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "swin|donut-swin": {"window_size": 2},
    "sam(_hq)?": {"prompt_encoder_config": {"hidden_size": 32, "image_size": 64, "patch_size": 16}},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "hybrid"]},
    "xmod": {"default_language": "en_XX"},
}


class NotBuiltError(Exception):
    pass


def _classes() -> dict[str, str]:
    """For each model type, the base model's name, or else that of a model with a head."""
    from transformers.models.auto import modeling_auto  # late, so that a caller can go offline

    heads = [name for name in dir(modeling_auto) if re.fullmatch("MODEL_FOR.*_NAMES", name)]
    found: Fields = {}
    for mapping in (*heads, "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES", "MODEL_MAPPING_NAMES"):
        found |= getattr(modeling_auto, mapping)
    return {key: name if isinstance(name, str) else name[0] for key, name in found.items()}


def architectures() -> list[str]:
    return sorted(_classes())


def _uniform(name: str, value: int) -> int:
    """One width for everything, which keeps the fields equal that have to be."""
    if re.fullmatch(_HEADS, name):
        return HEADS if value >= HEADS else min(value, 2)
    if re.fullmatch(r"qk_[rn]ope_head_dim|rotary_dim", name):
        return min(value, WIDTH // HEADS)
    if re.fullmatch(_HEAD_WIDTH, name):
        return min(value, WIDTH // HEADS * (2 if name == "qk_head_dim" else 1))
    if re.fullmatch(_INNER_WIDTH, name):
        return min(value, 2 * WIDTH)
    return min(value, WIDTH) if re.fullmatch(_WIDTH, name) else value


def _divided(by: int) -> Callable[[str, int], int]:
    """Keeps the widths' sums and ratios, and the number of heads."""
    widths = f"{_WIDTH}|{_INNER_WIDTH}|{_HEAD_WIDTH}"
    return lambda name, n: n // by if n >= 2 * by and re.fullmatch(widths, name) else n


def _fewer_layers(fields: Fields) -> Fields:
    """Two layers, or up to four if that many kinds of them are listed."""
    new = dict(fields)
    if "depths" in fields:  # its layers are stages
        return new
    for name, count in fields.items():
        if not re.fullmatch(_LAYERS, name) or type(count) is not int or count <= 2:
            continue
        lists = {k: v for k, v in fields.items() if isinstance(v, list) and len(v) == count}
        lists = {k: v for k, v in lists.items() if count > 12 or re.search("layer|block|type", k)}
        kinds = [str([v[i] for v in lists.values() if v != [*range(count)]]) for i in range(count)]
        kept = sorted({kinds.index(kind) for kind in kinds})[:4]
        kept = kept if len(kept) > 1 else [0, 1]
        if stages := fields.get("stage_names") and fields["out_indices"]:  # a backbone's outputs
            last = max(2, len(stages))
            taken = [*range(1, last + 1)][-len(stages) :]
            return new | {name: last, "out_indices": taken, "out_features": None}
        new[name] = len(kept)
        for key, value in fields.items():
            numbers = isinstance(value, list) and all(type(i) is int for i in value)
            if numbers and re.match("(?!.*rope).*(ind(ex|ic)es|idxs|layer_ids|_layers$)", key):
                new[key] = [min(i, len(kept) - 1) for i in value][-len(kept) :]
            elif key in lists:
                new[key] = [value[i] for i in kept]
        if own := fields.get("per_layer_config"):
            own = {int(i): layer for i, layer in own.items()}
            new["per_layer_config"] = {at: own[i] for at, i in enumerate(kept) if i in own}
    return new


def _shrink(fields: Fields, width: Callable[[str, int], int], tokens: dict[int, int]) -> Fields:
    def shrunk(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return value if "label" in name else _shrink(value, width, tokens)
        if isinstance(value, list):
            return [shrunk(name, item) for item in value]
        if name == "use_cache":
            return False
        if value is None and width is _uniform:
            return _UNSET.get(name)
        if type(value) is not int:
            return value
        if re.search(r"token_(id|index)|(pad|bos|eos)_(id|index)", name) and value >= VOCABULARY:
            return tokens.setdefault(value, VOCABULARY - 1 - len(tokens))
        if re.fullmatch("image_size|img_size", name):
            patch = fields.get("patch_size")
            patch = patch[0] if isinstance(patch, list) else patch
            return min(value, 4 * patch if patch and patch > 8 else 64)
        limits = [limit for pattern, limit in _LIMITS.items() if re.fullmatch(pattern, name)]
        return min(value, limits[0]) if limits else width(name, value)

    fields = _fewer_layers(fields) if all(isinstance(key, str) for key in fields) else fields
    new = {name: shrunk(str(name), value) for name, value in fields.items()}
    heads, shared = fields.get("num_attention_heads"), fields.get("num_key_value_heads")
    if width is _uniform and type(heads) is type(shared) is int and 1 < shared < heads:
        new["num_key_value_heads"] = HEADS // 2
    for pattern, changes in _EXCEPTIONS.items():
        if width is _uniform and re.fullmatch(pattern, fields.get("model_type") or ""):
            new |= changes
    return new


def _randomize(model: Any) -> None:
    """Default weights are small, and their ones and zeros would hide a weight that is not used."""
    for part in model.modules():
        for name, weight in part.named_parameters(recurse=False):
            if not weight.is_floating_point() or not weight.numel():
                continue
            if weight.squeeze().ndim < 2 and weight.ndim != 2:
                weight.data += (0.05 if "bias" in name else 0.2) * torch.randn_like(weight)
            else:
                fan_in = weight[0].numel() if name == "weight" else weight.shape[-1]
                weight.data.normal_(std=fan_in**-0.5)
        for name, buffer in part.named_buffers(recurse=False):
            if re.fullmatch(".*correction_bias|expert_bias|embed(_sum)?", name):
                buffer += 0.2 * torch.rand_like(buffer)


def _calibrate(model: Any, inputs: Fields) -> None:
    """Fits each batch norm to the size of its input, or a deep model would ignore its image."""

    def fit(norm: Any, args: tuple[torch.Tensor, ...]) -> None:
        size = args[0].square().mean() + 1e-3
        norm.running_mean = 0.1 * size.sqrt() * torch.randn_like(norm.running_mean)
        norm.running_var = size * (1 + 0.4 * torch.rand_like(norm.running_var))

    with ExitStack() as hooks, torch.no_grad():
        for part in model.modules():
            if getattr(part, "running_var", None) is not None:
                hooks.enter_context(part.register_forward_pre_hook(fit))
        model(**inputs)


def _setting(config: Any, names: str, default: Any, part: str = "") -> Any:
    """The first of these fields in the config or below it, looking first in the given part."""
    subs = [getattr(config, key) for key in sorted(config.sub_configs, key=lambda k: part not in k)]
    first = [sub for key, sub in vars(config).items() if part and part in key and sub in subs]
    for source in (*first, config, *subs):
        for name in names.split():
            if value := getattr(source, name, None):
                return value
    return default


def _padding(length: int, padded: int) -> torch.Tensor:
    return (torch.arange(length) < torch.tensor([[length], [length - padded]])).long()


def _candidate_inputs(model: Any) -> Iterator[Fields]:
    """Sets of inputs that the signature allows, from those that reach the most of the model."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    top = min(_setting(config, "vocab_size", VOCABULARY, "text"), VOCABULARY // 2)
    size = _setting(config, "image_size img_size", 64, "vision")
    size = (size, size) if isinstance(size, int) else tuple(size)[-2:]
    colors = _setting(config, "num_channels", 3, "vision")
    frames = _setting(config, "num_frames frames_per_clip", 4, "vision")
    bins = _setting(config, "num_mel_bins feature_projection_input_dim input_feat_per_channel", 80)
    steps = 2 * _setting(config, "max_source_positions", 32)
    patch = _setting(config, "patch_size", 14, "vision")
    patch = patch if isinstance(patch, int) else patch[-1]

    def ids(*shape: int) -> torch.Tensor:
        return torch.randint(min(4, top - 1), top, (BATCH, *shape))

    def floats(*shape: int) -> torch.Tensor:
        return torch.randn(BATCH, *shape)

    text = {"input_ids": ids(LENGTH), "attention_mask": _padding(LENGTH, 3)}
    text["bbox"] = torch.randint(100, (BATCH, LENGTH, 4)).sort().values
    image = {"pixel_values": floats(colors, *size)}
    video = floats(frames, colors, *size)
    patches = torch.randn(32, colors * _setting(config, "temporal_patch_size", 1) * patch**2)
    grid = torch.tensor([[1, 4, 4]] * BATCH)
    series = _setting(config, "context_length", 32), _setting(config, "num_input_channels", 1)
    sources: list[Fields] = [
        text | image,
        text,
        image,
        {"pixel_values": video},
        text | {"pixel_values": video},
        {"pixel_values_videos": video},
        {"hidden_states": patches, "grid_thw": grid},
        {"pixel_values": patches, "grid_thw": grid},
        {"pixel_values": patches.view(32, -1, patch, patch), "grid_thw": grid},
        {"input_values": floats(4000), "attention_mask": _padding(4000, 900)},
        {"input_values": floats(1, 4000)},
        {"input_values": floats(_setting(config, "max_length", 64), bins)},
        {"input_features": floats(bins, steps)},
        {"input_features": floats(steps, bins), "attention_mask": _padding(steps, 9)},
        {"input_features": floats(bins, steps), "input_features_mask": _padding(steps, 9)},
        {"input_features": floats(steps, bins), "input_features_mask": _padding(steps, 9)},
        {"past_values": floats(*series)},
        {"past_values": floats(series[0])},
        {"inputs_embeds": floats(LENGTH, _setting(config, "hidden_size", WIDTH))},
    ]
    rest = {"decoder_input_ids": ids(LENGTH - 4), "use_cache": False}
    for source in sources:
        if all(name in takes for name in source.keys() - {"attention_mask", "bbox"}):
            yield {name: value for name, value in (source | rest).items() if name in takes}


def other_inputs(inputs: Fields) -> Fields:
    """Inputs of the same shapes, with other values and other padding."""

    def other(name: str, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or "grid" in name:  # a grid is a shape
            return value
        if name.endswith("_mask"):
            return _padding(value.shape[1], value.shape[1] // 3 + 1).flip(0)
        if value.is_floating_point():
            return torch.randn_like(value)
        return value.flip(0).roll(1, 1)

    return {name: other(name, value) for name, value in inputs.items()}


def _model(cls: Any, fields: Fields) -> Any:
    with torch.device("meta"):
        empty = cls(cls.config_class.from_dict(copy.deepcopy(fields)))
    size = sum(x.numel() for x in (*empty.parameters(), *empty.buffers()))
    if not 0 < size <= MAX_ELEMENTS:
        raise NotBuiltError(f"it has {size:,} elements")
    torch.manual_seed(0)
    model = cls(cls.config_class.from_dict(copy.deepcopy(fields))).float().eval()
    _randomize(model)
    return model


def _check_runs(model: Any, inputs: Fields) -> None:
    with torch.no_grad():
        runs = [tree_leaves(model(**inputs)) for _ in range(2)]
    pairs = [(a, b) for a, b in zip(*runs) if isinstance(a, torch.Tensor)]
    if not pairs or any(a.isnan().any() for a, _ in pairs):
        raise NotBuiltError("it gives NaN, or no tensor")
    if not all(torch.equal(a, b) for a, b in pairs):
        raise NotBuiltError("it is random in eval mode")


def build(model_type: str) -> tuple[torch.nn.Module, Fields]:
    """The model in eval mode, and its keyword inputs. Seeds PyTorch's generator."""
    import transformers

    name, faults = _classes()[model_type], []
    for width in (_uniform, _divided(16), _divided(4), _divided(1)):
        try:
            cls = getattr(transformers, name)
            model = _model(cls, _shrink(cls.config_class().to_dict(), width, {}))
            candidates = list(_candidate_inputs(model))
        except Exception as error:
            faults.append(error)
            continue
        for inputs in candidates:
            try:
                _calibrate(model, inputs)
                _check_runs(model, inputs)
                return model, inputs
            except Exception as error:
                faults.append(error)
        if not candidates:
            raise NotBuiltError("no rule makes its inputs")
    cause = ExceptionGroup("every attempt", faults)
    raise NotBuiltError(f"{type(faults[0]).__name__}: {faults[0]}") from cause
