"""What the name of a GPU says. Every word of it counts, since `8xh100`, `gh200` and `h100-nvl` are not one `h100`."""

import re
from typing import Any

from parallel.planner.catalog import CATALOG, OTHER_SIZES

_ANY_SXM = 200  # GB/s of NVLink, for a GPU that is known only by that board
_LARGEST_REFITTED = 24  # GB, of the GPUs that are resold with twice their memory
_FREE = 0.975  # of the size in a GPU's name

_MAKERS = r"nvidia|geforce|tesla|quadro|amd|radeon|instinct|rtx|gtx|rx|gpu|blackwell|generation|workstation|edition"
_FORMS = r"sxm\d?|pcie|hbm\de?"
_EDITIONS = ("ti", "super", "ada", "nvl", "xt", "xtx")
# 8xh100, h100 x8 and Slurm's h100:8. But x16, and x8 after PCIe, are lanes.
_COUNT = re.compile(
    r"^(\d{1,3}) ?[x×*](?!tx?\b)|(?: ?: ?|(?<!pcie)(?: |(?<=[\db]))[x×*] ?(?!16))(\d{1,2})$",
)
_SIZE = re.compile(r"(?<![a-z\d.,])(\d+) ?g(?:i?b)?\b(?!\.)")
_JOINED = re.compile(r"(?<=\d)(?=sxm|pcie)|(?<=ti)(?=\d+gb)|(?<=rtx)(?=pro)|(?<=pro)(?=\d)")  # h100pcie, 4060ti16gb


def described(given: dict[str, Any], from_driver: bool = False) -> dict[str, Any]:
    """A GPU's fields, with what its name adds. With `memory` among them, the name may be any label."""
    typed, count = str(given.get("model", "")), None
    name = re.sub(r"[\s_-]+", " ", typed.lower()).replace("pci e", "pcie").strip()
    if not from_driver:  # whose name is always that of one GPU
        name, count = _without_count(name)
        if _COUNT.search(name) or re.match(r"\d\d? (?!g)", name) or (count and given.get("count", count) != count):
            raise ValueError(f"the count of {typed} is not clear. Write it as in {{model: h100, count: 8}}")
    given = given if count is None else given | {"model": name}
    name = _JOINED.sub(" ", name)
    sizes = [int(size) for size in _SIZE.findall(name)]
    name = re.sub(rf"(?:(?<=\d)|(?<=ti))(?=({'|'.join(_EDITIONS)})+\b)", " ", _SIZE.sub(" ", name))  # 4070tisuper
    words = re.sub(rf"\b({_MAKERS})(?![a-z]):?", " ", name).split()
    forms = [word for word in words if re.fullmatch(_FORMS, word)]
    model = " ".join(word for word in words if word not in forms)

    found: dict[str, Any] = {} if count is None else {"count": count}
    if entry := ("pcie" in forms and CATALOG.get(f"{model} pcie")) or CATALOG.get(model):
        bandwidth = OTHER_SIZES.get((model, sum(sizes)), entry.bandwidth)
        found |= {"memory": entry.free << 30, "bandwidth": bandwidth, "tflops": entry.tflops, "pcie": entry.pcie}
        found["link"] = None if "pcie" in forms else entry.link
    elif any(form.startswith("sxm") for form in forms):
        found["link"] = _ANY_SXM
    if "memory" in given:
        return found | given

    if sizes:
        rest = [word for word in model.split() if word not in _EDITIONS]
        if len(sizes) > 1 or len(rest) > 1 or not all(re.fullmatch(r"(?!\d\d?x?$)[a-z\d]+", word) for word in rest):
            raise ValueError(f"{typed} is not understood. Write it as in {{model: mine, count: 2, memory: 48GiB}}")
        memory = (entry.free if entry and sizes[0] == entry.size else int(_FREE * sizes[0])) << 30
        is_refitted = (count or 1) == 1 and entry and entry.size <= _LARGEST_REFITTED
        if entry and memory > (2.1 if is_refitted else 1.2) * found["memory"]:
            raise ValueError(f"{typed} may give the memory of all its GPUs. Give the memory of one")
        return found | {"memory": memory} | given
    if entry is None:
        raise ValueError(f"give its memory, since {typed or 'this GPU'} is none of {', '.join(CATALOG)}")
    if model == "v100":
        raise ValueError(f"{typed} is made with 16 GB and with 32. Say which, as in {typed}-16gb")
    return found | given


def _without_count(name: str) -> tuple[str, int | None]:
    if (match := _COUNT.search(name)) is None:
        return name, None
    return (name[: match.start()] + name[match.end() :]).strip(), int(match[1] or match[2])
