"""Adapters in inference, against peft."""

import json
import shutil

import gguf
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from launcher import Engine, UserError, convert
from launcher.batch.prompts import Prompt
from launcher.engine.adapters import BASE
from launcher.settings import Sampling
from models.adapters.loading import read_adapter
from models.families import family_of
from models.weights.parts import read_model
from tests import tiny
from tests.adapting import logprobs_of, with_lora
from tests.marks import slow
from tests.zoo import EXACT_TOLERANCE, PROMPT, TEXT

FLOAT_KERNELS = {"kernels": "cpu", "dtype": "float32", "threads": 1}  # on F32 weights these round nothing
EVERYTHING = ["q_b_proj", "kv_b_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]  # routed experts too
ENDS = ["embed_tokens", "lm_head", "k_proj"]


def assert_runs_like(model, path, lora):
    """A prompt, and then recorded decode steps."""
    with Engine(path, lora=lora, **FLOAT_KERNELS) as engine:
        [made] = engine.generate({"prompt_ids": TEXT[:40]}, max_tokens=4, ignore_eos=True)
        [scored] = engine.score({"prompt_ids": TEXT})
    with torch.no_grad():
        assert made["logprobs"] == pytest.approx(logprobs_of(model, made).tolist(), abs=EXACT_TOLERANCE)
        expected = logprobs_of(model, {"prompt_ids": TEXT[:1], "token_ids": TEXT[1:]}).tolist()
    assert scored["logprobs"] == pytest.approx(expected, abs=EXACT_TOLERANCE)


def write_gguf(path, architecture, tensors, alpha=None):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    if alpha is not None:
        writer.add_float32("adapter.lora.alpha", alpha)
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def with_tuned_prompt(model, folder, tokens):
    torch.manual_seed(tokens)
    tuned = peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=tokens))
    tuned.save_pretrained(folder)
    return tuned


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"rank_pattern": {"q_proj": 7, r"layers\.1\.mlp\.up_proj": 2}, "alpha_pattern": {"v_proj": 1.5}}),
        ("qwen2", {"use_rslora": True}),
        ("llama", {"target_modules": ENDS}),
        ("llama3", {"target_modules": ENDS}),  # tied
        ("deepseek-v3", {"target_modules": EVERYTHING}),
        ("mixtral", {"target_modules": ["q_proj", "gate", "w1", "w2", "w3"]}),
    ],
)
def test_what_peft_saves(zoo, tmp_path, family, settings):
    model = with_lora(tiny.build(family, tmp_path / "source"), tmp_path / "lora", **settings)
    assert_runs_like(model, zoo.get(family).path, tmp_path / "lora")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "changes", "modules"),
    [("gpt-oss", {"intermediate_size": 128}, ["q_proj"]), ("qwen35moe", {}, ["in_proj_qkv", "in_proj_a", "out_proj"])],
)
def test_stacked_experts_beside_the_model_and_merged(tmp_path, family, changes, modules):
    """gpt-oss's are transposed, have gate and up in turns, and are as wide as the model."""
    stacks = {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"], "target_modules": modules}
    model = with_lora(tiny.convert(family, tmp_path, **changes), tmp_path / "lora", **stacks)
    assert_runs_like(model, tmp_path / "m.gguf", tmp_path / "lora")
    convert(tmp_path / "m.gguf", tmp_path / "merged.gguf", "F32", lora=tmp_path / "lora")
    assert_runs_like(model, tmp_path / "merged.gguf", None)


@pytest.mark.parametrize("form", ["gguf", "peft"])
def test_an_adapter_for_each_expert(zoo, tmp_path, form):
    """As llama.cpp converts it, and as peft saved it with transformers 4. The oracle has it merged."""
    model, tensors, generator = tiny.build("qwen3moe", tmp_path / "source"), {}, torch.Generator().manual_seed(0)
    experts = model.model.layers[1].mlp.experts
    weights = dict(zip(["gate", "up", "down"], [*experts.gate_up_proj.chunk(2, 1), experts.down_proj], strict=True))
    for name, weight in weights.items():
        count, rows, columns = weight.shape
        a, b = (torch.randn(count, *shape, generator=generator) / 8 for shape in [(3, columns), (rows, 3)])
        weight += 2 * b @ a
        if form == "gguf":
            tensors |= {f"blk.1.ffn_{name}_exps.weight.lora_a": a, f"blk.1.ffn_{name}_exps.weight.lora_b": b}
        for expert in range(count) if form == "peft" else []:
            module = f"base_model.model.model.layers.1.mlp.experts.{expert}.{name}_proj"
            tensors |= {f"{module}.lora_A.weight": a[expert].clone(), f"{module}.lora_B.weight": b[expert].clone()}
    if form == "gguf":
        lora = write_gguf(tmp_path / "a.gguf", "qwen3moe", tensors, alpha=6)
    else:
        save_file(tensors, (lora := tmp_path) / "adapter_model.safetensors")
        (lora / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 3, "lora_alpha": 6}))
    assert_runs_like(model, zoo.get("qwen3moe").path, lora)


@pytest.mark.parametrize("text_half", ["model", "model.language_model", "language_model.model"])
def test_alpha_pattern_matches_the_names_that_peft_saved(zoo, tmp_path, text_half):
    module = f"{text_half}.layers.1.self_attn.v_proj"
    tensors = {f"base_model.model.{module}.lora_{which}.weight": torch.ones(2, 2) for which in "AB"}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "lora_alpha": 2, "alpha_pattern": {module: 6}}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    assert read_adapter(tmp_path, family_of(read_model(zoo.get("llama").path))).factors["blk.1.attn_v"].scale == 3


