from pathlib import Path
from tempfile import TemporaryDirectory

from launcher.settings import Config
from launcher.tasks.paths import Paths
from models.convert import DEFAULT_QUANT, STAGING_PREFIX
from models.convert.writer import convert
from models.errors import UserError
from models.sources.locate import locate_safetensors


def run(config: Config) -> int:
    paths = Paths(config)
    if (output := paths.output) is None or (output.exists() and not output.is_file()):
        raise UserError("task=convert needs a file to write. Pass output=model.gguf.")
    folder, tag = locate_safetensors(config.model)
    with paths.using("output"), TemporaryDirectory(prefix=STAGING_PREFIX, dir=output.parent) as staging:
        convert(folder, whole := Path(staging, output.name), config.convert.type or tag or DEFAULT_QUANT)
        paths.check_output()
        whole.replace(output)
    return 0
