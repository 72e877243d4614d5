"""The original Transformer and its parts, with PyTorch's arguments and parameter names.

Masks are as in `MultiheadAttention`: a Bool one is true where a key is hidden.
"""

import copy
import math
from collections.abc import Callable
from typing import Any, ClassVar

from gputensor.core.device import DeviceLike
from gputensor.core.dtypes import DTypeLike, Kind, f32
from gputensor.nn import functional as F
from gputensor.nn import init
from gputensor.nn.attention import Mask, MultiheadAttention
from gputensor.nn.containers import ModuleList
from gputensor.nn.layers import Dropout, LayerNorm, Linear
from gputensor.nn.module import Module
from gputensor.ops.checks import as_count, check_choice, dtype_of_kind
from gputensor.tensors import FloatTensor
from gputensor.tensors.creation import full

Activation = str | Callable[[FloatTensor], FloatTensor]


class _Layer(Module):
    """Attention blocks and then a feed-forward block, each with a norm and a residual."""

    _attentions: ClassVar[tuple[str, ...]]
    self_attn: MultiheadAttention
    norm1: LayerNorm
    norm2: LayerNorm
    dropout1: Dropout
    dropout2: Dropout

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Activation = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        common: dict[str, Any] = {"bias": bias, "device": device, "dtype": dtype}
        for name in self._attentions:
            layer = MultiheadAttention(d_model, nhead, dropout, batch_first=batch_first, **common)
            self.add_module(name, layer)
        self.linear1 = Linear(d_model, dim_feedforward, **common)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, **common)
        blocks = range(1, len(self._attentions) + 2)
        for block in blocks:
            self.add_module(f"norm{block}", LayerNorm(d_model, layer_norm_eps, **common))
        for block in blocks:
            self.add_module(f"dropout{block}", Dropout(dropout))
        if not callable(activation):
            check_choice(type(self).__name__, "activation", activation, ("relu", "gelu"))
            activation = F.relu if activation == "relu" else F.gelu
        self.norm_first, self.activation = norm_first, activation

    def _residual(
        self, x: FloatTensor, norm: Module, block: Callable[..., FloatTensor], *args: Any
    ) -> FloatTensor:
        return x + block(norm(x), *args) if self.norm_first else norm(x + block(x, *args))

    def _sa_block(
        self, x: FloatTensor, attn_mask: Mask, key_padding_mask: Mask, is_causal: bool = False
    ) -> FloatTensor:
        return self.dropout1(_attend(self.self_attn, x, x, attn_mask, key_padding_mask, is_causal))

    def _feed_forward(self, x: FloatTensor) -> FloatTensor:
        return self.linear2(self.dropout(self.activation(self.linear1(x))))


def _attend(
    layer: MultiheadAttention,
    x: FloatTensor,
    source: FloatTensor,
    mask: Mask,
    padding: Mask,
    causal: bool,
) -> FloatTensor:
    masks: dict[str, Any] = {"attn_mask": mask, "key_padding_mask": padding, "is_causal": causal}
    return layer(x, source, source, need_weights=False, **masks)[0]


class TransformerEncoderLayer(_Layer):
    """Self-attention and a feed-forward block. Norms follow each residual unless `norm_first`."""

    _attentions = ("self_attn",)

    def forward(
        self,
        src: FloatTensor,
        src_mask: Mask = None,
        src_key_padding_mask: Mask = None,
        is_causal: bool = False,
    ) -> FloatTensor:
        x = self._residual(
            src, self.norm1, self._sa_block, src_mask, src_key_padding_mask, is_causal
        )
        return self._residual(x, self.norm2, self._ff_block)

    def _ff_block(self, x: FloatTensor) -> FloatTensor:
        return self.dropout2(self._feed_forward(x))


