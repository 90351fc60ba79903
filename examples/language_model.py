"""Trains a small character-level language model on a text file, and samples from it.

python language_model.py book.txt
"""

import argparse
from itertools import islice

import torch
from torch import nn

import ringfeed


class Model(nn.Module):
    def __init__(self, symbols, width=64):
        super().__init__()
        self.embed = nn.Embedding(symbols, width)
        self.memory = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, symbols)

    def forward(self, ids):
        return self.head(self.memory(self.embed(ids))[0])


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("text", help="a text file, or a folder of them")
    parser.add_argument("--steps", type=int, default=500)
    args = parser.parse_args()

    torch.manual_seed(0)
    dataset = ringfeed.TextDataset(args.text, "characters", seq_len=32)
    vocabulary = dataset.vocabulary
    model = Model(len(vocabulary))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)

    with ringfeed.DataLoader(dataset, 32, shuffle=True, framework="torch") as loader:
        for step, batch in enumerate(islice(loader.forever(), args.steps)):
            loss = nn.functional.cross_entropy(model(batch["inputs"]).mT, batch["targets"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % 100 == 0 or step == args.steps - 1:
                print(f"step {step}: loss {loss.item():.3f}")
        ids = loader.peek()["inputs"][:1]

    with torch.no_grad():
        for _ in range(100):
            ids = torch.cat([ids, model(ids[:, -32:])[:, -1].softmax(-1).multinomial(1)], 1)
    print(vocabulary.decode(ids[0].tolist()))


if __name__ == "__main__":
    main()
