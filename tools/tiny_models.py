"""A tiny model, and inputs for it, of any type that transformers has.

It runs on whatever `torch` is, so call `stridewise.install_as_torch()` before importing it.

    tiny = build("llama")
    tiny.model(**tiny.inputs)
"""

import contextlib
import copy
import dataclasses
import inspect
import itertools
import zlib

import numpy as np
import torch
import transformers
from transformers.models.auto import modeling_auto

BATCH, LENGTH, VOCABULARY, WIDTH = 2, 7, 128, 32
MOST_PARAMETERS = 12_000_000

# A type's class is from the first of these that has it, so that it can generate if any can.
HEADS = (
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_MAPPING_NAMES,
)


def _table(names_by_size):
    return {name: size for size, names in names_by_size.items() for name in names.split()}


# The most that each setting may be. Configurations have many names for one thing.
LAYERS = """num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers depth
    num_encoder_layers num_decoder_layers encoder_num_hidden_layers decoder_num_hidden_layers"""
DEPTHS = _table({
    0: "num_kv_shared_layers num_nextn_predict_layers",
    1: "first_k_dense_replace num_dense_layers",
    2: LAYERS,
    VOCABULARY: "vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size "
    "decoder_vocab_size entity_vocab_size",
})  # fmt: skip
WIDTHS = _table({
    1: "n_group topk_group n_groups mamba_n_groups n_shared_experts",
    2: """num_key_value_heads num_experts_per_tok moe_topk moe_k top_k_experts num_kv_heads
        linear_num_key_heads num_global_key_value_heads swa_num_key_value_heads""",
    4: """num_attention_heads n_head n_heads num_heads encoder_attention_heads num_experts
        decoder_attention_heads num_local_experts n_routed_experts moe_num_experts rotary_dim
        linear_num_value_heads encoder_num_attention_heads decoder_num_attention_heads
        encoder_num_key_value_heads decoder_num_key_value_heads num_encoder_attention_heads
        num_decoder_attention_heads sliding_window index_n_heads zero_expert_num
        swa_num_attention_heads num_conv_pos_embedding_groups attention_heads""",
    8: """head_dim d_kv d_head kv_channels qk_rope_head_dim qk_nope_head_dim v_head_dim
        linear_key_head_dim linear_value_head_dim mamba_d_state state_size ssm_state_size
        mamba_chunk_size chunk_size mamba_n_heads mamba_num_heads mamba_d_head mamba_head_dim
        global_head_dim swa_head_dim num_queries hidden_size_per_layer_input""",
    16: "kv_lora_rank q_lora_rank index_head_dim num_conv_pos_embeddings",
    WIDTH: """hidden_size d_model n_embd embed_dim dim emb_dim embedding_size embedding_dim
        word_embed_proj_dim projection_dim out_hidden_size pooler_hidden_size lru_width
        encoder_hidden_size decoder_hidden_size attention_hidden_size output_hidden_size
        projection_size cross_attention_hidden_size text_hidden_size""",
    2 * WIDTH: """intermediate_size d_ff ffn_dim n_inner d_inner hidden_dim ffn_hidden_size dff
        encoder_ffn_dim decoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size
        shared_intermediate_size intermediate_size_mlp mlp_dim expert_ffn_hidden_size mamba_d_ssm
        dense_intermediate_size moe_shared_expert_intermediate_size projector_hidden_size""",
    512: "max_position_embeddings n_positions",
})  # fmt: skip

_RESNET = {"model_type": "resnet", "embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4}
_RESNET["out_indices"] = [1, 2, 3, 4]
_THREE_AXES = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
# What some types need beside that, mostly because their defaults are incomplete.
_SPECIAL = {
    "bamba": {"attn_layer_indices": [1]},
    "bit": {"num_groups": 2},
    "conditional_detr dab-detr deformable_detr detr table-transformer": {
        "backbone_config": _RESNET
    },
    "cvt": {"embed_dim": [8, 12, 24], "depth": [1, 1, 1], "drop_path_rate": [0.0] * 3},
    "bailing_hybrid kimi_linear": {"linear_head_dim": 8, "linear_num_heads": 4},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "efficientnet": {"width_coefficient": 0.1, "depth_coefficient": 0.25, "hidden_dim": 128},
    "encodec": {"num_filters": 4},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 1, "position_embedding_type": "rotary"},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "layoutlmv3": {"coordinate_size": 4, "shape_size": 8, "input_size": 64},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "lilt": {"hidden_size": 48},
    "llama4": {"vision_config": {"projector_input_dim": WIDTH, "projector_output_dim": WIDTH}},
    "mamba2": {"head_dim": 16},
    "mask2former maskformer": {"backbone_config": _RESNET, "feature_size": 64},
    "mimi": {"upsample_groups": WIDTH, "num_filters": 4, "codebook_size": 16, "codebook_dim": 256},
    "mistral4": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "perceiver": {"num_latents": 8, "d_latents": WIDTH, "num_self_attends_per_block": 2},
    "qwen2_vl qwen2_5_vl": {"text_config": {"rope_parameters": _THREE_AXES}},
}
SPECIAL = {name: settings for names, settings in _SPECIAL.items() for name in names.split()}


