"""Language models that load from, and save to, the layout of Hugging Face's transformers."""

from gputensor.models.gpt2 import GPT2, GPT2Config
from gputensor.models.language_model import LanguageModel
from gputensor.models.llama import Llama, LlamaConfig
from gputensor.models.loading import from_scratch, load

__all__ = ["GPT2", "GPT2Config", "LanguageModel", "Llama", "LlamaConfig", "from_scratch", "load"]
