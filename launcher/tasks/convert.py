import logging
from pathlib import Path

from launcher.engine.adapters import adapter_paths
from launcher.runs.paths import Paths
from launcher.settings import Config
from models.convert import DEFAULT_QUANT
from models.convert.writer import convert
from models.errors import UserError
from models.sources.locate import locate, locate_safetensors

log = logging.getLogger(__name__)


def run(config: Config) -> int:
    paths = Paths(config)
    if (output := paths.output) is None or (output.exists() and not output.is_file()):
        raise UserError("task=convert needs a file to write. Pass output=model.gguf.")
    if len(adapters := adapter_paths(config.lora)) > 1:
        raise UserError("task=convert merges one adapter. Give one in lora=, and merge the next into the result.")
    lora = next(iter(adapters.values()), None)
    model, tag = locate_safetensors(config.model) if lora is None else _base(config.model)
    convert(model, output, config.convert.type or tag or DEFAULT_QUANT, last_check=paths.check_output, lora=lora)
    log.info("Wrote %s.", output)
    return 0


def _base(spec: str) -> tuple[Path, str | None]:
    """The model to merge an adapter into: safetensors if there are any, since they have not been quantized yet."""
    try:
        return locate_safetensors(spec)
    except UserError:
        return locate(spec), None