@dataclasses.dataclass(frozen=True)
class Recipe:
    """One way to shrink a configuration. No single one suits every type."""

    narrows: bool = True
    groups_heads: bool = True  # Fewer heads for keys and values than for queries.
    picks_layers: bool = True  # One of each kind, or else the configuration derives its lists.
    keeps_depth: bool = False
    scale: int = 1  # Of the hidden size, for heads whose size is fixed.


RECIPES = (
    Recipe(),
    Recipe(groups_heads=False),
    Recipe(groups_heads=False, picks_layers=False),
    Recipe(groups_heads=False, scale=16),
    Recipe(groups_heads=False, keeps_depth=True),
    Recipe(narrows=False),
    Recipe(narrows=False, keeps_depth=True),
    Recipe(groups_heads=False, scale=8),
)


@dataclasses.dataclass
class Tiny:
    model: torch.nn.Module
    inputs: dict[str, torch.Tensor]
    recipe: Recipe


class NotTiny(Exception):
    """No recipe gives a small model that runs."""


def model_types():
    return sorted(set(itertools.chain(*HEADS)))


def build(model_type):
    """The first candidate that runs, in evaluation mode."""
    errors = []
    for recipe in RECIPES:
        try:
            model = new_model(model_type, recipe)
        except Exception as error:
            errors.append(error)
            continue
        for inputs in _candidate_inputs(model):
            try:
                with torch.no_grad():
                    model(**inputs)
            except Exception as error:
                errors.append(error)
            else:
                return Tiny(model, inputs, recipe)
    raise NotTiny(f"{errors[0]!r}" if errors else "its inputs are of no known kind")


def new_model(model_type, recipe):
    name = next(head[model_type] for head in HEADS if model_type in head)
    model_class = getattr(transformers, name if isinstance(name, str) else name[0])
    default = model_class.config_class()
    settings = _shrunk(default, recipe)
    for name, value in SPECIAL.get(model_type, {}).items():
        is_part = isinstance(value, dict) and "model_type" not in value
        settings[name] = settings.get(name, {}) | value if is_part else value
    with torch.device("meta"):
        count = model_class(type(default)(**copy.deepcopy(settings))).num_parameters()
    if count > MOST_PARAMETERS:
        raise NotTiny(f"it has {count} parameters")
    torch.manual_seed(0)
    model = model_class(type(default)(**settings)).float().eval()
    if model.can_generate() and model.generation_config.decoder_start_token_id is None:
        model.generation_config.decoder_start_token_id = 2
    _perturb(model)
    return model


def noise(name, shape):
    """The same numbers for the same name, whatever `torch` is."""
    generator = np.random.default_rng(zlib.crc32(name.encode()))
    return torch.from_numpy(generator.standard_normal(tuple(shape), np.float32))


def _perturb(model):
    """Many weights start at zero or one, which would hide faults and make routers tie."""
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.is_floating_point() and weight.numel():
                fan_in = weight.numel() // len(weight) if weight.ndim > 1 else 1
                weight += noise(name, weight.shape) * min(0.1, fan_in**-0.5)


