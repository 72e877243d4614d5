"""Dropout of whole channels, and for self-normalizing networks. Eval mode turns them off."""

from gputensor.nn import functional as F
from gputensor.nn.stateless import Stateless
from gputensor.ops.nn.dropout import as_rate
from gputensor.tensors import FloatTensor


class _Dropout(Stateless):
    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        as_rate(type(self).__name__, "p", p)
        self.p, self.inplace = p, inplace


class Dropout1d(_Dropout):
    """`F.dropout1d`."""

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.dropout1d(input, self.p, self.training, self.inplace)


class Dropout2d(_Dropout):
    """`F.dropout2d`."""

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.dropout2d(input, self.p, self.training, self.inplace)


class Dropout3d(_Dropout):
    """`F.dropout3d`."""

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.dropout3d(input, self.p, self.training, self.inplace)


class AlphaDropout(_Dropout):
    """`F.alpha_dropout`."""

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.alpha_dropout(input, self.p, self.training, self.inplace)


class FeatureAlphaDropout(_Dropout):
    """`F.feature_alpha_dropout`."""

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.feature_alpha_dropout(input, self.p, self.training, self.inplace)
