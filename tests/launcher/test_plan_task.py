import json
import re
import shlex
from pathlib import Path

import pytest

from benchmarks import shapes
from parallel.planner.cluster import Card

GIB = 1 << 30


@pytest.fixture(scope="module")
def r1(tmp_path_factory):
    """DeepSeek-R1's 58 expert layers, 130 GiB of holes."""
    shapes.write(shapes.MODELS["r1-58layers"], path := tmp_path_factory.mktemp("r1") / "m.gguf", hollow=True)
    return path


@pytest.fixture(scope="module")
def llama_8b(tmp_path_factory):
    shapes.write(shapes.MODELS["llama-8b"], path := tmp_path_factory.mktemp("8b") / "m.gguf", hollow=True)
    return path


@pytest.fixture
def plan(ggufrun):
    def run(model, *arguments):
        done = ggufrun("task=plan", f"model={model}", "report=plan.json", *arguments)
        assert done.status == 0, done
        return json.loads(Path("plan.json").read_text()), done.out

    return run


def best_command(out):
    return shlex.split(out.split("The best mapping:\n")[1].splitlines()[0])


def test_r1_fits_two_h100s_and_no_context_that_they_cannot_hold(plan, r1):
    report, out = plan(r1, "cluster=2xh100")
    assert report["fits"] and "It fits in GPU memory" in out and "Offloaded" not in out
    assert [rank["device_weight_bytes"] for rank in report["ranks"]] == [r["weight_bytes"] for r in report["ranks"]]
    report, out = plan(r1, "cluster=2xh100", "engine.context=3000000")
    assert not report["fits"] and "It needs memory.device=" in out and "best mapping" not in out


def test_one_4090_leaves_only_routed_experts_on_the_host(plan, r1):
    report, out = plan(r1, "cluster=1x4090")
    [line] = [line for line in out.splitlines() if line.startswith("Offloaded")]
    assert report["fits"] and 10 * GIB < report["ranks"][0]["device_weight_bytes"] < 20 * GIB
    assert line.startswith("Offloaded to the host: routed experts 11") and "attention" not in line
    assert report["fits_in"] == "ram" and "It fits with offload to RAM" in out


def test_a_model_that_ram_cannot_hold_is_not_said_to_fit_and_the_ram_is_stated(plan, r1):
    report, out = plan(r1, "cluster=3090")
    assert report["fits_in"] == "disk" and "It runs only from disk" in out and "It fits" not in out
    assert all(said in out for said in ("64.0 GiB of RAM", "936 GB/s", "disk reads 2 GB/s", "batch size"))


def test_the_sequences_that_fit_at_once_are_the_most_whose_cache_stays_on_the_gpu(plan, llama_8b):
    keys = llama_8b, "cluster=3090", "engine.context=8192"
    report, out = plan(*keys)
    count = report["sequences"]
    assert 10 < count < 17 and f"{count} sequence(s) of 8192 tokens" in out  # 1 GiB each, beside 4.6 of weights
    assert [plan(*keys, f"engine.cache_tokens={n * 8192}")[0]["fits_in"] for n in (count, count + 1)] == ["gpu", "ram"]


def test_with_sliding_windows_the_count_stops_at_max_seqs_and_says_so(plan, zoo):
    report, out = plan(zoo.get("gpt-oss").path, "cluster=3090", "engine.context=128", "engine.max_seqs=5")
    assert report["sequences"] == 5 and "at least 5 sequence(s) of 128 tokens" in out


def test_unequal_gpus_of_one_stage_hold_what_even_shards_would_not(plan, r1):
    report, _ = plan(r1, "cluster=h200+l40s", "mapping.tp_size=2")
    large, small = (rank["weight_bytes"] for rank in report["ranks"])
    assert report["fits_in"] == "gpu" and large / small == pytest.approx(139 / 44, rel=0.1)


def test_a_slower_gpu_gets_the_larger_shard_only_when_even_ones_do_not_fit(plan, llama_8b):
    def ratio(*keys):
        report, _ = plan(llama_8b, "cluster=a100-40gb+l40s", "mapping.tp_size=2", *keys)
        assert report["fits_in"] == "gpu"
        return report["ranks"][1]["weight_bytes"] / report["ranks"][0]["weight_bytes"]

    assert ratio() == pytest.approx(1, abs=0.01) and ratio("memory.device=[2GiB,8GiB]") > 2.5


