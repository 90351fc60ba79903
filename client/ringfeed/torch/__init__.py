"""A replacement for `torch.utils.data.DataLoader` that yields the same batches. See docs/from-torch.md."""

from ringfeed_shared.extras import require

require("torch", "torch")

from ringfeed.torch._loader import DataLoader  # noqa: E402

__all__ = ["DataLoader"]
