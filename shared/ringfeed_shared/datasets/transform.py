"""A user's function applied to samples, in the workers."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ringfeed_shared.collation import Stacked, stack
from ringfeed_shared.datasets.adapt import fingerprint_of, needs_batches, read_batch
from ringfeed_shared.datasets.wrapper import Wrapper
from ringfeed_shared.errors import CollationError
from ringfeed_shared.schema import Branch, Column, Schema, field_array


class Map(Wrapper):
    """`fn(sample)` for each sample of `dataset`.

    With `batched=True`, `fn` gets exactly one batch of arrays, which it may change in place, and returns
    a batch with as many rows.
    """

    def __init__(self, dataset: Any, fn: Callable[[Any], Any], *, batched: bool = False) -> None:
        if not callable(fn):
            raise TypeError(f"Map needs a function as its second argument, not a {type(fn).__name__}.")
        super().__init__([dataset])
        # Samples come from the object as it was given, so that a TensorDataset still gives `fn` tensors.
        self.dataset, self.fn, self.batched = dataset, fn, batched
        self.schema, self.collate_fn, self.frozen = None, None, False

    def __getitem__(self, index: int) -> Any:
        index = self.in_range(index)
        return self._map_batch([index])[0] if self.batched else self.fn(self.dataset[index])

    @property
    def __getitems__(self) -> Callable[[Sequence[int]], Sequence[Any]] | None:
        if self.batched:
            return self._map_batch
        return self._map_samples if needs_batches(self.parts[0]) else None

    def _map_samples(self, indices: Sequence[int]) -> Sequence[Any]:
        return list(map(self.fn, read_batch(self.dataset, indices)))

    def _map_batch(self, indices: Sequence[int]) -> Sequence[Any]:
        if not len(indices):
            return []
        return _as_rows(self.fn(stack(read_batch(self.parts[0], indices)).batch()), len(indices))

    def _known_lengths(self) -> None:
        return None  # `fn` may change them.

    @property
    def fingerprint(self) -> str:
        """Holds the function's own `fingerprint`, but not its code, which varies with Python's version."""
        return self._digest("batched Map" if self.batched else "Map", fingerprint_of(self.fn).encode())


def _as_rows(batch: Any, rows: int) -> Stacked:
    whole = Schema.of_sample(batch)
    columns: list[Column] = []
    for field, value in zip(whole.fields, _leaves(whole.tree, batch), strict=True):
        shape = (len(value),) if isinstance(value, list) and field.dtype is None else field.shape
        if shape[:1] != (rows,):
            raise CollationError(
                f"The function of a batched Map got {rows} rows, but field {field.name!r} of its result "
                f"has the shape {shape}. Every field needs one row for each sample."
            )
        is_text = field.dtype is None
        columns.append(value if is_text else field_array(value, field.name).astype(field.dtype, copy=False))
    fields = tuple(field._replace(shape=field.shape[1:]) for field in whole.fields)
    return Stacked(Schema(whole.tree, fields), columns, rows)


def _leaves(node: Branch | int, value: Any) -> Iterator[Any]:
    if isinstance(node, int):
        yield value
    else:
        for child, item in zip(node.children, value.values() if node.kind == "dict" else value, strict=True):
            yield from _leaves(child, item)
