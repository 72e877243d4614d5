"""Every family in models/families, on tiny random checkpoints, against transformers."""

import copy
import dataclasses
import json
import shutil
from functools import cache

import numpy as np
import pytest
import torch
import transformers

import gputensor as gt
from gputensor.models import loading
from tests.models import tiny
from tests.models.test_files import refusal
from tests.models.tiny import IDS, assert_close

TARGETS = np.where(IDS % 4 == 0, -100, np.roll(IDS, -1, axis=1))
SIZES = {name: value for name, value in tiny.LLAMA.items() if name != "tie_word_embeddings"}
NO_IDS = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
WINDOW = {"sliding_window": 4}
QWEN_WINDOW = WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
GEMMA = WINDOW | {"head_dim": 12, "query_pre_attn_scalar": 5}
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.7}
ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 3.0, ORIGINAL: 16, "rope_theta": 10.0}
LONG = {"type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [3.0, 7.0]}

# Each is a config.json in the older spelling, as the hub has them. transformers saves the newer.
FAMILIES = {
    "qwen2": QWEN_WINDOW | {"rope_theta": 50.0},
    "qwen3": QWEN_WINDOW | {"head_dim": 12, "attention_bias": True, "tie_word_embeddings": True},
    "mistral": WINDOW | {"head_dim": 6},
    "gemma2": GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0},
    "gemma3_text": GEMMA
    | {"sliding_window_pattern": 2, "rope_theta": 90.0, "rope_local_base_freq": 20.0}
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "phi3": {"sliding_window": 6, "partial_rotary_factor": 0.5, "rope_scaling": LONG, ORIGINAL: 7},
    "smollm3": WINDOW | {"use_sliding_window": True, "no_rope_layer_interval": 2},
    "olmo2": {"attention_bias": True},
    "granite": {"embedding_multiplier": 3, "attention_multiplier": 0.2, "mlp_bias": True}
    | {"residual_multiplier": 0.4, "logits_scaling": 6},
    "gpt_neox": {"rotary_pct": 0.5, "rotary_emb_base": 30},
    "mixtral": WINDOW | BALANCED | {"num_local_experts": 4},
    "qwen3_moe": BALANCED
    | {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 12, "head_dim": 12},
}
VARIANTS = FAMILIES | {
    "qwen2-window-off": WINDOW | {"use_sliding_window": False, "max_window_layers": 0},
    "qwen3-yarn": {"head_dim": 12, "rope_scaling": YARN},
    "llama-yarn": {
        "rope_scaling": YARN
        | {"beta_fast": 2, "beta_slow": 0.5, "truncate": False, "mscale": 2.0}
        | {"mscale_all_dim": 0.5}
    },
    "gemma2-listed": GEMMA
    | {"layer_types": ["full_attention", "sliding_attention"], "tie_word_embeddings": False},
    "phi3-plain": {"rope_scaling": None},
    "phi3-su": {"partial_rotary_factor": 0.5, "rope_scaling": LONG | {"type": "su"}, ORIGINAL: 16},
    "smollm3-listed": {"no_rope_layers": [0, 1], "mlp_bias": True},
    "gpt_neox-serial": {"use_parallel_residual": False, "hidden_act": "gelu_new"}
    | {"rotary_pct": 1.0, "tie_word_embeddings": True, "attention_bias": False},
    "qwen3_moe-partly-dense": FAMILIES["qwen3_moe"]
    | QWEN_WINDOW
    | {"mlp_only_layers": [0], "norm_topk_prob": True, "output_router_logits": False},
}


def randomized(config, factory=transformers.AutoModelForCausalLM):
    torch.manual_seed(0)
    # Only the eager attention applies soft caps.
    model = factory.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return model


def options_of(variant):
    return {"model_type": variant.split("-")[0]} | SIZES | NO_IDS | copy.deepcopy(VARIANTS[variant])


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Gives a variant's reference model and its folder, which tests only read."""

    @cache
    def make(variant):
        folder = tmp_path_factory.mktemp("checkpoint")
        reference = randomized(transformers.AutoConfig.for_model(**options_of(variant)))
        reference.save_pretrained(folder)
        return reference, folder

    return make