def test_the_batch_size_is_what_the_cache_holds(plan, llama_8b):
    def batch_size(*keys):
        return int(re.search(r"in GPU +[\d.]+ +(\d+)", plan(llama_8b, "cluster=h100", *keys)[1])[1])

    assert [batch_size(), batch_size("engine.max_seqs=5"), batch_size("engine.cache_tokens=4096")] == [32, 5, 2]
    assert batch_size("engine.max_seqs=8", "engine.draft=ngram") == 8


@pytest.mark.parametrize(
    ("given", "printed"),
    [
        (["sampling.max_tokens=1024", "sampling.temperature=0"], {"max_tokens": 1024, "temperature": 0}),
        (["sampling.top_k=5"], {"top_k": 5}),
    ],
)
def test_a_planned_server_gets_just_the_sampling_keys_that_were_given(plan, zoo, given, printed):
    command = best_command(plan(zoo.get("llama").path, "cluster=3090", "server.port=8001", *given)[1])
    sampling = (word.removeprefix("sampling.").split("=") for word in command if word.startswith("sampling."))
    assert "task=serve" in command and {key: float(value) for key, value in sampling} == printed


def test_a_draft_model_takes_its_weights_and_cache_from_rank_0(plan, llama_8b):
    keys = llama_8b, "cluster=3090", "engine.context=8192"
    alone, (drafted, out) = plan(*keys)[0], plan(*keys, f"engine.draft={llama_8b}")
    taken = alone["ranks"][0]["weight_bytes"] / GIB + 2  # and 16384 tokens of cache
    assert alone["sequences"] - drafted["sequences"] == pytest.approx(taken, abs=1.5) and "draft model takes" in out


def test_training_pushes_weights_off_a_gpu_that_holds_them_for_inference(plan, llama_8b):
    keys = llama_8b, "cluster=3060", "finetune.rank=16"
    assert plan(*keys)[0]["fits_in"] == "gpu"
    assert plan(*keys, "finetune.max_length=5000")[0]["fits_in"] == "ram"
    report, out = plan(*keys, "finetune.activation_checkpointing=false")
    assert not report["fits"] and "lower finetune.max_length" in out


@pytest.mark.parametrize(
    ("keys", "asked"),
    [
        ([], ["--cpus-per-task=14", f"--mem={480 * 1024 * 95 // 100}M"]),
        (["threads=4", "memory.host=19GiB"], ["--cpus-per-task=4", "--mem=40960M"]),
    ],
)
def test_the_script_asks_for_what_the_plan_assumed(plan, zoo, keys, asked):
    plan(zoo.get("llama").path, "cluster=2xh100", "sbatch=job.sbatch", "overwrite=true", *keys)
    script = Path("job.sbatch").read_text()
    assert all(f"#SBATCH {option}\n" in script for option in (*asked, "--gpus-per-node=2", "--time=4:00:00"))
    assert "overwrite" not in script  # or each requeue would start the batch afresh


def test_tensor_parallel_groups_stay_inside_a_node(plan, r1):
    _, out = plan(r1, "cluster=2x8xa100", "input=in.jsonl", "output=out.jsonl", "sbatch=job.sbatch")
    command = best_command(out)
    assert (
        command[:2] == ["srun", "--nodes=2"] and "output=out.jsonl" in command and "mapping.tp_size=16" not in command
    )
    assert "--nodes=2" in Path("job.sbatch").read_text() and not Path("out.jsonl").exists()


def test_small_dense_layers_do_not_pile_up_on_the_first_stage(plan, tmp_path):
    shapes.write(shapes.deepseek(12, 256, 1024, leading_dense=3), path := tmp_path / "m.gguf", hollow=True)
    report, _ = plan(path, "cluster=8xh100", "mapping.pp_size=2", "mapping.tp_size=4", "engine.context=4096")
    assert [len(rank["layers"]) for rank in report["ranks"]] == [6] * 8


