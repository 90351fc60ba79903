"""Runs Accelerate and Trainer on one rank, and reports what they were given."""

import json
from pathlib import Path

import tokenizers
import torch
import transformers
from accelerate import Accelerator

import datasets
import ringfeed
import ringfeed.hf
import ringfeed.torch

LENGTH = 37  # With batches of 2 on 3 ranks, the last step has one real sample.


def numbers(**options):
    return ringfeed.DataLoader(
        torch.utils.data.TensorDataset(torch.arange(LENGTH)), 2, num_workers=1, **options
    )


def accelerate_runs():
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
    torch.manual_seed(accelerator.process_index)  # So that the ranks draw different default seeds.
    report = {"metrics": [], "objects": [], "dropped": [], "syncs": [], "epochs": [[], []]}

    for (batch,) in ringfeed.hf.prepare(accelerator, numbers()):
        assert batch.device.type == accelerator.device.type
        report["metrics"] += accelerator.gather_for_metrics({"rows": [batch]})["rows"][0].tolist()
        report["objects"] += accelerator.gather_for_metrics(batch.tolist())
    for (batch,) in ringfeed.hf.prepare(accelerator, numbers(drop_last=True)):
        report["dropped"] += accelerator.gather_for_metrics(batch).tolist()

    model = accelerator.prepare(torch.nn.Linear(1, 1))
    loader = ringfeed.hf.prepare(accelerator, numbers(shuffle=True))
    for epoch, seen in enumerate(report["epochs"]):
        for step, (batch,) in enumerate(loader):
            with accelerator.accumulate(model):
                report["syncs"].append(accelerator.sync_gradients)
            seen.append(accelerator.gather_for_metrics(batch).tolist())
            if (epoch, step) == (0, 3):
                accelerator.save_state("state")
    accelerator.wait_for_everyone()
    accelerator.load_state("state")
    report["resumed"] = [
        [accelerator.gather_for_metrics(batch).tolist() for (batch,) in loader] for _ in range(2)
    ]

    drop_in = ringfeed.hf.prepare(accelerator, ringfeed.torch.DataLoader(range(LENGTH), 2, num_workers=1))
    assert type(drop_in.base_dataloader) is ringfeed.torch.DataLoader
    report["drop-in"] = [i for batch in drop_in for i in accelerator.gather_for_metrics(batch).tolist()]
    return report


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(1, 1), []

    def forward(self, number):
        self.seen.append(number.tolist())
        return {"loss": torch.nn.functional.dropout(self.layer(number[:, None].float())).square().mean()}


class Trainer(ringfeed.hf.TrainerMixin, transformers.Trainer):
    pass


def train(checkpoint=None, dataset=None):
    table = datasets.Dataset.from_dict({"number": range(LENGTH), "unused": ["text"] * LENGTH})
    read = []

    def collate(samples):
        read.append(len(samples))
        return transformers.default_data_collator(samples)

    arguments = transformers.TrainingArguments(
        "resumed" if checkpoint or dataset else "whole",
        use_cpu=True,
        num_train_epochs=2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        save_steps=1000 if checkpoint else 1,
        report_to=[],
        disable_tqdm=True,
    )
    transformers.set_seed(0)
    model = Model()
    trainer = Trainer(model, arguments, train_dataset=dataset or table, data_collator=collate)
    trainer.train(checkpoint)
    trainer.accelerator.wait_for_everyone()
    return {"seen": model.seen, "weights": model.layer.weight.tolist(), "collated": len(read)}


def trainer_runs():
    report = {"whole": train()}
    updates = -(-len(report["whole"]["seen"]) // 4)  # In one epoch.
    for name, step in (("first epoch", 2), ("epoch's end", updates), ("second epoch", updates + 1)):
        report[name] = train(f"whole/checkpoint-{step}")
    own = ringfeed.DataLoader(
        ringfeed.ArrayDataset(number=torch.arange(LENGTH)), 4, num_workers=1, shard="auto"
    )
    report["own loader"] = train(dataset=own)
    report["larger batches"] = train("whole/checkpoint-2", dataset=resized())
    return report


def resized():
    table = datasets.Dataset.from_dict({"number": range(LENGTH)})
    return ringfeed.DataLoader(
        table,
        3,
        shuffle=True,
        seed=0,
        shard="auto",
        num_workers=0,
        collate_fn=transformers.default_data_collator,
    )


def table_runs():
    """A Hugging Face table as it is: plain, formatted for torch, and under a tokenizer's collator."""
    options = {"shard": False, "framework": "torch", "num_workers": 1}
    table = datasets.Dataset.from_dict({"pair": [[1, 2], [3, 4], [5, 6]], "text": ["a", "b", "c"]})
    report = {}
    for name, dataset in (("plain", table), ("formatted", table.with_format("torch"))):
        report[name] = [[b["pair"].tolist(), b["text"]] for b in ringfeed.DataLoader(dataset, 2, **options)]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"pad": 0}, "pad"))
    collator = transformers.DataCollatorWithPadding(
        transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad")
    )
    ragged = datasets.Dataset.from_dict({"input_ids": [[7], [8, 9]]})
    [batch] = ringfeed.DataLoader(ragged, 2, collate_fn=collator, device="cpu", **options)
    return {
        **report,
        "padded": [type(batch).__name__, batch.input_ids.tolist(), batch.attention_mask.tolist()],
    }


if __name__ == "__main__":
    report = {"accelerate": accelerate_runs(), "trainer": trainer_runs(), "table": table_runs()}
    Path(f"report{Accelerator(cpu=True).process_index}.json").write_text(json.dumps(report))
