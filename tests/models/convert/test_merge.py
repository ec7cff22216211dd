"""task=convert with lora=, against peft's own merge."""

import shutil

import gguf
import numpy as np
import peft
import pytest
import torch
from safetensors.numpy import save_file

from launcher import Engine, UserError, convert
from models.convert import tensors
from models.convert import writer as writing
from models.weights import stored
from tests import tiny
from tests.adapting import logprobs_of, with_lora
from tests.editing import Editable
from tests.zoo import EXACT, EXACT_TOLERANCE, TEXT

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ENDS = ["embed_tokens", "lm_head"]
FEED_FORWARD = ["gate_proj", "up_proj", "down_proj"]  # routed experts too


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that pieces end inside heads and experts."""
    monkeypatch.setattr(stored, "_PIECE_VALUES", 7000)
    monkeypatch.setattr(tensors, "PIECE_VALUES", 7000)


@pytest.fixture
def merge(tmp_path):
    def run(model, lora, kind="F32"):
        convert(model, tmp_path / "merged.gguf", kind, overwrite=True, lora=lora)
        return tmp_path / "merged.gguf"

    return run


@pytest.fixture(scope="module")
def llama_lora(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    with_lora(tiny.build("llama", folder / "source"), folder / "lora")
    return folder / "lora"


def scores(path, **settings):
    with Engine(path, threads=1, **EXACT, **settings) as engine:
        return engine.score({"prompt_ids": TEXT})[0]["logprobs"]


def assert_same_weights(ours, expected):
    assert ours.tensors.keys() == expected.tensors.keys()
    for name, values in expected.tensors.items():
        np.testing.assert_allclose(ours.tensors[name], values, atol=1e-6, err_msg=name)


def in_older_layout(model):
    """One tensor for K and V, as in R1's files, one for gate and up, and one for each expert, as in Mixtral's."""
    held = model.tensors
    for name in list(held):
        if name.endswith("attn_k_b.weight"):
            both = np.concatenate([held.pop(name).transpose(0, 2, 1), held.pop(name.replace("k_b", "v_b"))], 1)
            held[name.replace("k_b", "kv_b")] = both.reshape(-1, both.shape[-1])
        elif name.endswith("gate_exps.weight"):
            halves = held.pop(name), held.pop(name.replace("gate", "up"))
            held[name.replace("gate", "gate_up")] = np.concatenate(halves, 1)
        elif name.endswith("down_exps.weight"):
            held |= {name.replace("_exps", f".{index}"): expert for index, expert in enumerate(held.pop(name))}
    return model


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("llama", [*ENDS, *FEED_FORWARD, "q_proj", "k_proj", "o_proj"]),
        ("mixtral", ["v_proj", "gate", "w1", "w2", "w3"]),
        ("qwen2moe", ["q_proj", "shared_expert_gate"]),
        ("deepseek-v3", [*FEED_FORWARD, "q_a_proj", "kv_a_proj_with_mqa", "kv_b_proj"]),
    ],
)
def test_the_weights_are_those_of_pefts_merge(zoo, merge, tmp_path, family, targets):
    base, source, lora = zoo.get(family).path, tmp_path / "source", tmp_path / "lora"
    adapted = with_lora(tiny.build(family, source), lora, target_modules=targets)
    adapted.merge_and_unload().save_pretrained(shutil.copytree(source, tmp_path / "by-peft"))
    convert(tmp_path / "by-peft", tmp_path / "expected.gguf", "F32")
    expected = Editable(tmp_path / "expected.gguf")
    for model in (source, base):
        assert_same_weights(ours := Editable(merge(model, lora)), expected)
        assert ours.keys == expected.keys
    if family == "deepseek-v3":
        older = in_older_layout(Editable(base)).save(tmp_path / "older.gguf")
        assert_same_weights(Editable(merge(older, lora)), in_older_layout(expected))


@pytest.mark.parametrize("targets", [ENDS[:1], ENDS[1:], ["v_proj"]], ids=str)
def test_tied_ends_part_when_one_changes(zoo, merge, tmp_path, targets):
    """peft's merge would change both ends, so the oracle is the adapter as peft runs it."""
    adapted = with_lora(tiny.build("llama3", tmp_path / "source"), tmp_path / "lora", target_modules=targets)
    with torch.no_grad():
        expected = logprobs_of(adapted, {"prompt_ids": TEXT[:1], "token_ids": TEXT[1:]}).tolist()
    for model in (tmp_path / "source", zoo.get("llama3").path):
        path = merge(model, tmp_path / "lora")
        assert ("output.weight" in Editable(path).tensors) == (targets != ["v_proj"])
        assert scores(path) == pytest.approx(expected, abs=EXACT_TOLERANCE)


