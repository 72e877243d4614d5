"""Trains a character LSTM by truncated backpropagation through time, and samples from it.

Run it with `python examples/lstm.py --text book.txt`. Without a file it reads the language
reference that comes with Python. It uses a GPU if there is one.
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import gputensor as gt
from gputensor import nn
from gputensor.nn import functional as F

State = tuple[gt.FloatTensor, gt.FloatTensor]


class CharacterModel(nn.Module):
    def __init__(self, characters: int, width: int, layers: int, dropout: float) -> None:
        self.embed = nn.Embedding(characters, width)
        between_layers = dropout if layers > 1 else 0.0
        self.lstm = nn.LSTM(width, width, layers, dropout=between_layers)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(width, characters)

    def blank_state(self, batch: int) -> State:
        shape = self.lstm.num_layers, batch, self.lstm.hidden_size
        return gt.zeros(shape), gt.zeros(shape)

    def forward(self, ids: gt.IntTensor, state: State) -> tuple[gt.FloatTensor, State]:
        """The logits of the next character, from ids of shape (steps, batch)."""
        hidden, state = self.lstm(self.embed(ids), state)
        return self.head(self.dropout(hidden)), state

    def loss(self, window: gt.IntTensor, state: State) -> tuple[gt.FloatTensor, State]:
        logits, (h, c) = self(window[:-1], state)
        loss = F.cross_entropy(logits.flatten(0, 1), window[1:].flatten())
        return loss, (h.detach(), c.detach())  # so the next window's gradient stops here


def windows(ids: list[int], batch: int, context: int) -> list[gt.IntTensor]:
    """Each is (context + 1, batch). A column goes on in the next window, and so can its state."""
    length = len(ids) // batch
    columns = np.array(ids[: length * batch]).reshape(batch, length).T
    starts = range(0, length - context, context)
    return [gt.tensor(columns[at : at + context + 1].copy(), dtype=gt.i64) for at in starts]


@gt.no_grad()
def bits_per_character(model: CharacterModel, data: list[gt.IntTensor]) -> float:
    state, losses = model.blank_state(data[0].shape[1]), []
    for window in data:
        loss, state = model.loss(window, state)
        losses.append(loss)
    return float(gt.stack(losses).mean()) / math.log(2)


@gt.no_grad()
def sample(model: CharacterModel, first: int, count: int, temperature: float = 0.8) -> list[int]:
    state, ids = model.blank_state(1), [gt.tensor([first])]
    for _ in range(count):
        logits, state = model(ids[-1][None], state)
        ids.append(gt.multinomial((logits[0, 0] / temperature).softmax(-1), 1))
    drawn: list[int] = gt.cat(ids).tolist()
    return drawn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a UTF-8 file; its last 5%% is held out")
    sizes = {"steps": 2000, "batch": 32, "context": 64, "width": 256, "layers": 2}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if any(getattr(args, name) < 1 for name in sizes):
        parser.error(f"{', '.join(sizes)} must each be at least 1")
    try:
        text = args.text.read_text("utf-8-sig") if args.text else "".join(topics.values())
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {args.text} as UTF-8 text: {error}")

    alphabet = sorted(set(text))
    id_of = {character: number for number, character in enumerate(alphabet)}
    ids, cut = [id_of[character] for character in text], len(text) - len(text) // 20
    training, held_out = (
        windows(part, args.batch, args.context) for part in (ids[:cut], ids[cut:])
    )
    if not held_out:
        least = 20 * args.batch * (args.context + 1)
        parser.error(f"this --batch and --context need {least:,} characters, not {len(text):,}")

    gt.manual_seed(args.seed)
    model = CharacterModel(len(alphabet), args.width, args.layers, args.dropout)
    optimizer = gt.optim.AdamW(model.parameters(), lr=args.lr)
    schedule = gt.optim.CosineSchedule(optimizer, args.steps)

    @gt.compile
    def step(window: gt.IntTensor, state: State) -> tuple[gt.FloatTensor, State]:
        loss, state = model.loss(window, state)
        grads = loss.backward()
        grads.clip_grad_norm(1.0)
        optimizer.step(grads)
        return loss, state

    for number in range(args.steps):
        if number % len(training) == 0:  # back at the start of the text
            state = model.blank_state(args.batch)
        loss, state = step(training[number % len(training)], state)
        schedule.step()
        if number % 100 == 0:
            print(f"step {number}: {loss.item() / math.log(2):.3f} bits per character")

    model.eval()
    print(f"held out: {bits_per_character(model, held_out):.3f} bits per character")
    print("".join(alphabet[number] for number in sample(model, ids[0], 300)))


if __name__ == "__main__":
    main()