def check_gradients(reference, model, mask=None):
    given = {} if mask is None else {"attention_mask": torch.tensor(mask)}
    targets = TARGETS if mask is None else np.where(mask, TARGETS, -100)
    reference.zero_grad()
    output = reference(torch.tensor(IDS), **given)
    expected = torch.nn.functional.cross_entropy(output.logits.mT, torch.tensor(targets))
    if output.get("aux_loss") is not None:
        expected = expected + reference.config.router_aux_loss_coef * output.aux_loss
    expected.backward()
    inputs = [gt.tensor(x) for x in (IDS, targets, mask) if x is not None]
    loss = model.loss(*inputs)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    grads, parameters = loss.backward(), dict(model.named_parameters())
    for name, theirs in reference.named_parameters():
        ours = grads[parameters.pop(name.removeprefix(f"{reference.base_model_prefix}."))]
        np.testing.assert_allclose(ours.numpy(), theirs.grad, 1e-3, 2e-5, err_msg=name)
    assert not parameters
    return inputs, loss.item()


def greedy(reference, prompt, count):
    """Without a cache, so that it is what the model's logits say."""
    for _ in range(count):
        prompt = [*prompt, int(tiny.logits_of(reference, [prompt])[0, -1].argmax())]
    return prompt


@pytest.mark.parametrize("variant", FAMILIES)
def test_logits_gradients_and_text(checkpoint, variant, device):
    reference, folder = checkpoint(variant)
    model = gt.models.load(folder)
    assert_close(model(gt.tensor(IDS)), tiny.logits_of(reference))
    check_gradients(reference, model)
    prompt = IDS[0, :6].tolist()
    assert model.generate([prompt], 3) == [greedy(reference, prompt, 3)]


@pytest.mark.parametrize("variant", VARIANTS)
def test_both_spellings_load_and_transformers_reads_what_is_saved(checkpoint, variant, tmp_path):
    reference, folder = checkpoint(variant)
    expected, older = tiny.logits_of(reference), shutil.copytree(folder, tmp_path / "older")
    (older / "config.json").write_text(json.dumps(options_of(variant)))
    for source in folder, older:
        model = gt.models.load(source)
        assert_close(model(gt.tensor(IDS)), expected)
        model.save(tmp_path / "saved")
        reread = tiny.read_back(tmp_path / "saved")
        reread.set_attn_implementation("eager")
        np.testing.assert_array_equal(tiny.logits_of(reread), expected)
        assert gt.models.load(tmp_path / "saved").config == model.config
    keys = [set(gt.load(each / "model.safetensors")) for each in (folder, tmp_path / "saved")]
    assert keys[0] == keys[1]


@pytest.mark.parametrize("variant", FAMILIES)
def test_a_batch_generates_and_packs_as_its_rows_do_alone(checkpoint, variant):
    reference, folder = checkpoint(variant)
    model, prompts = gt.models.load(folder), [IDS[0, :8].tolist(), [7], IDS[1, :5].tolist()]
    assert model.generate(prompts, 9) == [greedy(reference, prompt, 9) for prompt in prompts]
    positions = np.concatenate([range(len(prompt)) for prompt in prompts])
    packed = model(gt.tensor(np.concatenate(prompts)), position_ids=gt.tensor(positions))
    assert_close(packed, np.concatenate([tiny.logits_of(reference, [p])[0] for p in prompts]))


@pytest.mark.parametrize("variant", FAMILIES)
def test_a_fresh_half_model_trains_compiled_with_recomputation(checkpoint, variant):
    reference, folder = checkpoint(variant)
    gt.manual_seed(0)
    model = gt.models.recompute(gt.models.from_scratch(folder, gt.bf16), 1)
    theirs = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(reference.config))
    ours = dict(model.named_parameters())
    for name, parameter in theirs.named_parameters():
        values = ours[name.removeprefix(f"{theirs.base_model_prefix}.")].cast_float().numpy()
        assert values.std() == pytest.approx(parameter.std().item(), rel=0.3), name
        assert values.mean() == pytest.approx(parameter.mean().item(), abs=0.01), name
    optimizer = gt.optim.AdamW(model.parameters(), lr=0.02)

    @gt.compile
    def step(ids, targets, positions):
        loss = model.loss(ids, targets, position_ids=positions)
        optimizer.step(loss.backward())
        return loss

    batch = gt.tensor(IDS), gt.tensor(TARGETS), gt.arange(9) % 5
    losses = [step(*batch).item() for _ in range(4)]
    assert losses[-1] < losses[0] - 0.1
    assert step.explain(*batch).why_python is None


