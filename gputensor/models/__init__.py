"""Models that load from, and save to, the layouts of Hugging Face's transformers and timm."""

from gputensor.models.attention import Context, attend, split_heads
from gputensor.models.config import Config
from gputensor.models.gpt2 import GPT2, GPT2Config
from gputensor.models.language_model import LanguageModel
from gputensor.models.llama import Llama, LlamaConfig
from gputensor.models.loading import from_scratch, load, register
from gputensor.models.recomputation import TransformerBlock, blocks_of, recompute
from gputensor.models.resnet import ResNet
from gputensor.models.resnet_config import ResNetConfig
from gputensor.models.tokenizer import ByteTokenizer, Tokenizer, load_tokenizer

__all__ = [
    "GPT2",
    "ByteTokenizer",
    "Config",
    "Context",
    "GPT2Config",
    "LanguageModel",
    "Llama",
    "LlamaConfig",
    "ResNet",
    "ResNetConfig",
    "Tokenizer",
    "TransformerBlock",
    "attend",
    "blocks_of",
    "from_scratch",
    "load",
    "load_tokenizer",
    "recompute",
    "register",
    "split_heads",
]
