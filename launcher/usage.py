"""What `--help` prints."""

import json

from launcher.settings import Config, leaves
from launcher.settings.presets import CONF, presets_of

_USAGE = """\
ggufrun runs GGUF models as they are, on one rank or many.

  ggufrun prompt="What is the capital of France?"
  ggufrun model=m.gguf mapping.pp_size=2 mapping.tp_size=2 input=in.jsonl output=out.jsonl
  ggufrun task=serve model=hf:org/repo:Q4_K_M
  ggufrun task=plan model=hf:org/repo:Q4_K_M cluster=2xh100
  torchrun --nproc-per-node=4 -m launcher model=m.gguf task=score input=in.jsonl

Keys, with their defaults:
{keys}

Presets:
{presets}

--cfg job prints the config, --config-dir and --config-name load your own, and --multirun sweeps over values.
--hydra-help lists the other flags."""


def usage() -> str:
    keys = (
        f"  {f'{key}={_shown(value)}':32}  {field.metadata['description']}" for key, value, field in leaves(Config())
    )
    groups = {folder.name: presets_of(folder.name) for folder in sorted(CONF.iterdir()) if folder.is_dir()}
    presets = (f"{group}: {', '.join(names)}" for group, names in groups.items() if names)
    return _USAGE.format(keys="\n".join(keys), presets="\n".join(presets))


def _shown(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
