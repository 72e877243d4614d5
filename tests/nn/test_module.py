import copy
import pickle
from collections import deque

import numpy as np
import pytest
import torch

import gputensor as gt
from gputensor import nn


def build(lib, tensor):
    """The same model in either library: a tie, a shared child, and every kind of buffer."""

    class Net(lib.Module):
        def __init__(self):
            super().__init__()
            self.embed = lib.Embedding(7, 4)
            self.register_buffer("steps", tensor(np.array(2**40 + 1)))
            self.blocks = lib.ModuleList([lib.Linear(4, 4), lib.LayerNorm(4)])
            self.gain = lib.Parameter(tensor(np.full(4, 1.5, np.float32)))
            self.register_buffer("shift", tensor(np.full(4, 0.25, np.float32)))
            self.register_buffer("table", tensor(np.arange(4, dtype="f4")), persistent=False)
            self.register_buffer("absent", None)
            self.heads = lib.ModuleDict({"out": lib.Linear(4, 7, False), "again": self.blocks[0]})
            self.heads["out"].weight = self.embed.weight

        def forward(self, ids):
            x = self.embed(ids) * self.gain + self.shift + self.table
            for block in self.blocks:
                x = block(x)
            return self.heads["out"](self.heads["again"](x))

    return Net()


def ours():
    return build(nn, gt.tensor)


def values(module):
    return {name: tensor.tolist() for name, tensor in module.state_dict().items()}


@pytest.mark.parametrize("what", ["parameters", "buffers", "modules", "children"])
def test_names_and_their_order_are_pytorchs(what):
    model, reference = ours(), build(torch.nn, torch.tensor)
    named = list(getattr(model, f"named_{what}")())
    assert [name for name, _ in named] == [n for n, _ in getattr(reference, f"named_{what}")()]
    assert [id(item) for item in getattr(model, what)()] == [id(item) for _, item in named]
    assert list(model.state_dict()) == list(reference.state_dict())


def test_a_tied_model_matches_pytorch(device):
    model, reference = ours(), build(torch.nn, torch.tensor)
    model.load_state_dict(
        {k: gt.tensor(v, device="cpu") for k, v in reference.state_dict().items()}
    )
    out, expected = model(gt.tensor([1, 5, 1])), reference(torch.tensor([1, 5, 1]))
    np.testing.assert_allclose(out.numpy(), expected.detach(), rtol=1e-4, atol=1e-5)
    grads = out.sqr().sum().backward()
    expected.square().sum().backward()
    for parameter, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        np.testing.assert_allclose(grads[parameter].numpy(), theirs.grad, rtol=1e-3, atol=1e-4)


def test_to_keeps_identity_ties_freezing_and_ints(device):
    with gt.Device("cpu"):
        model = ours()
    model.gain.requires_grad_(False)
    model.blocks.register_buffer("shift", model.shift)
    before = [(parameter, parameter.id) for parameter in model.parameters()]
    weight = model.embed.weight.detach().cast(gt.bf16).tolist()
    assert model.to(device, gt.bf16) is model
    assert all(p is q and p.id == id for p, (q, id) in zip(model.parameters(), before))
    assert model.heads["out"].weight is model.embed.weight and model.blocks.shift is model.shift
    assert model.embed.weight.tolist() == weight
    assert (model.steps.dtype, model.steps.item()) == (gt.i64, 2**40 + 1)
    assert {t.device for t in (*model.parameters(), *model.buffers())} == {device}
    grads = model(gt.tensor([1])).sum().backward()
    assert model.gain not in grads and grads[model.embed.weight].dtype is gt.bf16


def test_to_takes_names_and_refuses_int_dtypes():
    model = ours().to("f64")
    assert model.gain.dtype is model.table.dtype is gt.f64
    with pytest.raises(gt.KindError, match="Float"):
        model.to(gt.i32)
    with pytest.raises(gt.DeviceError):
        model.to("gpu")


def test_modes_freezing_and_apply():
    model = ours()
    assert not any(module.training for module in model.eval().modules())
    assert all(module.training for module in model.train().modules())
    model.requires_grad_(False).blocks[1].requires_grad_()
    assert len(model(gt.tensor([1])).sum().backward()) == 2
    seen = []
    model.blocks.apply(lambda module: seen.append(type(module)))
    assert seen == [nn.Linear, nn.LayerNorm, nn.ModuleList]


