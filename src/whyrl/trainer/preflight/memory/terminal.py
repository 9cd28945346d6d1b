"""A memory estimate is shown on a terminal as one table for each kind of GPU."""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from whyrl.doctor.report.rich_text import Trimmed, hanging, line
from whyrl.trainer.preflight.memory.estimate import GpuUsage, MemoryEstimate, gigabytes

STYLES = {"fits": "bold green", "tight": "bold yellow", "does-not-fit": "bold red"}
ORDER = (
    "weights optimizer gradients reference teacher verifier reward_model activations logits sampler cache server "
    "buffers runtime"
)


def render_estimate(estimate: MemoryEstimate) -> RenderableType:
    lengths = estimate.lengths
    machine = f"on {estimate.gpus} x {estimate.gpu}, of {gigabytes(estimate.capacity)} each"
    parts = ", ".join(f"{name} {size / 1e9:.1f}" for name, size in estimate.host.items())
    rows = [("Episodes", f"{lengths.episode:,} tokens each, with a prompt of {lengths.prompt:,}")]
    if (tokens := estimate.cache_tokens) is not None:
        rows.append(("Cache", f"{tokens:,} tokens on each server, or {tokens // lengths.episode:,} episodes"))
    rows.append(("Host", f"{gigabytes(estimate.host_peak)} at the peak ({parts})"))
    rows += [("Note", note) for note in (*estimate.notes, "This estimate has never been compared with a GPU.")]
    return Trimmed(
        Group(
            Text.assemble(
                (estimate.verdict.replace("-", " ").capitalize(), STYLES[estimate.verdict]), " ", line(machine)
            ),
            *(Group(Text(), _usage_table(usage)) for usage in estimate.cards),
            Text(),
            hanging((Text(label, "dim"), line(text)) for label, text in rows),
        )
    )


def _usage_table(usage: GpuUsage) -> Table:
    grid = Table(box=None, pad_edge=False, header_style="dim")
    grid.add_column(f"GB per GPU: {usage.count} x {usage.role}")
    for phase in usage.phases:
        grid.add_column(phase, justify="right")
    phases = usage.phases.values()
    for name in ORDER.split():
        if any(name in parts for parts in phases):
            grid.add_row(name, *(f"{parts[name] / 1e9:.1f}" if name in parts else "" for parts in phases))
    grid.add_row("total", *(f"{sum(parts.values()) / 1e9:.1f}" for parts in phases), style="bold")
    return grid