@pytest.mark.parametrize("variant", ["mixtral", "qwen3_moe", "qwen3_moe-partly-dense"])
def test_the_balancing_loss_skips_padding_and_survives_recomputation(checkpoint, variant):
    reference, folder = checkpoint(variant)
    model = gt.models.recompute(gt.models.load(folder))
    inputs, mean = check_gradients(reference, model, (np.arange(9) < [[9], [5]]).astype(np.int64))
    count = (inputs[1].numpy() != -100).sum()
    assert model.loss(*inputs, reduction="sum").item() == pytest.approx(mean * count, rel=1e-5)


def test_the_balancing_loss_finds_padding_without_a_mask(checkpoint, device):
    reference, folder = checkpoint("mixtral")
    model, lengths = gt.models.load(folder), (5, 4)
    mask = np.arange(9) < np.array(lengths)[:, None]
    labels = torch.tensor(np.where(mask & (np.arange(9) >= 2), IDS, -100))
    expected = reference(torch.tensor(IDS), torch.tensor(mask), labels=labels).loss.item()
    targets = np.roll(labels.numpy(), -1, 1)
    assert model.loss(gt.tensor(IDS), gt.tensor(targets)).item() == pytest.approx(expected, 1e-5)

    # As PackedBatches has them: padding is a document with no targets, and may fill a row.
    ids, packed, positions = np.zeros((3, 2, 12), np.int64)
    packed[:], positions[:] = -100, [[*range(5), *range(4), *range(3)], range(12)]
    ids[0, :9], packed[0, :9] = IDS[mask], targets[mask]
    batch = tuple(map(gt.tensor, (ids, packed, positions)))
    trainer = gt.train.Trainer(
        model,
        lambda model, b: model.loss(b[0], b[1], position_ids=b[2], reduction="sum"),
        gt.optim.SGD(model.parameters(), lr=1.0),
        normalize_by=lambda b: b[1] != -100,
    )
    router = model.layers[0].mlp.gate.weight
    before = router.numpy()
    trainer.fit(lambda _: batch, 1)
    loss = reference(torch.tensor(IDS), torch.tensor(mask), labels=labels).loss
    (grad,) = torch.autograd.grad(loss, reference.model.layers[0].mlp.gate.weight)
    np.testing.assert_allclose(before - router.numpy(), grad, 1e-3, 2e-5)


def test_experts_may_be_stored_whole(checkpoint, tmp_path):
    reference, _ = checkpoint("mixtral")
    reference.save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.experts.down_proj" in gt.load(tmp_path / "model.safetensors")
    assert_close(gt.models.load(tmp_path)(gt.tensor(IDS)), tiny.logits_of(reference))


def test_jitter_and_dropout_act_in_training_only():
    ids = gt.tensor(IDS)
    for variant, rate in (
        ("mixtral", "router_jitter_noise"),
        ("phi3", "resid_pdrop"),
        ("gpt_neox", "hidden_dropout"),
        ("gpt_neox", "attention_dropout"),
        ("gemma2", "attention_dropout"),
    ):
        family = loading._FAMILIES[variant]
        model = family(family.config_class.from_dict(options_of(variant) | {rate: 0.5}))
        assert model(ids).tolist() != model(ids).tolist()
        assert model.eval()(ids).tolist() == model(ids).tolist()


@pytest.mark.parametrize("model_type", FAMILIES)
def test_absent_options_mean_what_they_do_in_transformers(model_type):
    config_class = loading._FAMILIES[model_type].config_class
    spelled_out = config_class.from_dict(transformers.AutoConfig.for_model(model_type).to_dict())
    ours = config_class.from_dict({})
    for option in dataclasses.fields(ours):
        mine = getattr(ours, option.name)
        derived = mine is None and option.name != "rope_scaling" and "_token_" not in option.name
        unused = option.name == "sliding_window" and not ours.use_sliding_window
        if option.compare and not derived and not unused:
            assert mine == getattr(spelled_out, option.name), option.name
    for layer in range(ours.num_hidden_layers if model_type != "gpt_neox" else 0):
        assert ours._attention_options(layer) == spelled_out._attention_options(layer)


