"""Modules, layers and losses, with PyTorch's names, argument order and weight layouts.

Stored pickles name a class by the module that defines it, so no public class may ever move.
"""

from gputensor.nn import functional, init
from gputensor.nn.activations import (
    ELU,
    GELU,
    LeakyReLU,
    LogSoftmax,
    ReLU,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Tanh,
)
from gputensor.nn.channel_norms import BatchNorm1d, BatchNorm2d, GroupNorm
from gputensor.nn.containers import ModuleDict, ModuleList, ParameterList, Sequential
from gputensor.nn.convolutions import Conv1d, Conv2d, ConvTranspose2d
from gputensor.nn.experts import Experts
from gputensor.nn.layers import Dropout, Embedding, Flatten, Identity, LayerNorm, Linear, RMSNorm
from gputensor.nn.lora import (
    LoRALinear,
    add_lora,
    disable_adapter,
    load_lora_state_dict,
    lora_state_dict,
    merge_lora,
)
from gputensor.nn.losses import (
    BCELoss,
    BCEWithLogitsLoss,
    CrossEntropyLoss,
    HuberLoss,
    KLDivLoss,
    L1Loss,
    MSELoss,
    NLLLoss,
    SmoothL1Loss,
)
from gputensor.nn.module import Module
from gputensor.nn.nf4 import NF4Experts, NF4Linear, quantize_nf4
from gputensor.nn.parameter import Parameter, meta_parameters
from gputensor.nn.pooling import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AvgPool1d,
    AvgPool2d,
    MaxPool1d,
    MaxPool2d,
    Upsample,
)

__all__ = [
    "ELU",
    "GELU",
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AvgPool1d",
    "AvgPool2d",
    "BCELoss",
    "BCEWithLogitsLoss",
    "BatchNorm1d",
    "BatchNorm2d",
    "Conv1d",
    "Conv2d",
    "ConvTranspose2d",
    "CrossEntropyLoss",
    "Dropout",
    "Embedding",
    "Experts",
    "Flatten",
    "GroupNorm",
    "HuberLoss",
    "Identity",
    "KLDivLoss",
    "L1Loss",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LoRALinear",
    "LogSoftmax",
    "MSELoss",
    "MaxPool1d",
    "MaxPool2d",
    "Module",
    "ModuleDict",
    "ModuleList",
    "NF4Experts",
    "NF4Linear",
    "NLLLoss",
    "Parameter",
    "ParameterList",
    "RMSNorm",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "SmoothL1Loss",
    "Softmax",
    "Softplus",
    "Tanh",
    "Upsample",
    "add_lora",
    "disable_adapter",
    "functional",
    "init",
    "load_lora_state_dict",
    "lora_state_dict",
    "merge_lora",
    "meta_parameters",
    "quantize_nf4",
]
