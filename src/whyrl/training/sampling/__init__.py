"""Where a step's episodes come from, and whether a faster sampler can be trusted."""
