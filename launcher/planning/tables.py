"""The tables of task=plan."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from launcher.planning.verdict import fits_in
from parallel.planner.plans import Plan
from parallel.planner.words import size

_FITS = {"gpu": "in GPU", "ram": "in RAM", "disk": "from disk"}


def show_ranks(plan: Plan) -> None:
    tokens = plan.footprints[0].job.cache_tokens.wanted
    columns = "rank", "node", "device", "layers", "weights", "on device", "step", "KV cache", "headroom", "peak RAM"
    title = (
        f"Memory, with up to {tokens} tokens of KV cache; more comes out of headroom. Step (activations) and peak RAM "
        "are estimates."
    )
    table = _table(title, *columns)
    for rank, (hardware, footprint) in enumerate(zip(plan.hardware, plan.footprints, strict=True)):
        layers, cache = footprint.stage.layers, footprint.wanted_cache_bytes
        held = footprint.weight_bytes, footprint.residency.device_bytes, footprint.step_bytes, cache
        sizes = map(size, (*held, footprint.headroom_bytes, footprint.peak_rss_bytes))
        table.add_row(str(rank), str(hardware.node), Text(hardware.name), f"{layers[0]}-{layers[-1]}", *sizes)
    _show(table)


def show_ranking(plans: list[Plan]) -> None:
    job = plans[0].footprints[0].job
    title = (
        "Mappings, best first, and then those with replicas. Speeds are estimates, for sequences that have reached "
        f"{job.cache_tokens.wanted // 2} tokens."
    )
    columns = (
        "ms/token, 1 sequence",
        "batch size",
        "batch tokens/s",
        f"prefill tokens/s, {job.max_batch_tokens} a step",
    )
    table = _table(title, "dp", "pp", "tp", "fits", *columns)
    for plan in plans:
        mapping, speed, where = plan.mapping, plan.estimate, fits_in(plan.samples)
        fits = "offloaded" if where == "ram" and plan.seems_to_offload else _FITS[where]
        rates = f"{1000 / speed.decode:.1f}", str(speed.sequences), _rate(speed.batch), _rate(speed.prefill)
        sizes = map(str, (mapping.dp_size, mapping.pp_size, mapping.tp_size))
        table.add_row(*sizes, fits if plan.seems_to_fit else "no", *rates)
    _show(table)


def _rate(tokens: float) -> str:
    return f"{tokens:.0f}" if tokens >= 10 else f"{tokens:.2g}"


def _table(title: str, *columns: str) -> Table:
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, min_width=len(title))
    for column in columns:
        table.add_column(column, justify="right")
    return table


def _show(table: Table) -> None:
    Console(width=200).print(table)  # a narrow terminal wraps the lines, where rich would cut the figures
