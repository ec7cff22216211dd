"""Cluster files, rule files and sizes, as people type them."""

import logging

import pytest

from benchmarks import shapes
from launcher import UserError
from launcher.planning.cluster import cluster_for
from launcher.settings import Config, validate
from launcher.settings.presets import read_document
from launcher.tasks import plan
from models.offload.rules import Rule
from parallel.planner.cluster import Card, Cluster

GIB = 1 << 30


@pytest.fixture
def read(tmp_path):
    def run(key, text):
        (tmp_path / "f.yaml").write_text(text)
        return read_document(key, tmp_path / "f.yaml", Cluster if key == "cluster" else list[Rule])[0]

    return run


def node(card="h100", more="memory: 64GiB"):
    return f"nodes:\n  - cards:\n      - {card}\n    {more}\n"


@pytest.mark.parametrize(
    ("card", "count", "gib", "bandwidth"),
    [
        *((name, 8, 78, 3350) for name in ("8xh100", "8 × H100", "8*h100", "h100x8", "H100 x 8", "gpu:h100:8")),
        ("4090:2", 2, 23, 1008),
        ("2x RTX 4090", 2, 23, 1008),
        ("rtx3090", 1, 23, 936),
        ("4xa100-40gb", 4, 39, 1555),
        ("a100_40gb_pcie", 1, 39, 1555),
        ("NVIDIA A100 80GB PCIe", 1, 78, 1935),
        ("NVIDIA H100 80GB HBM3", 1, 78, 3350),
        ("h100-pcie", 1, 78, 2000),
        ("h100pcie", 1, 78, 2000),
        ("8xh100sxm", 8, 78, 3350),
        ("rtxpro6000", 1, 94, 1792),
        ("4060ti8gb", 1, 7, 288),
        ("H100 NVL", 1, 91, 3900),
        ("RX-24gb", 1, 23, 1000),
        ("Radeon RX 7900 XTX 24GB", 1, 23, 960),
        ("4070tisuper", 1, 15, 672),
        ("4060ti-8gb", 1, 7, 288),
        ("a100-pcie", 1, 78, 1935),
        ("a100-sxm4", 1, 78, 2039),
        ("4090-48gb", 1, 46, 1008),
        ("l40s 48GB", 1, 44, 864),
        ("NVIDIA RTX 6000 Ada Generation", 1, 47, 960),
        ("8xMI300X", 8, 190, 5300),
        ("{model: gh200, memory: 96GiB}", 1, 96, 1000),
        ("{model: 2xmine, memory: 48GiB}", 2, 48, 1000),
        ("{model: h100, count: 010}", 10, 78, 3350),
    ],
)
def test_every_word_of_a_cards_name_counts(read, card, count, gib, bandwidth):
    cluster = read("cluster", node(card))
    [found] = cluster.nodes[0].cards
    assert (cluster.size, found.memory, found.bandwidth) == (count, gib * GIB, bandwidth)


@pytest.mark.parametrize(
    "card",
    [
        *("gh200", "a10g", "a1000", "RTX 4090 Laptop GPU", "a100_40", "a100-1g.5gb", "h100, h100"),
        *("8 h100", "8 v100 32gb", "dual 3090 24gb", "2x8xh100", "a100 2x40gb", "8xh100 640gb", "4090 x16", "h100: 8"),
        *("a100 pcie x8 40gb", "a100 40gb 80gb", "{model: 8xh100, count: 2}", "{model: h100, count: yes}", "no"),
        *("h100 640gb", "h100 160gb", "4090 96gb"),
        *("{model: 8 h100, memory: 80GiB}", "{model: h100, pcie: x16}", "{model: h100, pcie: gen4 x3}"),
        *("{memory: 48}", "{memory: 81920}", "{model: h100, bandwidth: 3.35e12}", "{model: h100, pcie: 12,5}"),
    ],
)
def test_a_card_is_never_guessed(read, card):
    with pytest.raises(UserError):
        read("cluster", node(card))


@pytest.mark.parametrize(
    ("more", "named"),
    [
        ("memory: 48", "48 has no unit"),
        ("memory: 512000", "no unit"),
        ("memory: 1,5TiB", "such as 20GiB"),
        ("memory: 1TiB\n    ranks: 8", "Give the GPU a count"),
        ("memory: 1TiB\n    link:\n    bandwidth: 25", "line 5 gives no value for link"),
        ("memory: 1TiB\n    link: {bandwidth: 25, latency: 5e-6}", "microseconds"),
        ("memory: 1TiB\n    bandwidth: 100gb/s", "25GB/s or 200Gb/s"),
        ("memory: 1TiB\n    count: 1-4", "count"),
        ("memory: 1TiB\n    memory: 2TiB", "second time"),
        ("memory: 1TiB\n    cores:\xa04\n    count: 2", "no-break space"),
        ("memory: 1TiB\n\tcores: 4", "line 5"),
        ("memory: 1TiB\n---\nnetwork: {bandwidth: 1, latency: 1}", "single document"),
    ],
)
def test_a_node_is_never_misread(read, more, named):
    with pytest.raises(UserError, match=named):
        read("cluster", node(more=more))


