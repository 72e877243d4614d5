"""transformers' models, tiny and real, give PyTorch's results."""

import pytest
import torch
from torch.export import Dim

import gputensor as gt
from tests.torch_import.comparing import assert_close, assert_same_call, ours

transformers = pytest.importorskip("transformers")

from benchmarks import architecture_survey, imported_step, reference_step  # noqa: E402

MAIN = "bert", "vit", "whisper", "t5"
SAMPLE = "llama", "gemma2", "mixtral", "bart", "swin", "resnet", "wav2vec2", "mamba", "clip"


@pytest.mark.parametrize("name", SAMPLE)
def test_a_sample_of_the_survey(name):
    assert architecture_survey.survey(name)[:2] == ("matches", "")


@pytest.mark.parametrize("name", MAIN)
def test_tiny_models_on_the_kernels(name, kernel_device):
    assert architecture_survey.survey(name, str(kernel_device))[:2] == ("matches", "")


def ids(*shape):
    return torch.randint(1000, 2000, shape)


def text():
    return {
        "input_ids": ids(2, 9),
        "attention_mask": (torch.arange(9) < torch.tensor([[9], [6]])).long(),
    }


REAL = {
    "bert": ("AutoModelForTokenClassification", "dslim/bert-base-NER"),
    "vit": ("AutoModelForImageClassification", "google/vit-base-patch16-224"),
    "whisper": ("AutoModelForSpeechSeq2Seq", "openai/whisper-tiny"),
    "t5": ("AutoModelForSeq2SeqLM", "google-t5/t5-small"),
}
BATCHES = {
    "bert": lambda: text() | {"labels": torch.randint(9, (2, 9))},
    "vit": lambda: {"pixel_values": torch.randn(1, 3, 224, 224), "labels": torch.tensor([7])},
    "whisper": lambda: {"input_features": torch.randn(1, 80, 3000), "labels": ids(1, 5)},
    "t5": lambda: text() | {"labels": ids(2, 5)},
}


def without_dropout(model):
    for module in model.modules():
        for name in "p", "dropout":
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)
    return model


def assert_same_losses(imported, model, batches, lr):
    theirs = torch.optim.AdamW(model.parameters(), lr)
    optimizer = gt.optim.AdamW(imported.parameters(), lr)

    @gt.compile
    def step(batch):
        loss = imported(**batch).loss
        optimizer.step(loss.backward())
        return loss

    for batch in batches:
        theirs.zero_grad()
        (loss := model(**batch).loss).backward()
        theirs.step()
        assert step(ours(batch)).item() == pytest.approx(loss.item(), rel=2e-3, abs=2e-3)
    assert step.explain(ours(batch)).why_python is None


@pytest.mark.hub
@pytest.mark.parametrize("name", MAIN)
def test_real_checkpoints(name, request):
    """`--full` also trains each for 20 steps."""
    loader, checkpoint = REAL[name]
    options = {} if name == "vit" else {"use_cache": False}
    model = without_dropout(
        getattr(transformers, loader).from_pretrained(checkpoint, **options)
    ).train()
    imported = gt.from_torch(model, kwargs=BATCHES[name]())
    assert_same_call(imported, model, tolerance=3e-4, **BATCHES[name]())
    if request.config.getoption("--full"):
        assert_same_losses(imported, model, [BATCHES[name]() for _ in range(20)], 1e-5)


def test_twenty_steps_of_adamw_give_pytorchs_losses():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(
        vocab_size=2000, dropout_rate=0, decoder_start_token_id=0, **sizes
    )
    config.use_cache = False
    model = transformers.T5ForConditionalGeneration(config)
    batches = [BATCHES["t5"]() for _ in range(4)] * 5
    assert_same_losses(gt.from_torch(model, kwargs=batches[0]), model, batches, 1e-2)


def test_a_language_model_with_its_defaults_and_varying_sizes():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.MistralConfig(vocab_size=2000, sliding_window=4, **sizes, **heads)
    model, dims = transformers.MistralForCausalLM(config), {0: Dim.AUTO, 1: Dim.AUTO}
    imported = gt.from_torch(model, kwargs=text(), dynamic_shapes=dict.fromkeys(text(), dims))
    for shape in (1, 12), (3, 6):
        batch = {"input_ids": ids(*shape), "attention_mask": torch.ones(shape, dtype=torch.long)}
        output = gt.compile(imported)(**ours(batch))
        assert_close(output.logits, model(**batch).logits)
    assert output[0] is output["logits"] is output.logits and output.loss is None
    assert list(output) == list(model(**batch)) and output[1].class_name == "DynamicCache"


def test_gpt2_takes_the_reference_step_nearly_as_ours_does():
    pytest.importorskip("triton")
    imported, native = imported_step.counts(), reference_step.counts("compiled")
    for name in "bytes moved", "estimated time":
        assert imported[name] < 1.15 * native[name]
