"""The model, its packed batches, its optimizer and its checkpoints."""
