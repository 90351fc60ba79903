"""ArrayDataset: the rows of arrays that the user already has."""

from collections.abc import Mapping
from typing import Any

from ringfeed_shared.datasets.arraylikes import open_array
from ringfeed_shared.datasets.casting import DTypes
from ringfeed_shared.datasets.stored import Part, StoredDataset
from ringfeed_shared.errors import DatasetChangedError


class ArrayDataset(StoredDataset):
    """A sample is a tuple, or for named arrays a dict, with one row of each array.

    NumPy arrays, memory maps, CPU tensors, and h5py and Zarr arrays are read in place; lists are copied.
    """

    def __init__(self, /, *arrays: Any, dtype: DTypes = None, **named: Any) -> None:
        if len(arrays) == 1 and isinstance(columns := arrays[0], Mapping) and not named:
            arrays, named = (), {str(name): value for name, value in columns.items()}
        if bool(arrays) == bool(named):
            raise TypeError(
                "Pass arrays either by position, ArrayDataset(x, y), or by name, ArrayDataset(x=x, y=y)."
            )
        values = named or {str(number): array for number, array in enumerate(arrays)}
        self._opened = {name: open_array(name, value) for name, value in values.items()}
        self._options = dtype, "dict" if named else "tuple"
        self._use_opened()

    def _use_opened(self) -> None:
        self._use({name: [part] for name, (part, _) in self._opened.items()}, *self._options)
        self.frozen = all(part.file for part, _ in self._opened.values())

    def __getstate__(self) -> tuple[dict[str, Any], str]:
        """Arrays that are in files go as their paths."""
        state = {name: value for name, value in vars(self).items() if name != "_fields"}
        state["_opened"] = {name: reopen or part for name, (part, reopen) in self._opened.items()}
        return state, self.fingerprint

    def __setstate__(self, pickled: tuple[dict[str, Any], str]) -> None:
        state, fingerprint = pickled
        vars(self).update(state)
        saved = state["_opened"].items()
        self._opened = {name: (kept, None) if isinstance(kept, Part) else kept() for name, kept in saved}
        self._use_opened()
        if self.fingerprint != fingerprint:
            files = ", ".join(part.file.path for part, _ in self._opened.values() if part.file)
            raise DatasetChangedError(
                f"The data in {files or 'the arrays'} is not what this dataset was pickled with."
            )