def test_state_dict_shares_memory_outside_the_graph():
    model = ours()
    state = model.state_dict()
    assert state["embed.weight"] is state["heads.out.weight"] and not state["gain"].requires_grad
    state["gain"].fill_(3.0)
    assert model.gain.tolist() == [3.0] * 4


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"blocks.1.bias": None}, gt.FormatError, r"missing keys blocks\.1\.bias"),
        ({"table": np.zeros(4)}, gt.FormatError, "unexpected keys table"),
        ({"blocks.1.bias": np.zeros(1)}, gt.ShapeError, r"1\.bias has shape \(1,\) but needs \(4,"),
        ({"steps": np.array(1.0)}, gt.DTypeError, "steps is f64"),
        ({"blocks.1.bias": np.zeros(4, int)}, gt.DTypeError, "bias is i64"),
        ({"blocks.1.bias": [0.0] * 4}, gt.KindError, "bias must be a tensor"),
        ({"blocks.1.bias": "meta"}, gt.MetaTensorError, "bias is a meta"),
        ({"heads.out.weight": np.zeros((7, 4), "f4")}, gt.FormatError, "tied.*differ"),
    ],
)
def test_a_refused_load_writes_nothing(change, error, message):
    model, state = ours(), ours().state_dict()
    before = values(model)
    for name, value in change.items():
        if value is None:
            del state[name]
        elif isinstance(value, str):
            state[name] = gt.phantom(4)
        else:
            state[name] = gt.tensor(value) if isinstance(value, np.ndarray) else value
    with pytest.raises(error, match=message):
        model.load_state_dict(state)
    assert values(model) == before


def test_a_loose_load_lists_keys_and_one_tied_name_is_enough():
    model, state = ours(), ours().state_dict()
    del state["embed.weight"], state["gain"]
    result = model.load_state_dict({**state, "stray": gt.ones(1)}, strict=False)
    assert (result.missing_keys, result.unexpected_keys) == (["gain"], ["stray"])
    assert model.embed.weight.tolist() == state["heads.out.weight"].tolist()


def test_a_module_can_load_its_own_tensors_swapped():
    model = nn.ParameterList([nn.Parameter(gt.zeros(2)), nn.Parameter(gt.ones(2))])
    model.load_state_dict({"0": model[1], "1": model[0]})
    assert values(model) == {"0": [1, 1], "1": [0, 0]}


def test_meta_parameters_cost_no_memory_and_no_draws():
    gt.manual_seed(0)
    expected = gt.rand(3).tolist()
    gt.manual_seed(0)
    held = gt.memory_stats().allocated_bytes
    with nn.meta_parameters():
        model = nn.Sequential(nn.Embedding(2**24, 2**20, 0), nn.Linear(2**20, 2**24), nn.RMSNorm(8))
        nn.init.xavier_normal_(model[1].weight)
    assert all(parameter.is_meta for parameter in model.to(gt.bf16).parameters())
    assert gt.memory_stats().allocated_bytes <= held
    assert gt.rand(3).tolist() == expected
    assert not nn.Linear(1, 1).weight.is_meta


def test_a_checkpoint_fills_a_meta_model(device):
    with gt.Device("cpu"):
        source = ours()
        expected = source(gt.tensor([3])).numpy()
    with nn.meta_parameters():
        model = ours().to(gt.f64)
    assert model.gain.is_meta and not model.table.is_meta
    model.load_state_dict(source.state_dict())
    assert (model.gain.device, model.gain.dtype) == (device, gt.f64)
    assert model.heads["out"].weight is model.embed.weight and model.gain.requires_grad
    np.testing.assert_allclose(model(gt.tensor([3])).numpy(), expected, atol=1e-5)


def test_a_meta_buffer_that_no_checkpoint_holds_is_named():
    with nn.meta_parameters():
        model = ours()
        model.table = model.gain.detach() * 2
    with pytest.raises(gt.MetaTensorError, match="buffers table"):
        model.load_state_dict(ours().state_dict())


@pytest.mark.parametrize(
    ("make", "fix"),
    [
        (lambda: [nn.ReLU()], "ModuleList"),
        (lambda: {"a": (1, [nn.ReLU()])}, "ModuleDict"),
        (lambda: deque([nn.ReLU()]), "ModuleList"),
        (lambda: {nn.Parameter(gt.ones(1))}, "ParameterList"),
        (lambda: gt.ones(1, requires_grad=True), "nn.Parameter"),
        (lambda: [gt.ones(1, requires_grad=True)], "nn.Parameter"),
        (lambda: nn.Parameter(gt.ones(1)) * 0.02, "nn.Parameter"),
        (lambda: nn.Parameter(gt.ones(1)).cast(gt.bf16), "nn.Parameter"),
    ],
)
def test_weights_that_would_be_lost_are_refused(make, fix):
    class Careless(nn.Module):
        def __init__(self):
            self.part = make()

    with pytest.raises(gt.KindError, match=rf"Careless\.part .*{fix}"):
        Careless()


