"""A safetensors model as transformers runs it, which shares no model code with ours."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import transformers
from tqdm import tqdm

from launcher.perplexity.windows import OnLogprobs, Windows
from launcher.settings import Config
from models.errors import UserError
from parallel.machine import hardware, memory
from parallel.place import Place

_FOR_WEIGHTS = 0.7  # of a device's memory. The rest is for a window's activations, and a layer that is brought in
_MOST_LOGITS = 1 << 26  # values of a pass
_FROM_FILES_ONLY = {"local_files_only": True, "trust_remote_code": False}


class Original:
    """It runs in rank 0's process. accelerate keeps what the GPUs cannot hold in RAM, and the rest on disk."""

    def __init__(self, config: Config, folder: Path) -> None:
        self._config, self._folder = config, folder
        with self._loading():
            settings = transformers.AutoConfig.from_pretrained(folder, **_FROM_FILES_ONLY)
            self.vocabulary: int = settings.get_text_config().vocab_size
            tokens = transformers.AutoTokenizer.from_pretrained(folder, **_FROM_FILES_ONLY).get_vocab()
        by_id = {id: spelling for spelling, id in tokens.items()}
        self.spellings: Sequence[str | None] = [by_id.get(id) for id in range(self.vocabulary)]

    @torch.no_grad()
    def score(self, windows: Windows, on_logprobs: OnLogprobs) -> np.ndarray:
        found, at_once = np.zeros(windows.scored), max(1, _MOST_LOGITS // self.vocabulary)
        device = hardware.device_type(self._config.device, self._config.kernels)
        with TemporaryDirectory() as offloaded, memory.needed_for(device, "baseline=", "Lower engine.context"):
            model = self._load(device, offloaded)
            for number, ids in enumerate(tqdm(windows, unit="window", disable=None, leave=False)):
                for start in range(windows.first, windows.length, at_once):
                    wanted = range(start, min(start + at_once, windows.length))
                    for index, logprobs in zip(wanted, self._logprobs(model, ids, wanted), strict=True):
                        found[windows.number(number, index)] = logprobs[ids[index]]
                        on_logprobs(windows.number(number, index), logprobs)
        return found

    def _logprobs(self, model: Any, ids: list[int], wanted: range) -> Iterator[np.ndarray]:
        """Each pass starts at the window's first token, since not every model can add several tokens to a cache."""
        inputs = torch.tensor([ids[: wanted.stop - 1]], device="cpu" if model.device.type == "meta" else model.device)
        for logits in model(inputs, use_cache=False, logits_to_keep=len(wanted)).logits[0, -len(wanted) :]:
            if (logprobs := logits.float().log_softmax(-1)).isnan().any():
                raise UserError(f"baseline={self._config.baseline} gives NaN. Try dtype=float32, or check its files.")
            yield logprobs.cpu().numpy()

    def _load(self, device: str, offloaded: str) -> Any:
        """In float32 unless asked otherwise, since bfloat16's rounding is as large as a good quantization's."""
        dtype = "float32" if self._config.dtype == "auto" else self._config.dtype
        placing = {"device_map": "auto", "max_memory": self._budgets(device), "offload_folder": offloaded}
        with self._loading():
            model, loading = transformers.AutoModelForCausalLM.from_pretrained(
                self._folder, dtype=dtype, use_safetensors=True, output_loading_info=True, **placing, **_FROM_FILES_ONLY
            )
        if missing := sorted(loading["missing_keys"]):  # which transformers fills with random values
            raise UserError(f"{self._folder} lacks {len(missing)} tensor(s), such as {missing[0]}. Download it again.")
        return model

    def _budgets(self, device: str) -> dict[int | str, int]:
        """Rank 0's `memory` keys hold for every device that the baseline uses."""
        on_gpu, on_host = (_of_rank_0(budget) for budget in (self._config.memory.device, self._config.memory.host))
        budgets: dict[int | str, float] = {"cpu": min(on_host, memory.host_share(Place())) - memory.rss()}
        if device == "cuda":
            torch.cuda.empty_cache()
            budgets |= {gpu: min(on_gpu, torch.cuda.mem_get_info(gpu)[0]) for gpu in range(torch.cuda.device_count())}
        return {name: max(0, int(_FOR_WEIGHTS * size)) for name, size in budgets.items()}

    @contextmanager
    def _loading(self) -> Iterator[None]:
        transformers.logging.disable_progress_bar()
        try:
            yield
        except Exception as error:  # which is of any type, for a file that transformers cannot use
            cause = str(error).strip().partition("\n")[0]
            raise UserError(
                f"transformers cannot load {self._folder}: {cause} Check its files, or give a GGUF as baseline=."
            ) from error


def _of_rank_0(budget: int | list[int | None] | None) -> float:
    return (budget[0] if isinstance(budget, list) else budget) or float("inf")
