"""Which keys each task uses, and what becomes of a key that is set and has no effect."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from launcher.settings.config import Config
from launcher.settings.server import default_sampling
from launcher.settings.validation import leaves
from models.errors import UserError

log = logging.getLogger(__name__)

ENGINE = "Engine"  # the Python API, in place of a task

# A name stands for a key, or for a whole group.
_RESOURCES = (
    *("device", "share_gpus", "all_reduce", "threads", "kernels", "repack", "mapping", "memory"),
    *("engine.max_batch_tokens", "engine.max_seqs", "engine.cache_tokens", "engine.prefix_cache"),
)
_NUMERICS = ("dtype", "placement", "engine.cache_type")
_DRAFTS = ("engine.draft", "engine.draft_tokens")
_FUSE = ("finetune.fuse",)
_LOADING = ("lora", "metadata", "engine.context", *_RESOURCES, *_NUMERICS)
_RUN = (*_LOADING, "report", "trace")
_GENERATING = ("chat_template", "sampling", *_DRAFTS)
_SCHEMA = ("sampling.response_format",)
_ROWS = ("prompt", "system", "input", "shard", "output", "chat_template")
_TRAINING_LOOP = tuple(
    f"finetune.{key}" for key in ("batch_size", "epochs", "eval_split", "eval_every", "checkpoint_every")
)
_OTHER_RUNS = ("sampling", "server", "finetune", "rollout")


@dataclass(frozen=True)
class _Keys:
    used: tuple[str, ...]
    but: tuple[str, ...] = ()  # the keys that a used group's task leaves out
    harmless: tuple[str, ...] = ()  # unused, but nobody would expect another result of them


_TASKS = {
    "generate": _Keys((*_RUN, *_ROWS, *_GENERATING)),
    "score": _Keys((*_RUN, *_ROWS), harmless=_DRAFTS),
    "perplexity": _Keys((*_RUN, "input", "baseline"), harmless=_DRAFTS),
    "embed": _Keys((*_RUN, *_ROWS), ("system",), _DRAFTS),
    "tokenize": _Keys((*_ROWS, "metadata"), harmless=(*_RESOURCES, *_NUMERICS, *_DRAFTS)),
    "chat": _Keys((*_RUN, *_GENERATING, "prompt"), _SCHEMA),
    "serve": _Keys((*_RUN, *_GENERATING, "server"), _SCHEMA),
    "bench": _Keys(_RUN),
    "convert": _Keys(("output", "lora", "convert"), harmless=(*_RESOURCES, *_DRAFTS)),
    "finetune": _Keys((*_RUN, "input", "output", "chat_template", "finetune"), _FUSE, (*_DRAFTS, *_FUSE)),
    "rollout": _Keys((*_RUN, *_GENERATING, "input", "output", "finetune", "rollout"), _SCHEMA),
    # These two are added to the keys of another run.
    "plan": _Keys((*_RUN, *_ROWS, *_DRAFTS, *_OTHER_RUNS, "cluster", "sbatch")),
    "verify": _Keys((*_LOADING, "report", "prompt", "chat_template"), harmless=(*_DRAFTS, *_OTHER_RUNS)),
    # A program with its own loop or server may hand over whole groups, and use the rest of them itself.
    ENGINE: _Keys((*_LOADING, *_GENERATING, "system", "finetune", "rollout.kl"), _TRAINING_LOOP, _OTHER_RUNS),
}
ONLY_FOR_PLANNING = ("task", "cluster", "sbatch", "report", "overwrite", "mapping")
_PLANNED = ("generate", "serve", "finetune", "rollout")
_ALWAYS_TEMPLATED = ("chat", "serve", "finetune", "rollout")
_REMEDIES = {("convert", "dtype"): "Use convert.type for the type of the weights."}

# Keys of a task that another key's value leaves with nothing to do: the keys, when, and why.
_OUTWEIGHED: tuple[tuple[tuple[str, ...], Callable[[Config], bool], str], ...] = (
    (
        ("sampling.top_k", "sampling.top_p", "sampling.min_p"),
        lambda config: config.task in ("generate", "chat") and not config.sampling.temperature,
        "sampling.temperature is 0, which is greedy",
    ),
    (("engine.draft_tokens",), lambda config: config.engine.draft is None, "engine.draft is not set"),
    (("finetune.epochs",), lambda config: config.finetune.steps is not None, "finetune.steps is set"),
    (("finetune.eval_every",), lambda config: not config.finetune.eval_split, "finetune.eval_split is 0"),
    (
        ("chat_template",),
        lambda config: config.chat_template is False and config.prompt is None,
        "it is for prompt=. A row's prompt is always raw text, and its messages always go through the template",
    ),
)


def set_keys(config: Config) -> list[str]:
    """The keys that differ from their defaults. Being given is no sign, since a saved config spells out every key."""
    defaults = replace(Config(), sampling=default_sampling(config.task))
    pairs = zip(leaves(config), leaves(defaults), strict=True)
    return [key for (key, value, _), (_, default, _) in pairs if value != default]


def unused_keys(config: Config, task: str) -> Iterator[str]:
    keys = _TASKS[task]
    everywhere = ("model",) if task == ENGINE else ("model", "task", "overwrite")
    for key in set_keys(config):
        untemplated = key == "chat_template" and config.chat_template is False and task in _ALWAYS_TEMPLATED
        if untemplated or among(key, keys.but) or not among(key, (*everywhere, *keys.used)):
            yield key


def planned_task(config: Config) -> tuple[str, list[str]]:
    """The task to plan for, and the given keys that it would refuse: the first that uses them all, or the default."""
    unused = {task: [key for key in unused_keys(config, task) if key not in ONLY_FOR_PLANNING] for task in _PLANNED}
    task = next((task for task, keys in unused.items() if not keys), Config.task)
    return task, unused[task]


def check_unused(config: Config, task: str, is_shared: Callable[[str], bool] = lambda _: False) -> None:
    """Refuse the keys that could mislead about the result, and warn of the others.

    `is_shared` says whether a key was set for several tasks at once, of which this one need not use it.
    """
    unused, who = list(unused_keys(config, task)), "An Engine" if task == ENGINE else f"task={task}"
    if refused := [key for key in unused if not among(key, _TASKS[task].harmless) and not is_shared(key)]:
        raise UserError(f"{who} has no use for {_listed(refused)}. {_remedy(config, task, refused)}")
    # Scripts give these two to every command, and a task without ranks does run on a CPU.
    if told := [key for key in unused if key != "threads" and (key, config.device) != ("device", "cpu")]:
        log.warning("Warning: %s ignores %s.", who, _listed(told))
    if task not in (ENGINE, "plan"):
        used = set(set_keys(config)) - set(unused)
        for keys, applies, reason in _OUTWEIGHED:
            if applies(config) and (idle := [key for key in keys if key in used]):
                log.warning("Warning: ignoring %s, since %s.", _listed(idle), reason)


def among(key: str, names: Iterable[str]) -> bool:
    return not {key, key.partition(".")[0]}.isdisjoint(names)


def _remedy(config: Config, task: str, keys: list[str]) -> str:
    leave = f"Leave out {_listed(keys)}" if len(keys) == 1 else "Leave them out"
    if task == ENGINE:
        return f"{leave}: that is for the command line, or for the engine's methods."
    if special := _REMEDIES.get((task, keys[0])):
        return special
    others = [other for other in _TASKS if other != ENGINE and set(keys).isdisjoint(unused_keys(config, other))]
    others = [other for other in others if other != "plan"] or others  # which only passes most keys on
    return f"{leave}, or use task={' or '.join(others)}." if 0 < len(others) < 3 else f"{leave}, or name another task."


def _listed(keys: list[str]) -> str:
    return ", ".join(f"{key}=" for key in keys)