def test_the_text_model_of_a_multimodal_gemma_3(tmp_path):
    text = {k: v for k, v in options_of("gemma3_text").items() if k not in NO_IDS}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 8}
    config = transformers.Gemma3Config(
        text_config=text,
        vision_config=vision | {"num_attention_heads": 2, "patch_size": 4},
        mm_tokens_per_image=4,
        eos_token_id=[1, 6],
    )
    reference = randomized(config, transformers.AutoModelForImageTextToText)
    for as_on_the_hub in True, False:
        reference.save_pretrained(tmp_path, save_original_format=as_on_the_hub)
        model = gt.models.load(tmp_path, expect=gt.models.Gemma3)
        assert_close(model(gt.tensor(IDS)), tiny.logits_of(reference))
    assert model.config.eos_token_id == [1, 6]
    with pytest.raises(FileExistsError, match="also reads images"):
        model.save(tmp_path)
    model.save(tmp_path / "text")
    assert_close(model(gt.tensor(IDS)), tiny.logits_of(tiny.read_back(tmp_path / "text")))
    tiny.edit_json(tmp_path / "config.json", quantization_config={"bits": 4})
    assert "quantization_config" in refusal(tmp_path)


def test_phi_3_names_its_own_code_and_yarn_extends_the_positions():
    code = {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}
    assert "auto_map" not in gt.models.Phi3Config.from_dict({"auto_map": code}).to_dict()
    options = options_of("qwen3-yarn") | {"max_position_embeddings": 16}
    assert gt.models.Qwen3(gt.models.Qwen3Config.from_dict(options)).max_positions == 48


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("qwen2", {"hidden_act": "gelu"}),
        ("qwen2", {"layer_types": ["full_attention"]}),
        ("qwen2", {"layer_types": ["full_attention", "chunked_attention"]}),
        ("qwen2-window-off", {"layer_types": ["sliding_attention"] * 2}),
        ("qwen3", {"partial_rotary_factor": 0.5}),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("mistral", {"sliding_window": 0}),
        ("gemma2", {"hidden_activation": "gelu"}),
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}),
        ("gemma3_text", {"rope_parameters": {"rope_type": "linear", "factor": 2}}),
        ("gemma3_text", {"rope_parameters": {"sliding_attention": YARN}}),
        ("phi3", {"auto_map": {"AutoModelForCausalLM": "mine.Model"}}),
        ("phi3-plain", {"partial_rotary_factor": 0.4}),
        ("smollm3", {"no_rope_layers": [1]}),
        ("gpt_neox", {"hidden_act": "relu"}),
        ("gpt_neox", {"rotary_pct": 0.0}),
        ("mixtral", {"num_experts_per_tok": 5}),
        ("qwen3_moe", {"mlp_only_layers": 1}),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(tmp_path, variant, options):
    (tmp_path / "config.json").write_text(json.dumps(options_of(variant) | options))
    assert next(iter(options)) in refusal(tmp_path)


@pytest.mark.hub
def test_pythia_with_its_real_weights():
    name, text = "EleutherAI/pythia-70m", "The capital of France is Paris, and that of Italy is"
    ids = transformers.AutoTokenizer.from_pretrained(name)(text).input_ids
    # In f32, rounding moves some of its gradients by percents, in transformers too.
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float64)
    model = gt.models.load(name, gt.f64)
    logits = reference(torch.tensor([ids])).logits[0]
    np.testing.assert_allclose(model(gt.tensor(ids)).numpy(), logits.detach(), rtol=0, atol=1e-4)
    torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(ids[1:])).backward()
    grads = model.loss(gt.tensor(ids[:-1]), gt.tensor(ids[1:])).backward()
    ours = dict(model.named_parameters())
    for key, theirs in reference.named_parameters():
        assert_close(grads[ours[key.removeprefix("gpt_neox.")]], theirs.grad.numpy(), 1e-3)
    expected = reference.generate(torch.tensor([ids]), max_new_tokens=8, do_sample=False)
    assert gt.models.load(name, gt.f32).generate([ids], 8) == expected.tolist()


def gemma_with_images(**text_options):
    text = {k: v for k, v in options_of("gemma3_text").items() if k not in NO_IDS} | text_options
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 4, "patch_size": 2}
    return randomized(
        transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    )
