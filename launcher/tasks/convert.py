from launcher.settings import Config
from launcher.tasks.paths import Paths
from models.convert import DEFAULT_QUANT
from models.convert.writer import convert
from models.errors import UserError
from models.sources.locate import locate_safetensors


def run(config: Config) -> int:
    if (output := Paths(config).output) is None:
        raise UserError("task=convert needs a file to write. Pass output=model.gguf.")
    folder, tag = locate_safetensors(config.model)
    convert(folder, output, config.convert.type or tag or DEFAULT_QUANT)
    return 0