def test_weights_hidden_later_or_in_the_class_are_refused():
    model = nn.Module()
    model.layers = []
    model.layers.append(nn.Linear(1, 1))
    for walk in (model.named_parameters, model.state_dict, model.eval):
        with pytest.raises(gt.KindError, match=r"Module\.layers"):
            walk()
    with pytest.raises(gt.KindError, match=r"Shared\.layer"):
        type("Shared", (nn.Module,), {"layer": nn.Linear(1, 1)})
    with pytest.raises(gt.KindError, match="__slots__"):
        type("Slotted", (nn.Module,), {"__slots__": ("layer",)})


def test_a_module_needs_no_super_init_and_may_keep_activations():
    class Plain(nn.Module):
        def __init__(self):
            self.layer = nn.Linear(2, 2)
            self.register_buffer("count", gt.tensor(0))

        def forward(self, x):
            self.count = self.count + 1
            self.last = self.layer(x)
            return self.last

    model = Plain()
    model(x=gt.ones(2))
    assert list(model.state_dict()) == ["count", "layer.weight", "layer.bias"]
    assert model.count.item() == 1 and model.training and not nn.Module().state_dict()


def test_an_attribute_keeps_its_role():
    model = ours()
    for owner, name, value in [
        (model, "gain", gt.ones(4)),
        (model.heads["out"], "bias", gt.ones(7)),
        (model, "shift", model.gain),
        (model, "shift", model.gain * 2),
        (model, "absent", 3),
        (model, "embed", gt.ones(4)),
    ]:
        with pytest.raises(gt.KindError, match=rf"\.{name} is a"):
            setattr(owner, name, value)
    for name in ("gain", "a.b", "train"):
        with pytest.raises(gt.KindError, match=name):
            model.register_buffer(name, gt.ones(1))
    with gt.no_grad():
        model.gain += 1.0
    assert model.state_dict()["gain"].tolist() == [2.5] * 4
    del model.gain
    model.gain = gt.ones(4)
    assert "gain" not in model.state_dict()


def test_a_cycle_is_named():
    model = ours()
    model.embed.parent = model
    with pytest.raises(gt.KindError, match=r"embed\.parent"):
        model.state_dict()


def test_a_parameter_owns_its_memory():
    data = gt.ones((2, 3), requires_grad=True)
    parameter = nn.Parameter((data * 2).T)
    assert isinstance(parameter, gt.FloatTensor) and type(parameter * 2) is gt.FloatTensor
    assert parameter.is_leaf and parameter.is_contiguous()
    assert nn.Parameter(data).storage() is not data.storage()
    for bad in (parameter, parameter.T, gt.arange(2), [1.0]):
        with pytest.raises(gt.KindError):
            nn.Parameter(bad)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_keep_parameters_and_ties(clone):
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3)).eval()
    model[1].weight = model[0].weight
    model[1].bias.requires_grad_(False)
    twin = clone(model)
    assert values(twin) == values(model) and not twin.training
    assert twin[1].weight is twin[0].weight and type(twin[0].weight) is nn.Parameter
    assert [parameter.requires_grad for parameter in twin.parameters()] == [True, False]
    assert twin[0].weight.storage() is not model[0].weight.storage()
    assert twin[0].weight.id != model[0].weight.id


STORED = (
    b"\x80\x04\x95\x85\x01\x00\x00\x00\x00\x00\x00\x8c\x17gputensor.nn.containers\x8c\nSequential"
    b"\x93)\x81}(\x8c\x010\x8c\x13gputensor.nn.layers\x94\x8c\tEmbedding\x93)\x81}(\x8c\x06_roles"
    b"\x94}\x8c\x06weight\x94\x8c\tparameter\x94sh\x02\x8c\x16gputensor.nn.parameter\x8c\x07resto"
    b"re\x94\x93\x8c\x1agputensor.tensors.picklingh\x04\x93K\x01}(\x8c\x05dtype\x8c\x03f32\x8c"
    b"\x05shapeK\x01K\x01\x86\x8c\x06device\x8c\x03cpu\x8c\rrequires_grad\x89\x8c\x04dataC\x04"
    b"\x00\x00\xc0?u\x86R\x88\x86R\x94\x8c\x0enum_embeddingsK\x01\x8c\rembedding_dimK\x01\x8c\x0b"
    b"padding_idxNub\x8c\x011h\x00\x8c\x06Linear\x93)\x81}(\x8c\x0bin_featuresK\x01\x8c\x0cout_fe"
    b"aturesK\x01h\x01}(h\x02h\x03\x8c\x04bias\x94h\x03uh\x02h\x05h\x06Nubub."
)