class TransformerDecoderLayer(_Layer):
    """`TransformerEncoderLayer` with a block in the middle that attends to the encoder's output."""

    _attentions = "self_attn", "multihead_attn"
    multihead_attn: MultiheadAttention
    norm3: LayerNorm
    dropout3: Dropout

    def forward(
        self,
        tgt: FloatTensor,
        memory: FloatTensor,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> FloatTensor:
        own = tgt_mask, tgt_key_padding_mask, tgt_is_causal
        across = memory_mask, memory_key_padding_mask, memory_is_causal
        x = self._residual(tgt, self.norm1, self._sa_block, *own)
        x = self._residual(x, self.norm2, self._mha_block, memory, *across)
        return self._residual(x, self.norm3, self._ff_block)

    def _mha_block(
        self,
        x: FloatTensor,
        mem: FloatTensor,
        attn_mask: Mask,
        key_padding_mask: Mask,
        is_causal: bool = False,
    ) -> FloatTensor:
        out = _attend(self.multihead_attn, x, mem, attn_mask, key_padding_mask, is_causal)
        return self.dropout2(out)

    def _ff_block(self, x: FloatTensor) -> FloatTensor:
        return self.dropout3(self._feed_forward(x))


class _Stack(Module):
    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        self.num_layers = as_count(type(self).__name__, "num_layers", num_layers)
        self.layers = ModuleList(copy.deepcopy(layer) for _ in range(num_layers))
        self.norm = norm

    def _through_layers(self, x: FloatTensor, *args: Any, **kwargs: Any) -> FloatTensor:
        for layer in self.layers:
            x = layer(x, *args, **kwargs)
        return x if self.norm is None else self.norm(x)


class TransformerEncoder(_Stack):
    """Copies of a layer, which all start with its weights, and then any `norm`.

    `enable_nested_tensor` and `mask_check` choose among PyTorch's kernels, and change nothing here.
    """

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm)

    def forward(
        self,
        src: FloatTensor,
        mask: Mask = None,
        src_key_padding_mask: Mask = None,
        is_causal: bool | None = None,
    ) -> FloatTensor:
        return self._through_layers(
            src, src_mask=mask, src_key_padding_mask=src_key_padding_mask, is_causal=bool(is_causal)
        )


class TransformerDecoder(_Stack):
    """Copies of a layer, which all start with its weights, and then any `norm`."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(
        self,
        tgt: FloatTensor,
        memory: FloatTensor,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> FloatTensor:
        return self._through_layers(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=bool(tgt_is_causal),
            memory_is_causal=memory_is_causal,
        )


class Transformer(Module):
    """An encoder and a decoder, each ending in a norm. Every matrix starts by `xavier_uniform_`."""

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Activation = "relu",
        custom_encoder: Module | None = None,
        custom_decoder: Module | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        options = dropout, activation, layer_norm_eps, batch_first, norm_first, bias, device, dtype
        norm = d_model, layer_norm_eps, True, bias, device, dtype
        if custom_encoder is None:
            layer: Module = TransformerEncoderLayer(d_model, nhead, dim_feedforward, *options)
            custom_encoder = TransformerEncoder(layer, num_encoder_layers, LayerNorm(*norm))
        if custom_decoder is None:
            layer = TransformerDecoderLayer(d_model, nhead, dim_feedforward, *options)
            custom_decoder = TransformerDecoder(layer, num_decoder_layers, LayerNorm(*norm))
        self.encoder, self.decoder = custom_encoder, custom_decoder
        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first
        for parameter in self.parameters():
            if parameter.rank > 1:
                init.xavier_uniform_(parameter)

    def forward(
        self,
        src: FloatTensor,
        tgt: FloatTensor,
        src_mask: Mask = None,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        src_key_padding_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> FloatTensor:
        memory = self.encoder(
            src, mask=src_mask, src_key_padding_mask=src_key_padding_mask, is_causal=src_is_causal
        )
        out: FloatTensor = self.decoder(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=tgt_is_causal,
            memory_is_causal=memory_is_causal,
        )
        return out

    @staticmethod
    def generate_square_subsequent_mask(
        sz: int, device: DeviceLike | None = None, dtype: DTypeLike | None = None
    ) -> FloatTensor:
        """A causal mask of shape (sz, sz): -inf above the diagonal, and 0 elsewhere."""
        floats = dtype_of_kind("generate_square_subsequent_mask", dtype or f32, Kind.FLOAT)
        mask: FloatTensor = full((sz, sz), -math.inf, dtype=floats, device=device)
        return mask.triu(1)