def test_a_gguf_adapter_of_the_embedding_with_no_alpha(zoo, tmp_path):
    model, generator = tiny.build("llama", tmp_path / "source"), torch.Generator().manual_seed(0)
    a, b = (torch.randn(size, 2, generator=generator).half() / 8 for size in model.lm_head.weight.shape)
    model.model.embed_tokens.weight += a.float() @ b.float().T
    lora = write_gguf(tmp_path / "a.gguf", "llama", {"token_embd.weight.lora_a": a, "token_embd.weight.lora_b": b})
    assert_runs_like(model, zoo.get("llama").path, lora)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("mapping", [{}, slow({"tp_size": 2})])
def test_adapters_and_tuned_prompts_share_a_batch(zoo, tmp_path, mapping):
    def build():
        return tiny.build("deepseek-v3", tmp_path / "source")

    models = {
        "wide": with_lora(build(), tmp_path / "wide", target_modules=EVERYTHING),
        "short": with_tuned_prompt(build(), tmp_path / "short", 3),
        "ends": with_lora(build(), tmp_path / "ends", 1, r=2, target_modules=[*ENDS[:2], "kv_b_proj", "o_proj"]),
        "long": with_tuned_prompt(build(), tmp_path / "long", 18),
    }
    path, lora = zoo.get("deepseek-v3").path, [tmp_path / name for name in models]
    with Engine(path, lora=lora, mapping=mapping, **FLOAT_KERNELS) as engine:
        runtime, sampling = engine._runtime(), Sampling(max_tokens=4, ignore_eos=True)
        adapters, prompt = [*runtime.adapters.values(), BASE], Prompt(0, ids=PROMPT * 3)
        for _ in range(2):  # the second time, each finds its own prefix in the cache
            made = [next(runtime.generations([prompt], sampling, adapter=adapter)) for adapter in adapters]
            for row, model in zip(runtime.rows(made), [*models.values(), build()], strict=True):
                assert row["logprobs"] == pytest.approx(logprobs_of(model, row).tolist(), abs=EXACT_TOLERANCE)


@pytest.fixture(scope="module")
def for_llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    with_lora(tiny.build("llama", folder / "source"), folder / "lora", target_modules=["q_proj", "up_proj"])
    return folder / "lora"


def with_settings(**settings):
    def change(folder):
        config = folder / "adapter_config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | settings))

    return change


def with_tensors(changed):
    def change(folder):
        tensors = {name: value.clone() for name, value in load_file(folder / "adapter_model.safetensors").items()}
        save_file(changed(tensors), folder / "adapter_model.safetensors")

    return change


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        (
            "qwen2",
            None,
            r"another model .* B \[160, 4\] and A \[4, 128\] for blk.0.ffn_up, whose shape is \[160, 224\]",
        ),
        ("mixtral", None, "another model .* adapts blk.0.ffn_up"),
        ("llama", with_tensors(lambda all: {k.replace(".2.", ".7."): v for k, v in all.items()}), "layers"),
        ("llama", with_tensors(lambda all: {k: v for k, v in all.items() if ".2." not in k}), "model of 2 layers"),
        ("llama", with_tensors(lambda all: {k: v for k, v in all.items() if "_B" not in k}), "no matching lora_A"),
        ("llama", with_tensors(lambda all: {k: v / 0 for k, v in all.items()}), "NaN or infinity"),
        ("llama", with_tensors(lambda all: all | {"model.norm.weight": torch.ones(2)}), "model.norm.weight"),
        ("llama", with_settings(use_dora=True), "use_dora"),
        ("llama", with_settings(init_lora_weights="pissa_niter_4"), "pissa_niter_4"),
        ("llama", with_settings(peft_type="IA3"), "IA3"),
        ("llama", with_settings(lora_alpha="much"), "lora_alpha"),
        ("llama", with_settings(alpha_pattern={"(": 1}), "adapter_config.json"),
        ("llama", lambda folder: (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin"), "pickle"),
        ("llama", lambda folder: (folder / "adapter_model.safetensors").write_text("<html>"), "Cannot read"),
        ("llama", shutil.rmtree, "does not exist"),
    ],
)
def test_a_folder_that_would_run_wrongly_is_refused(zoo, for_llama, tmp_path, family, change, named):
    folder = shutil.copytree(for_llama, tmp_path / "lora")
    if change:
        change(folder)
    with pytest.raises(UserError, match=named):
        Engine(zoo.get(family).path, lora=folder)


def test_a_file_that_would_run_wrongly_is_refused(zoo, tmp_path):
    path = zoo.get("llama").path
    pair = {"blk.0.attn_q.weight.lora_a": torch.ones(2, 128), "blk.0.attn_q.weight.lora_b": torch.ones(128, 2)}
    for lora, named in [
        (write_gguf(tmp_path / "a.gguf", "qwen2", pair), "architecture qwen2.* is llama"),
        (write_gguf(tmp_path / "b.gguf", "llama", pair | {"blk.0.attn_norm.weight": torch.ones(128)}), "attn_norm"),
        (path, "not a LoRA adapter"),
        ([tmp_path / "a.gguf", tmp_path / "other/a.gguf"], "same name"),
    ]:
        with pytest.raises(UserError, match=named):
            Engine(path, lora=lora)