@pytest.mark.parametrize(
    ("typed", "bandwidth"),
    [("100Gb/s", 12.5), ("200 Gbps", 25), ("10GbE", 1.25), ("100 Mbit/s", 0.0125), ("200GB/s", 200), ("12.5", 12.5)],
)
def test_a_bandwidth_may_be_bits_or_bytes(read, typed, bandwidth, caplog):
    cluster = read("cluster", node() + f"network: {{bandwidth: {typed}, latency: 5}}")
    assert cluster.network.bandwidth == pytest.approx(bandwidth) and not caplog.text


def test_a_bare_number_that_may_mean_something_else_gets_a_warning(read, caplog):
    cluster = read("cluster", node("{model: h100, pcie: 4}") + "network: {bandwidth: 100, latency: 5}")
    assert (cluster.nodes[0].cards[0].pcie, cluster.network.bandwidth) == (32, 100)
    assert "generation 4" in caplog.text and "write 100Gb/s" in caplog.text


@pytest.mark.parametrize(("typed", "pcie"), [("gen4", 32), ("Gen 3 x4", 4), ("5.0 x8", 32), ("4GB/s", 4), ("16", 16)])
def test_pcie_may_be_a_generation(read, typed, pcie):
    assert read("cluster", node(f"{{model: h100, pcie: {typed}}}")).nodes[0].cards[0].pcie == pcie


@pytest.mark.parametrize(
    ("typed", "nodes", "gib", "link"),
    [
        ("4x3090", 1, [23] * 4, 12),
        ("2x8xH100", 2, [78] * 8, 450),
        ("2x3090+4060ti", 1, [23, 23, 15], 12),
        ("3 x 2 x a100-pcie-40gb", 3, [39, 39], 12),
        ("2xmine-48gb + 5090", 1, [46, 46, 31], 12),
        (5090, 1, [31], 12),
    ],
)
def test_gpus_alone_name_a_cluster(typed, nodes, gib, link):
    [found] = cluster_for(Config(cluster=typed)).nodes
    assert (found.count, [card.memory // GIB for card in found.devices]) == (nodes, gib)
    assert found.inner_link.bandwidth == link


@pytest.mark.parametrize("name", ["NVIDIA A100-SXM4-40GB MIG 1g.5gb", "1 CPU thread(s)", "Radeon R9 295X2"])
def test_a_survey_may_find_any_name_and_little_memory(name):
    card = Card.model_validate({"model": name, "memory": 1})
    assert (card.count, card.memory) == (1, 1)


@pytest.mark.parametrize("budgets", [{"device": 24}, {"device": 24576}, {"host": [1, "5GiB"]}, {"weights": "20"}])
def test_a_budget_that_lacks_its_unit_is_refused(budgets):
    with pytest.raises(UserError, match="has no unit"):
        validate(Config, {"memory": budgets})


def test_a_budget_may_be_bytes():
    memory = validate(Config, {"memory": {"weights": 60_000, "host": 8 * GIB}}).memory
    assert (memory.weights, memory.host) == (60_000, 8 * GIB)


@pytest.mark.parametrize(
    "name", [r"'blk\.[0-19]$'", r"'blk\.[10-20]'", "'[8,9,10]'", "'[0..3]'", r'"head\b"', "‘a|b’", ""]
)
def test_a_name_that_does_not_mean_what_it_seems_to_is_refused(read, name):
    with pytest.raises(UserError, match="name"):
        read("placement", f"- match:\n    class: Block\n    name: {name}\n  resident: true")


@pytest.mark.parametrize("name", [r"blk\.[01]$", r"blk\.[0-35-9]$", r"blk\.[1-3][0-9]$", r"blk\.[0,2]$", "[0-9.]+"])
def test_a_class_of_digits_is_kept(read, name):
    assert read("placement", f"- match: {{name: '{name}'}}")[0].match.name.pattern == name


def test_a_name_that_stops_inside_a_layers_number_gets_a_warning(tmp_path, caplog):

    shapes.write(shapes.MODELS["r1-58layers"], path := tmp_path / "m.gguf", hollow=True)
    rules = [{"match": {"name": name}, "resident": False} for name in (r"^blk\.2\b", "blk.1")]
    with caplog.at_level(logging.WARNING):
        plan.run(Config(task="plan", model=str(path), placement=rules, cluster="1x4090"))
    assert "rule 2 also matches blk.10" in caplog.text and "rule 1" not in caplog.text