def _shrunk(config, recipe):
    """The arguments that make a small configuration like this one."""
    given = {**config.to_dict(), **vars(config)}
    limits = dict(DEPTHS)
    if recipe.narrows:
        limits |= {name: size * _scale_of(name, size, recipe) for name, size in WIDTHS.items()}
    if not recipe.groups_heads:
        limits |= {name: 4 for name in limits if name.endswith("key_value_heads")}
    if recipe.keeps_depth:
        limits = {name: size for name, size in limits.items() if name not in LAYERS.split()}
    settings = {}
    for name, value in given.items():
        if isinstance(value, transformers.PretrainedConfig):
            settings[name] = {**_shrunk(value, recipe), "model_type": value.model_type}
        elif type(value) is int and name in limits:
            settings[name] = min(value, limits[name])
        elif name.endswith(("_token_id", "_token_index")) and np.any(np.array(value or 0) > 99):
            settings[name] = 100 + zlib.crc32(name.encode()) % (VOCABULARY - 100)
        elif name == "depths" and isinstance(value, (list, tuple)) and not recipe.keeps_depth:
            settings[name] = [min(each, 2) for each in value]
        elif name == "hidden_sizes" and isinstance(value, (list, tuple)) and recipe.narrows:
            settings[name] = [max(each // 8, 8) for each in value]
        elif name == "conv_dim" and recipe.narrows:
            settings[name] = [WIDTH] * len(value)
    if recipe.picks_layers and not recipe.keeps_depth:
        settings |= _two_layers(given)
    if recipe.narrows and given.get("head_dim", 0) is None:
        settings["head_dim"] = 8 * recipe.scale
    with contextlib.suppress(KeyError, TypeError):
        if recipe.narrows and given["image_size"] > 4 * given["patch_size"] >= 32:
            settings["image_size"] = 4 * given["patch_size"]
    return settings


def _scale_of(name, size, recipe):
    return recipe.scale if size >= WIDTH or name.endswith("head_dim") else 1


def _two_layers(given):
    """Of the lists that have an entry for each layer, two entries that differ if any do."""
    counts = [given[name] for name in LAYERS.split() if type(given.get(name)) is int]
    lists = {
        name: value
        for name, value in given.items()
        if isinstance(value, (list, tuple)) and len(value) > 2 and len(value) in counts[:1]
    }
    layers = list(zip(*lists.values()))
    kinds = given["layer_types"] if "layer_types" in lists else layers
    other = next((at for at, kind in enumerate(kinds) if kind != kinds[0]), 1)
    return {name: [value[0], value[other]] for name, value in lists.items()}


def _candidate_inputs(model):
    """Sets of inputs, the fullest first."""
    accepted = inspect.signature(model.forward).parameters
    text = {"input_ids": _tokens("input", LENGTH), "attention_mask": _padding()}
    text = {name: value for name, value in text.items() if name in accepted}
    texts = [text] if "input_ids" in text else []
    decoder = (
        {"decoder_input_ids": _tokens("decoder", 5)} if "decoder_input_ids" in accepted else {}
    )
    signals = [
        {name: noise(name, shape)}
        for name, shapes in _signal_shapes(model.config).items()
        if name in accepted
        for shape in shapes
    ]
    if "grid_thw" in accepted:
        return _patches(model.config, next(iter(accepted)))
    both = [text | signal for text in texts for signal in signals]
    return [each | decoder for each in (*both, *texts, *signals)]


def _patches(config, name):
    """An image that comes cut into patches, with the shape of their grid."""
    size = getattr(config, "patch_size", 14)
    shapes = [(16, 3 * size * size), (16, 6 * size * size), (16, 3, size, size)]
    return [{name: noise(name, each), "grid_thw": torch.tensor([[1, 4, 4]])} for each in shapes]


def _tokens(name, length):
    generator = np.random.default_rng(zlib.crc32(name.encode()))
    return torch.from_numpy(generator.integers(3, 30, (BATCH, length)))


def _padding():
    mask = torch.ones(BATCH, LENGTH, dtype=torch.long)
    mask[1, 0] = 0
    return mask


def _signal_shapes(config):
    """The shapes that images, sound and time series may have for this model."""

    def setting(names, default):
        parts = [getattr(config, name, None) for name in ("vision_config", "audio_config")]
        found = [getattr(each, name, None) for each in (*parts, config) for name in names.split()]
        return next((each for each in found if each), default)

    size, channels = setting("image_size", 64), setting("num_channels", 3)
    image = (size, size) if isinstance(size, int) else tuple(size)
    bins = setting("num_mel_bins input_feat_per_channel feature_projection_input_dim", 80)
    frames = 2 * setting("max_source_positions", 32)
    videos = [(BATCH, setting("num_frames frames_per_clip", 2), channels, *image)]
    context = setting("context_length", 32)
    return {
        "pixel_values": [(BATCH, channels, *image), *videos],
        "pixel_values_videos": videos,
        "input_values": [(BATCH, 4000), (BATCH, 1, 4000), (BATCH, setting("max_length", 64), bins)],
        "input_features": [(BATCH, 64, bins), (BATCH, bins, frames)],
        "past_values": [(BATCH, context, setting("num_input_channels", 1)), (BATCH, context)],
    }