def test_a_stored_pickle_opens():
    model = pickle.loads(STORED)
    assert values(model) == {"0.weight": [[1.5]], "1.weight": [[1.5]]}
    assert model[0].weight is model[1].weight and type(model[0].weight) is nn.Parameter
    assert model(gt.tensor([0])).tolist() == [[2.25]]


def test_lists_behave_as_lists():
    a, b, c = nn.ReLU(), nn.Tanh(), nn.Identity()
    layers = nn.ModuleList([a]).append(b).insert(0, c)
    assert list(layers) == [c, a, b] and layers[-1] is b and list(layers[1:]) == [a, b]
    del layers[1]
    layers[0] = a
    assert list(layers.named_children()) == [("0", a), ("1", b)]
    with pytest.raises(IndexError):
        layers[2]
    with pytest.raises(gt.KindError):
        layers.extend([c, gt.relu])
    with pytest.raises(gt.KindError):
        nn.ParameterList([gt.ones(1)])
    assert len(layers) == 2


def test_sequential_runs_every_child_in_order():
    model = nn.Sequential({"first": nn.LeakyReLU(0.5)})
    model.second = nn.LeakyReLU(0.25)
    model.append(model.first)
    assert model(gt.tensor([-16.0])).item() == -1 and model[1:](gt.tensor([-16.0])).item() == -2


def test_module_dict():
    table = nn.ModuleDict({"b": nn.ReLU(), "a": nn.Tanh()})
    assert list(table) == list(table.keys()) == ["b", "a"] and table.a is table["a"]
    del table["b"]
    assert "b" not in table and len(table) == 1
    with pytest.raises(gt.KindError, match="'keys'"):
        table["keys"] = nn.ReLU()


def test_repr_folds_repeats():
    model = nn.Sequential(nn.ModuleList(nn.Linear(2, 3) for _ in range(3)), nn.ReLU())
    assert repr(model).splitlines() == [
        "Sequential(",
        "  (0): ModuleList(",
        "    (0-2): 3 x Linear(in_features=2, out_features=3, bias=True)",
        "  )",
        "  (1): ReLU()",
        ")",
    ]


def test_an_assigned_buffer_is_registered():
    module = nn.Module()
    module.kept, module.unsaved = nn.Buffer(gt.ones(2)), nn.Buffer(gt.arange(3), persistent=False)
    module.plain = module.kept * 2
    module.register_buffer("overruled", nn.Buffer(gt.ones(2), persistent=False))
    for each in (module.double(), pickle.loads(pickle.dumps(module))):
        assert [name for name, _ in each.named_buffers()] == ["kept", "unsaved", "overruled"]
        assert list(each.state_dict()) == ["kept", "overruled"]
        assert (each.get_buffer("kept").dtype, each.plain.dtype) == (gt.f64, gt.f32)
    with pytest.raises(gt.KindError, match="cannot require grad"):
        nn.Buffer(gt.ones(2, requires_grad=True))
    with pytest.raises(gt.KindError, match="is a parameter"):
        nn.Linear(2, 2).bias = nn.Buffer(gt.ones(2))


def test_containers_and_dotted_names_as_in_pytorch():
    torch = pytest.importorskip("torch")

    def names(nn, ones):
        shared, model = nn.Linear(2, 2), nn.Module()
        model.table = nn.ParameterDict([("b", nn.Parameter(ones(1))), ("a", shared.bias)])
        model.layers = nn.ModuleList([nn.Tanh(), shared]) + nn.ModuleList([nn.ReLU()])
        model.layers += [shared]
        model.parts = nn.ModuleDict({"x": model.layers.pop(0), "y": nn.ReLU()})
        model.parts.pop("y")
        model.set_submodule("layers.1", nn.Linear(1, 1), strict=True)
        assert model.get_parameter("layers.2.bias") is model.table["a"]
        with pytest.raises(AttributeError):
            model.set_submodule("parts.z", shared, strict=True)
        return [
            [name for name, _ in named(prefix="top", remove_duplicate=once)]
            for named in (model.named_parameters, model.named_modules)
            for once in (True, False)
        ]

    assert names(nn, gt.ones) == names(torch.nn, torch.ones)
    with pytest.raises(gt.KindError, match=r"needs an nn\.Parameter"):
        nn.ParameterDict({"a": gt.ones(1)})


def test_dropout_writes_in_place_only_if_asked():
    x, older = gt.ones(64), nn.Dropout()
    del older.inplace  # as in a pickle from before the argument
    assert 0 in older(x).tolist() and x.tolist() == [1] * 64
    assert nn.Dropout(0.5, inplace=True)(x) is x and set(x.tolist()) == {0, 2}
