"""A small tokenizer, and chat templates with the habits of the well-known ones."""

import json
from functools import cache

import tokenizers

import gputensor as gt
from gputensor.cli.preview import _marked
from gputensor.data.corpus import python_text

CONTROLS = ["<s>", "</s>", "<|open|>", "<|close|>", "<|call|>"]
_ASK = "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"


def _turns(body, before="", ask=_ASK):
    return before + "{% for m in messages %}" + body + "{% endfor %}" + ask


TEMPLATES = {
    "plain": _turns("<|open|>{{ m.role }}\n{{ m.content }}<|close|>{{ '\n' }}"),
    "trims": _turns("<|open|>{{ m.role }}\n{{ m.content | trim }}<|close|>", "{{ bos_token }}"),
    "no system": _turns(
        "{% if m.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
        "<|open|>{{ m.role }}\n{{ m.content }}<|close|>"
    ),
    "drops system": _turns(
        "{% if m.role != 'system' %}<|open|>{{ m.role }}\n{{ m.content }}<|close|>{% endif %}"
    ),
    "thinks": _turns(
        "<|open|>{{ m.role }}\n{% if m.role != 'assistant' %}{{ m.content }}"
        "{% elif loop.last %}<think>{{ m.reasoning_content }}</think>{{ m.content }}"
        "{% else %}{{ m.content }}{% endif %}<|close|>"
    ),
    "opens a thought": _turns(
        "<|open|>{{ m.role }}\n{{ m.content }}<|close|>",
        ask="{% if add_generation_prompt %}<|open|>assistant\n<think>{% endif %}",
    ),
    "no header": _turns(
        "{% if m.role == 'user' %}[Q] {{ m.content }} [/Q]{% else %} {{ m.content }}</s>"
        "{% endif %}",
        "<s>",
        "",
    ),
    "ends twice": _turns(
        "<|open|>{{ m.role }}\n{{ m.content }}<|close|>",
        ask="{% if add_generation_prompt %}<|open|>assistant\n{% else %}</s>{% endif %}",
    ),
    "always asks": _turns(
        "<|open|>{{ m.role }}\n{{ m.content }}<|close|>", ask="<|open|>assistant{{ '\n' }}"
    ),
    "no end": _turns(
        "{{ m.role }}: {{ m.content }}{{ '\n' }}",
        ask="{% if add_generation_prompt %}assistant:{% endif %}",
    ),
    "one end": _turns(
        "{{ m.role }}: {{ m.content }}{{ '\n' }}",
        ask="{% if add_generation_prompt %}assistant:{% else %}</s>{% endif %}",
    ),
    "headers only": _turns("<|open|>{{ m.role }}\n{{ m.content }}"),
    "marks": _turns(
        "<|open|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
        "<|close|>{{ '\n' }}{% endgeneration %}{% else %}{{ m.content }}<|close|>{% endif %}"
    ),
    "marks content": _turns(
        "<|open|>{{ m.role }}\n{% if m.role == 'assistant' %}{%- generation -%} {{ m.content }}"
        "{% endgeneration %}{% else %}{{ m.content }}{% endif %}<|close|>"
    ),
    "tools": _turns(
        "<|open|>{{ m.role }}\n{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}"
        "<|call|>{% else %}{{ m.content }}<|close|>{% endif %}",
        "{% if tools %}{{ tools | tojson }}{% endif %}",
    ),
}


@cache
def _definition():
    made = tokenizers.Tokenizer(tokenizers.models.BPE())
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=500,
        special_tokens=CONTROLS,
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    made.train_from_iterator([next(python_text())[:20_000]], trainer)
    made.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    return made.to_str()


def tokenizer_in(folder, template="plain"):
    """It puts <s> before a text, and its `eos_token` is not the token that ends a turn."""
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(_definition(), "utf-8")
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    config["chat_template"] = TEMPLATES.get(template, template)
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return gt.models.load_tokenizer(folder)


def chat(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": c} for n, c in enumerate(contents)]


def json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def written(path, records):
    path.write_text(json_lines(records), "utf-8")
    return path


def marked(data, tokenizer):
    """Each example's text, with [[ and ]] around what is trained."""
    return ["".join(_marked(ids.tolist(), labels.tolist(), tokenizer)) for ids, labels in data]
