"""Models that load from, and save to, the layouts of Hugging Face's transformers and timm."""

from gputensor.models.adapters import load_adapter, save_adapter
from gputensor.models.attention import Context, attend, split_heads
from gputensor.models.config import Config
from gputensor.models.families.gemma2 import Gemma2, Gemma2Config
from gputensor.models.families.gemma3 import Gemma3, Gemma3Config
from gputensor.models.families.gpt_neox import GPTNeoX, GPTNeoXConfig
from gputensor.models.families.granite import Granite, GraniteConfig
from gputensor.models.families.mistral import Mistral, MistralConfig
from gputensor.models.families.mixtral import Mixtral, MixtralConfig
from gputensor.models.families.olmo2 import Olmo2, Olmo2Config
from gputensor.models.families.phi3 import Phi3, Phi3Config
from gputensor.models.families.qwen2 import Qwen2, Qwen2Config
from gputensor.models.families.qwen3 import Qwen3, Qwen3Config
from gputensor.models.families.qwen3_moe import Qwen3Moe, Qwen3MoeConfig
from gputensor.models.families.smollm3 import SmolLM3, SmolLM3Config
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
    "GPTNeoX",
    "GPTNeoXConfig",
    "Gemma2",
    "Gemma2Config",
    "Gemma3",
    "Gemma3Config",
    "Granite",
    "GraniteConfig",
    "LanguageModel",
    "Llama",
    "LlamaConfig",
    "Mistral",
    "MistralConfig",
    "Mixtral",
    "MixtralConfig",
    "Olmo2",
    "Olmo2Config",
    "Phi3",
    "Phi3Config",
    "Qwen2",
    "Qwen2Config",
    "Qwen3",
    "Qwen3Config",
    "Qwen3Moe",
    "Qwen3MoeConfig",
    "ResNet",
    "ResNetConfig",
    "SmolLM3",
    "SmolLM3Config",
    "Tokenizer",
    "TransformerBlock",
    "attend",
    "blocks_of",
    "from_scratch",
    "load",
    "load_adapter",
    "load_tokenizer",
    "recompute",
    "register",
    "save_adapter",
    "split_heads",
]
