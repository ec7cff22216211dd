import pytest
import torch

from models.weights.staging import Staging


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("slot_bytes", [7, 100, 1000, 10**6])
def test_a_view_of_any_size_arrives_through_small_slots(device, slot_bytes):
    source = torch.randint(256, (5, 12, 90), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))[1:, 3:, 9:]
    destination = torch.zeros(source.shape, dtype=torch.uint8, device=device)
    Staging(torch.device(device), slot_bytes).copy(destination, source)
    assert torch.equal(destination.cpu(), source)
