"""Training on several devices with FSDP2. Rank 0 collects the episodes, and every rank trains on them."""

import os


def torchrun_rank() -> int | None:
    """Return this process's rank, if torchrun has started it as one of several."""
    is_one_of_several = "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1
    return int(os.environ["RANK"]) if is_one_of_several else None
