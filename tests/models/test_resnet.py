import json
import pickle
import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import gputensor as gt
from benchmarks import torch_resnet
from gputensor import nn
from gputensor.cli.main import main
from gputensor.models import LanguageModel, ResNet, ResNetConfig, from_scratch, load
from gputensor.models.source import locate
from tests.nn.twins import assert_close, placed, to_torch

SMALL = {"layers": [1, 2, 1, 1], "channels": [16, 16, 32, 32]}
PEERS = {
    "resnet18": {},
    "resnet50": {"width": 64},
    "wide_resnet50_2": {"width": 128},
    "resnext50_32x4d": {"width": 4, "groups": 32},
}
IMAGES = np.random.default_rng(0).normal(size=(3, 3, 40, 36))


def write_checkpoint(folder, architecture="resnet18", **changes):
    """As timm writes one. Gives the model that is in it."""
    torch.manual_seed(0)
    peer = torch_resnet.ResNet(**SMALL, classes=5, **PEERS.get(architecture, {}))
    for tensor in peer.state_dict().values():
        if tensor.ndim == 1:
            tensor.uniform_(0.5, 1.5)
    save_file(peer.state_dict(), folder / "model.safetensors")
    config = {"architecture": architecture, "num_classes": 5, "model_args": SMALL}
    config |= {"label_names": list("abcde"), "pretrained_cfg": {"mean": [0.5] * 3}}
    (folder / "config.json").write_text(json.dumps(config | changes))
    return peer.double().eval()


@pytest.mark.parametrize("architecture", PEERS)
@pytest.mark.parametrize("training", [False, True])
def test_values_gradients_and_statistics_match_pytorch(tmp_path, architecture, training):
    peer, model = write_checkpoint(tmp_path, architecture), load(tmp_path, gt.f64)
    assert not model.training and list(model.state_dict()) == list(peer.state_dict())
    model.train(training), peer.train(training)
    images = placed(IMAGES, gt.f64)
    logits, expected = model(images), peer(to_torch(images))
    assert_close(logits, expected)
    grads = logits.sin().sum().backward()
    expected.sin().sum().backward()
    for name, parameter in model.named_parameters():
        assert_close(grads[parameter], peer.get_parameter(name).grad)
    for name, buffer in model.named_buffers():
        assert_close(buffer, peer.get_buffer(name))


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "options"),
    [("resnet18", {}), ("resnet50", {"layers": (3, 4, 6, 3), "width": 64})],
)
def test_timms_checkpoints_give_pytorchs_logits(name, options):
    name = f"timm/{name}.a1_in1k"
    model, peer = load(name), torch_resnet.ResNet(**options).eval()
    peer.load_state_dict(load_file(locate(name).get("model.safetensors")))
    images = np.random.default_rng(0).normal(size=(2, 3, 224, 224)).astype("f4")
    with gt.no_grad(), torch.no_grad():
        logits, expected = model(gt.tensor(images)), peer(torch.tensor(images))
    np.testing.assert_allclose(logits.numpy(), expected, rtol=0, atol=1e-3)
    assert model.config.pretrained_cfg["mean"] == [0.485, 0.456, 0.406]


@pytest.mark.parametrize(
    ("architecture", "parameters"),  # as timm counts them
    [("resnet18", 11_689_512), ("resnet152", 60_192_808), ("resnext101_32x8d", 88_791_336)],
)
def test_architectures_have_their_sizes(architecture, parameters):
    with nn.meta_parameters():
        model = ResNet(ResNetConfig(architecture=architecture))
    assert sum(each.numel() for each in model.parameters()) == parameters


def test_halves_keep_f32_norms_through_a_save(tmp_path):
    peer = write_checkpoint(tmp_path)
    load(tmp_path, gt.bf16).save(tmp_path)
    model = load(tmp_path, expect=ResNet)
    assert (model.dtype, model.fc.weight.dtype) == (gt.bf16, gt.bf16)
    assert model.bn1.running_var.tolist() == peer.bn1.running_var.tolist()
    assert_close(model(placed(IMAGES, gt.bf16)), peer(torch.tensor(IMAGES)))
    assert json.loads((tmp_path / "config.json").read_text())["label_names"] == list("abcde")


@pytest.mark.parametrize(
    ("replace", "classes"),
    [
        (lambda model: model.reset_classifier(3), 3),
        (lambda model: model.reset_classifier(np.int64(5)), 5),
        (lambda model: model.reset_classifier(0), 32),
        (lambda model: setattr(model, "fc", nn.Linear(32, 7)), 7),
    ],
)
def test_a_new_head_trains_and_is_saved(tmp_path, replace, classes):
    write_checkpoint(tmp_path)
    model, images = load(tmp_path), placed(IMAGES)
    replace(model)
    optimizer = gt.optim.SGD(model.train().parameters(), lr=0.02)
    losses = []
    for _ in range(4):
        losses.append(nn.functional.cross_entropy(model(images), gt.arange(3)))
        optimizer.step(losses[-1].backward())
    assert losses[-1].item() < losses[0].item()
    model.eval().save(tmp_path / "tuned")
    again = load(tmp_path / "tuned")
    assert again(images).shape == (3, classes) and again(images).tolist() == model(images).tolist()
    assert again.bn1.num_batches_tracked.item() == 4
    assert again.config.pretrained_cfg["mean"] == [0.5] * 3
    assert "label_names" not in again.config.to_dict()


