import json
import shutil

import gguf
import pytest
from safetensors.torch import load_file, save_file

from models.convert.writer import convert
from models.weights.header import read_header
from tests import tiny


class Folder:
    """A tiny model's folder, to edit and convert."""

    def __init__(self, path):
        self.path, self.output = path, path.parent / "out" / "model.gguf"
        self.output.parent.mkdir(exist_ok=True)

    def edit(self, file, drop=(), **changes):
        path = self.path / file
        content = json.loads(path.read_text()) if path.exists() else {}
        path.write_text(json.dumps({key: value for key, value in content.items() if key not in drop} | changes))

    def weights(self):
        return {name: tensor.clone() for name, tensor in load_file(self.path / "model.safetensors").items()}

    def save(self, weights):
        save_file(weights, self.path / "model.safetensors")

    def convert(self, quant="F32"):
        convert(self.path, self.output, quant)
        return self.output.read_bytes()

    def metadata(self):
        self.convert()
        return read_header(self.output).metadata

    def tensors(self, quant="F32"):
        """Read by the gguf package, not by our own reader."""
        self.convert(quant)
        return {tensor.name: tensor for tensor in gguf.GGUFReader(self.output).tensors}


@pytest.fixture
def make(tmp_path):
    def make(family="llama", **config_changes):
        shutil.rmtree(tmp_path / "model", ignore_errors=True)
        folder = Folder(tmp_path / "model")
        folder.model = tiny.build(family, folder.path, **config_changes)
        return folder

    return make