def test_a_gguf_adapter_and_a_quantized_split_set(zoo, merge, ggufrun, tmp_path):
    base = zoo.get("deepseek-v3", "Q4_0").path
    with Engine(base, threads=1, finetune={"learning_rate": 0.02}) as engine:
        engine.step({"prompt_ids": TEXT})
        engine.save(tmp_path / "lora")
    Editable(base).save(tmp_path / "split.gguf", tensors_a_part=20)
    path = merge(next(tmp_path.glob("split-00002-*")), lora := tmp_path / "lora/adapter.gguf")
    expected = scores(base, lora=lora)
    assert scores(path) == pytest.approx(expected, abs=EXACT_TOLERANCE) and expected != pytest.approx(scores(base), 0.1)
    assert not any(key.startswith("split.") for key in Editable(path).keys)
    done = ggufrun("task=convert", f"model={base}", f"lora={lora}", "convert.type=Q4_0", "output=q.gguf")
    assert Editable("q.gguf").types == Editable(base).types and "already Q4_0" in done.err


def test_keys_keep_their_types_and_bytes(zoo, merge, llama_lora, tmp_path):
    model, writer = Editable(zoo.get("llama").path), gguf.GGUFWriter(tmp_path / "base.gguf", "llama")
    writer.add_custom_alignment(64)
    writer.add_uint64("own.large", 1 << 40)
    writer.add_float64("own.exact", 0.1)
    writer.add_key_value("own.bytes", [b"\xff\xfe", b"a"], gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.STRING)
    for key, value in list(model.keys.items())[1:]:
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in model.tensors.items():
        writer.add_tensor(name, values)
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()

    def entries(path):
        fields = gguf.GGUFReader(path).fields.values()
        return {field.name: b"".join(map(bytes, field.parts)) for field in fields if not field.name.startswith("GGUF.")}

    before, after = entries(tmp_path / "base.gguf"), entries(path := merge(tmp_path / "base.gguf", llama_lora, "F16"))
    changed = {key for key in before | after if before.get(key) != after.get(key)}
    assert changed == {"general.alignment", "general.file_type", "general.quantization_version"}
    assert scores(path) == pytest.approx(scores(tmp_path / "base.gguf", lora=llama_lora), abs=0.02)


def test_what_cannot_be_merged_is_refused(zoo, merge, ggufrun, llama_lora, tmp_path):
    peft.PromptTuningConfig(num_virtual_tokens=2).save_pretrained("tuned")
    save_file({"prompt_embeddings": np.ones((2, 128), "f")}, "tuned/adapter_model.safetensors")
    llama = zoo.get("llama").path
    for model, lora, named in [
        (llama, "tuned", "tuned prompt"),
        (llama, "absent", "does not exist"),
        (zoo.get("mixtral").path, llama_lora, "another model"),
        (zoo.folder / "mixtral", llama_lora, "another model"),
    ]:
        with pytest.raises(UserError, match=named):
            merge(model, lora)
    with pytest.raises(UserError, match="files that the conversion reads"):
        convert(llama, "tuned/adapter_model.safetensors", overwrite=True, lora="tuned")
    ggufrun("task=convert", f"model={llama}", "lora=[tuned,other]", "output=m.gguf").assert_refused("one adapter")
    assert [path.name for path in tmp_path.iterdir()] == ["tuned"]


@pytest.mark.parametrize("kind", ["NVFP4", "F32"])
def test_scaled_experts_are_merged_only_if_the_scale_applies_to_the_adapter_too(merge, tmp_path, kind):
    original = tiny.convert("mixtral", tmp_path, intermediate_size=64)  # a block of NVFP4
    with_lora(original, lora := tmp_path / "lora", target_modules=["w2"])
    model, rng = Editable(tmp_path / "m.gguf"), np.random.default_rng(0)
    for name in [name for name in model.tensors if name.endswith("down_exps.weight")]:
        *outer, columns = model.tensors[name].shape
        model.tensors[name.replace("weight", "scale")] = np.full(outer[0], 0.25, "f")
        if kind == "NVFP4":
            blocks = rng.integers(256, size=(*outer, columns // 64, 36), dtype=np.uint8)
            blocks[..., :4] = 0x20  # the scales
            model.tensors[name], model.types[name] = blocks.reshape(*outer, -1), gguf.GGMLQuantizationType.NVFP4
    base = model.save(tmp_path / "base.gguf")
    if kind == "NVFP4":
        with pytest.raises(UserError, match="ffn_down_exps, which cannot be merged"):
            merge(base, lora)
    else:
        assert scores(merge(base, lora)) == pytest.approx(scores(base, lora=lora), abs=EXACT_TOLERANCE)


def test_a_model_that_changes_during_the_merge_leaves_no_result(zoo, merge, llama_lora, tmp_path, monkeypatch):
    base, real = shutil.copy(zoo.get("llama").path, tmp_path / "base.gguf"), writing._append_data

    def after_a_change(*arguments):
        with base.open("r+b") as file:
            file.seek(-100, 2)
            file.write(bytes(100))
        real(*arguments)

    monkeypatch.setattr(writing, "_append_data", after_a_change)
    with pytest.raises(UserError, match=r"base\.gguf was overwritten"):
        merge(base, llama_lora)
    assert list(tmp_path.iterdir()) == [base]