def test_a_model_that_its_config_cannot_describe_is_not_saved(tmp_path):
    model = ResNet(ResNetConfig(**SMALL))
    model.fc = nn.Sequential(nn.Dropout(), nn.Linear(32, 2))
    with pytest.raises(gt.FormatError, match=r"unexpected keys fc\.1\.weight"):
        model.save(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("maxpool", lambda model: setattr(model, "maxpool", nn.Identity())),
        ("conv1", lambda model: setattr(model.conv1, "stride", (1, 1))),
        ("layer2.1.bn1", lambda model: setattr(model.layer2[1].bn1, "eps", 1.0)),
        ("layer1.1", lambda model: model.layer1.append(nn.Tanh())),
    ],
)
def test_saving_warns_of_a_change_that_no_file_holds(tmp_path, name, change):
    model = ResNet(ResNetConfig(**SMALL))
    change(model)
    with pytest.warns(UserWarning, match=f"without the changes made to {name};") as caught:
        model.save(tmp_path)
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("error")
def test_training_settings_and_adapters_are_saved_without_a_warning(tmp_path):
    config = ResNetConfig(**SMALL, pretrained_cfg={"input_size": [1, 8, 8]})
    model = nn.add_lora(ResNet(config).eval())
    model.bn1.momentum = 0.5
    model.save(tmp_path)
    assert load(tmp_path).config == config


def test_images_of_another_dtype_are_what_to_convert():
    with pytest.raises(gt.DTypeError, match=r"convert them with cast\(gt.bf16\)"):
        ResNet(ResNetConfig(**SMALL), gt.bf16)(gt.zeros((2, 3, 32, 32)))


def test_fresh_weights_for_gray_images(tmp_path):
    config = ResNetConfig(in_chans=1, num_classes=4, **SMALL)
    ResNet(config).save(tmp_path)
    model = from_scratch(tmp_path)
    assert model.training and model.config == config
    assert model.forward_features(gt.zeros((2, 1, 64, 33))).shape == (2, 32, 2, 2)
    assert model.conv1.weight.numpy().std() == pytest.approx((2 / (64 * 49)) ** 0.5, rel=0.05)
    assert not model.layer2[0].bn2.weight.numpy().any()
    with pytest.raises(gt.ShapeError, match=r"\(batch, 1, height, width\), not \(2, 8, 8, 1\)"):
        model(gt.zeros((2, 8, 8, 1)))


def test_only_the_counts_of_batches_may_be_missing(tmp_path):
    state, path = write_checkpoint(tmp_path).state_dict(), tmp_path / "model.safetensors"
    save_file({k: t for k, t in state.items() if "num_batches" not in k}, path)
    assert load(tmp_path).bn1.num_batches_tracked.item() == 0
    save_file({k: t for k, t in state.items() if k != "bn1.running_var"}, path)
    with pytest.raises(gt.FormatError, match=r"missing keys bn1\.running_var"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": "resnet50d"}, "architecture='resnet50d' is not supported"),
        ({"architecture": "vit_tiny_patch16_224"}, "only 'resnet18' or"),
        ({"global_pool": "max"}, "global_pool='max'"),
        ({"model_args": {"act_layer": "silu"}}, "model_args.act_layer is not supported"),
        ({"model_args": {"output_stride": 8}}, "output_stride=8"),
        ({"model_args": {"layers": [2, 2]}}, "layers must be four positive ints"),
        ({"model_args": {}}, "do not fit the config"),
        ({"num_classes": -1}, "num_classes"),
        ({"pretrained_cfg": None}, "pretrained_cfg must be a dict"),
        ({"model_type": "resnet"}, "only timm's"),
    ],
)
def test_other_variants_are_refused(tmp_path, changes, message):
    write_checkpoint(tmp_path, **changes)
    with pytest.raises(gt.FormatError, match=message):
        load(tmp_path)


def test_another_class_is_refused_before_the_weights_are_read(tmp_path):
    write_checkpoint(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    for build in (load, from_scratch):
        with pytest.raises(gt.FormatError, match="is a ResNet, and a LanguageModel is needed"):
            build(tmp_path, expect=LanguageModel)


@pytest.mark.parametrize(
    "command", ["train text.txt --model cnn", "generate --model cnn hello", "plan --model cnn"]
)
def test_the_commands_refuse_an_image_model(tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text("some text " * 1000)
    ResNet(ResNetConfig(**SMALL)).save("cnn")
    assert main(command.split()) != 0
    assert re.search("cnn.* and a language ?model is needed", capsys.readouterr().err, re.I)


TIMMS_CHILDREN = [
    *("conv1", "bn1", "act1", "maxpool"),
    *("layer1", "layer2", "layer3", "layer4", "global_pool", "fc"),
]


def test_the_children_in_turn_give_the_features(tmp_path):
    peer, model = write_checkpoint(tmp_path), load(tmp_path, gt.f64)
    peer.fc, images = torch.nn.Identity(), placed(IMAGES, gt.f64)
    assert [name for name, _ in model.named_children()] == TIMMS_CHILDREN
    assert_close(nn.Sequential(*list(model.children())[:-1])(images), peer(to_torch(images)))
    model.act1, model.global_pool.pool = nn.GELU(), nn.MaxPool2d(2)
    assert model(images).allclose(nn.Sequential(*model.children())(images))


def test_a_pickle_without_the_relu_and_the_pool_gets_them(tmp_path):
    peer, model = write_checkpoint(tmp_path), load(tmp_path, gt.f64)
    del model.act1, model.global_pool
    model, images = pickle.loads(pickle.dumps(model)), placed(IMAGES, gt.f64)
    assert [name for name, _ in model.named_children()] == TIMMS_CHILDREN
    assert_close(model(images), peer(to_torch(images)))
