"""A plan in words."""

from collections import Counter

from models.offload.residency import Part
from parallel.mapping import Mapping
from parallel.planner.plans import Plan


def size(count: float) -> str:
    unit, shift = next((pair for pair in (("GiB", 30), ("MiB", 20)) if abs(count) >= 1 << pair[1]), ("KiB", 10))
    return f"{count / (1 << shift):.1f} {unit}"


def overrides_for(mapping: Mapping, prefix: str = "mapping.") -> list[str]:
    keys: dict[str, object] = {"dp_size": mapping.dp_size} if mapping.dp_size > 1 else {}
    keys |= {"pp_size": mapping.pp_size, "tp_size": mapping.tp_size}
    if mapping.moe_ep_size is not None:
        keys["moe_ep_size"] = mapping.moe_ep_size
    if mapping.pp_size > 1:
        keys["pp_partition"] = f"[{','.join(map(str, mapping.pp_partition))}]"
    return [f"{prefix}{key}={value}" for key, value in keys.items()]


def offloading(plan: Plan) -> str | None:
    """What is not on the devices, over all ranks."""
    parts, paged = Counter[Part](), 0
    for footprint in plan.footprints:
        paged += footprint.residency.offloaded_bytes(paged=True)
        for item in footprint.residency.offloaded:
            parts[item.part] += item.nbytes
    if not parts:
        return None
    listed = ", ".join(f"{part.name.lower().replace('_', ' ')} {size(count)}" for part, count in parts.most_common())
    unheld = f"; {size(paged)} of that does not fit the host either, and is read from the file at each use"
    return f"to the host: {listed}{unheld if paged else ''}"
