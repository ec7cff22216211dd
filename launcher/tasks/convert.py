import logging

from launcher.runs.paths import Paths
from launcher.settings import Config
from models.convert import DEFAULT_QUANT
from models.convert.writer import convert
from models.errors import UserError
from models.sources.locate import locate_safetensors

log = logging.getLogger(__name__)


def run(config: Config) -> int:
    paths = Paths(config)
    if (output := paths.output) is None or (output.exists() and not output.is_file()):
        raise UserError("task=convert needs a file to write. Pass output=model.gguf.")
    folder, tag = locate_safetensors(config.model)
    convert(folder, output, config.convert.type or tag or DEFAULT_QUANT, last_check=paths.check_output)
    log.info("Wrote %s.", output)
    return 0
