"""Tiny random models, made and saved by transformers, which is the reference."""

import json

import numpy as np
import torch
import transformers

VOCABULARY = 67
LLAMA = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 48,
    "tie_word_embeddings": True,
}
GPT2 = {"vocab_size": VOCABULARY, "n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 48}
# Of this head's four pairs, one keeps its speed, one is blended and two are slowed.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
VARIANTS = {
    "llama": LLAMA,
    "llama-untied-biased": LLAMA
    | {"tie_word_embeddings": False, "attention_bias": True, "mlp_bias": True, "head_dim": 6},
    "llama-padded": LLAMA | {"pad_token_id": 5, "num_key_value_heads": 4, "rms_norm_eps": 0.1},
    "llama-linear": LLAMA | {"rope_parameters": {"rope_type": "linear", "factor": 3.0}},
    "llama-3": LLAMA | {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 100.0}},
    "gpt2": GPT2,
    "gpt2-untied": GPT2 | {"tie_word_embeddings": False, "n_inner": 24, "layer_norm_epsilon": 0.1},
    "gpt2-scaled": GPT2 | {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True},
}
IDS = np.array([[3, 5, 60, 5, 9, 1, 66, 20, 31], [7, 7, 0, 41, 12, 5, 2, 18, 64]])


def reference(variant):
    options = json.loads(json.dumps(VARIANTS[variant]))  # transformers edits what it is given
    config = transformers.AutoConfig.for_model(
        variant.split("-")[0], bos_token_id=None, eos_token_id=None, **options
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():  # large, so that no part can be wrong unnoticed
            parameter += 0.2 * torch.randn_like(parameter)
    return model


def save_with_torch(model, folder, shards=1, **options):
    """As transformers did before version 5."""
    model.config.save_pretrained(folder)
    model.generation_config.save_pretrained(folder)
    state = model.state_dict()
    if shards == 1:
        torch.save(state, folder / "pytorch_model.bin", **options)
        return
    homes = {
        key: f"pytorch_model-{place * shards // len(state) + 1:05}-of-{shards:05}.bin"
        for place, key in enumerate(state)
    }
    for file in set(homes.values()):
        torch.save({k: state[k] for k in state if homes[k] == file}, folder / file, **options)
    index = {"metadata": {}, "weight_map": homes}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))


def read_back(folder):
    """The folder as transformers loads it, which must be without complaint."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def logits_of(model, ids=IDS):
    with torch.no_grad():
        return model(torch.tensor(ids)).logits.numpy()


def loss_of(model, ids, targets):
    logits = model(torch.tensor(ids)).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), torch.tensor(targets).flatten())


def edit_json(path, remove=(), **changes):
    options = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({k: v for k, v in options.items() if k not in remove}))


def assert_close(tensor, expected, tolerance=1e-4):
    values = tensor.cast_float().numpy()
    assert values.shape == expected.shape
    np.testing.assert_allclose(values, expected, rtol=0, atol=tolerance * np.abs(expected).max())
