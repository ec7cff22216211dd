import pytest
import torch

from models.errors import is_out_of_memory
from parallel.machine.memory import cgroup_limits


@pytest.mark.parametrize(
    ("line", "folder", "name"),
    [("0::/slurm/job/step", "", "memory.max"), ("7:memory:/slurm/job/step", "memory", "memory.limit_in_bytes")],
)
def test_the_limit_of_a_parent_control_group_counts(tmp_path, line, folder, name):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"3:cpu:/other\n{line}\n")
    (step := tmp_path / "sys/fs/cgroup" / folder / "slurm/job/step").mkdir(parents=True)
    (step / name).write_text("max\n")
    (step.parent / name).write_text("4096\n")
    assert list(cgroup_limits(tmp_path)) == [4096]


def test_the_cpu_allocators_refusal_is_recognised():
    with pytest.raises(RuntimeError) as refusal:
        torch.empty(1 << 60, dtype=torch.uint8)
    assert is_out_of_memory(refusal.value) and not is_out_of_memory(RuntimeError("shapes differ"))
