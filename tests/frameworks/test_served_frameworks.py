"""A daemon serves torch datasets and Hugging Face tables as they are."""

import pytest

torch = pytest.importorskip("torch")


def halves():
    return torch.utils.data.TensorDataset(torch.arange(40).to(torch.bfloat16), torch.arange(40))


def table():
    import transformers

    import datasets

    dataset = datasets.Dataset.from_dict({"input_ids": [[n, n + 1] for n in range(40)], "label": range(40)})
    dataset.collate_fn = transformers.default_data_collator
    return dataset


def test_bfloat16_and_a_collator_come_through_a_daemon(serve):
    pytest.importorskip("datasets"), pytest.importorskip("transformers")
    module = "frameworks.test_served_frameworks"
    daemon = serve(f"halves={module}:halves", f"table={module}:table")
    values, numbers = map(torch.cat, zip(*daemon.connect("halves", 16, framework="torch"), strict=True))
    assert values.dtype == torch.bfloat16 and values.tolist() == numbers.tolist() == list(range(40))
    batches = list(daemon.connect("table", 16, shuffle=True, seed=0))
    assert all(torch.equal(batch["input_ids"][:, 0], batch["labels"]) for batch in batches)
    assert sorted(torch.cat([batch["labels"] for batch in batches]).tolist()) == list(range(40))