def test_unequal_cards_get_unequal_stages(plan, r1, tmp_path):
    (tmp_path / "c.yaml").write_text("nodes:\n  - {cards: [h200, {memory: 48GiB}], memory: 64GiB}\n")
    report, out = plan(r1, "cluster=c.yaml", "mapping.pp_size=2")
    large, small = report["ranks"]
    assert "Offloaded" not in out and len(large["layers"]) > 2.5 * len(small["layers"])


@pytest.mark.parametrize("budget", ["null", "500KiB"])
def test_the_printed_command_runs_and_loads_what_was_planned(plan, ggufrun, zoo, budget):
    odd = ["prompt=it's ${x}, [a]", "sampling.stop=a'b", "sampling.max_tokens=2", f"memory.weights={budget}"]
    planned, out = plan(zoo.get("deepseek-v3").path, *odd)
    assert odd[0] in best_command(out) and ggufrun(*best_command(out)[1:], "report=run.json").status == 0
    [ran] = json.loads(Path("run.json").read_text())["ranks"]
    assert {**planned["ranks"][0], "peak_rss_bytes": ran["peak_rss_bytes"]}.items() <= ran.items()


@pytest.mark.parametrize(
    ("argument", "named"),
    [
        ("cluster=3xh1000", "1x4090"),
        ("cluster=2x3090+", "2x3090+4060ti"),
        ("cluster=0x3090", "count"),
        ("cluster=mine.yaml", "neither a file nor a preset"),
        ("cluster={nodes:[{cards:[v100],memory:1GiB}]}", "made with 16 GB and with 32"),
        ("cluster={nodes:[{cards:[p40],memory:1GiB}]}", "give its memory"),
        ("cluster={nodes:[{cards:[h100]}]}", "nodes entry 1 memory"),
        ("cluster={nodes:[{memory:1GiB,count:1000,ranks:1000}]}", "at most 4096"),
    ],
)
@pytest.mark.sweep
def test_a_bad_cluster_is_refused(ggufrun, zoo, argument, named):
    ggufrun("task=plan", f"model={zoo.get('llama').path}", argument).assert_refused(named)


def test_the_printed_command_keeps_the_backslashes_of_a_rule(plan, ggufrun, zoo):
    rule = r"placement=[{match:{name:'^blk\.\d$'},resident:false}]"
    _, out = plan(zoo.get("llama").path, rule, "prompt=a", "sampling.max_tokens=1", 'sampling.stop=["\\n","\\\\"]')
    done = ggufrun(*best_command(out)[1:])
    assert done.status == 0 and "Offloading" in done.err and 'sampling.stop=["\\n", "\\\\"]' in best_command(out)


def test_the_plan_sizes_the_context_as_a_run_does(plan, ggufrun, zoo):
    path, keys = zoo.get("llama").path, ["engine.cache_tokens=64", "engine.context=256"]
    assert "a context of 64 tokens" in plan(path, keys[0])[1]
    report, out = plan(path, *keys)
    assert not report["fits"] and "raise engine.cache_tokens" in out
    ggufrun(f"model={path}", "prompt=a", *keys).assert_refused("raise engine.cache_tokens")


def test_the_budget_that_a_refusal_names_does_for_every_rank(plan, zoo):
    keys = zoo.get("llama").path, "cluster=2xh100", "mapping.pp_partition=[1,2]"
    [needed] = re.findall(r"memory.device=\w+", plan(*keys, "memory.device=1KiB")[1])
    assert plan(*keys, needed)[0]["fits"]


@pytest.mark.parametrize(("name", "gib"), [("a100", 78), ("NVIDIA A100-SXM4-40GB", 39), ("V100 32 GB", 31)])
def test_a_size_in_the_name_of_a_card_counts(name, gib):
    assert Card.model_validate(name).memory == gib * GIB


def test_a_device_that_the_cluster_lacks_is_refused(ggufrun, zoo):
    done = ggufrun("task=plan", f"model={zoo.get('llama').path}", "cluster=1x4090", "device=cpu")
    done.assert_refused("does not match the cluster")
