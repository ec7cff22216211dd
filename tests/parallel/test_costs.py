import pytest

from benchmarks import shapes
from launcher.engine.jobs import job_for
from launcher.settings.config import Config
from models.families import family_of
from models.weights.parts import read_model
from parallel.planner.cluster import Cluster
from parallel.planner.costs import Work, stage_costs
from parallel.planner.plans import Planner
from parallel.planner.request import MappingRequest, MemoryRequest


@pytest.fixture(scope="module")
def llama_8b(tmp_path_factory):
    shapes.write(shapes.MODELS["llama-8b"], path := tmp_path_factory.mktemp("8b") / "m.gguf", hollow=True)
    return family_of(read_model(path))


# Microseconds for one token and for 2,048, worked out from docs/internals/planner.md. A token has 16,384 bytes.
@pytest.mark.parametrize(
    ("card", "nodes", "keys", "expected"),
    [
        ("h100", 1, {}, (10.25, 129.3)),
        ("h100", 1, {"all_reduce": "nccl"}, (30.06, 129.3)),
        ("h100", 1, {"all_reduce": "nccl_float32"}, (30.06, 160.5)),
        ("h100", 1, {"dtype": "float16"}, (10.25, 160.5)),
        ("h100", 2, {}, (622.9, 24122)),
        ("h100 pcie", 1, {}, (92.39, 2591)),
    ],
)
def test_an_all_reduce_costs_what_its_method_does(llama_8b, card, nodes, keys, expected):
    node = {"count": nodes, "memory": "1TiB", "cards": [{"model": card, "count": 8 // nodes}]}
    hardware = Cluster.model_validate({"nodes": [node]}).hardware(8, MemoryRequest(), 0)
    planner = Planner(job_for(Config(**keys), llama_8b, "cuda", ()), llama_8b)
    [plan] = planner.plans(MappingRequest(1, 8, dp_size=1), hardware)
    [cost] = stage_costs(plan.mapping, plan.hardware, plan.largest)
    assert [1e6 * cost.all_reduce(tokens) for tokens in (1, 2048)] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("name", "a_layer"), [("llama", 2), ("command-r", 1), ("nemotron_h", 1), ("gemma4-moe", 3)])
def test_a_layer_costs_as_many_all_reduces_as_it_makes(zoo, name, a_layer):
    family, link = family_of(read_model(zoo.get(name).path)), {"bandwidth": 1, "latency": 1e7}  # which outweighs all
    hardware = Cluster.model_validate({"nodes": [{"memory": "1TiB", "ranks": 2, "link": link}]}).hardware(
        2, MemoryRequest(), 0
    )
    [plan] = Planner(job_for(Config(), family, "cpu", ()), family).plans(MappingRequest(1, 2, dp_size=1), hardware)
    [cost] = stage_costs(plan.mapping, plan.hardware, plan.largest)
    assert round(cost.compute(Work.even(1, 1, 0)) / cost.all_reduce(1)) == a_layer * family.n_layers
