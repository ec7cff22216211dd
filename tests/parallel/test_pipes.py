"""Two ranks as threads, with a real gloo group between them."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from models.errors import RankLost
from parallel.comm import pipes
from parallel.comm.pipes import Pipes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


def opened(hosts="aa", routes=((0, 1), (1, 0))):
    store = dist.HashStore()

    def rank(index):
        group, own = dist.ProcessGroupGloo(store, index, 2), Pipes()
        for _ in range(2):  # as for a second model
            own.open(routes, index, hosts, group)
        return own, group

    with ThreadPoolExecutor(2) as pool:
        return [own for own, _ in list(pool.map(rank, range(2)))]


def test_messages_keep_their_order_and_a_full_pipe_never_blocks():
    (first, second), pick = opened(), random.Random(0)
    bodies = [b"", *(pick.randbytes(pick.choice([1, 2049, 4097, 9000, 70000])) for _ in range(200))]
    sent = [first.send(1, body) for body in bodies]
    assert sent[0] and 3 < sum(sent) < len(sent)
    assert [second.receive(0) for _ in bodies] == [body if ok else None for body, ok in zip(bodies, sent, strict=True)]
    assert second.send(0, b"back") and first.receive(1) == b"back"
    first.close(), second.close()


def test_a_rank_that_has_gone_is_noticed_after_its_last_message():
    first, second = opened()
    first.send(1, b"last")
    first.close()
    assert second.receive(0) == b"last"
    with pytest.raises(RankLost, match="rank 0"):
        second.receive(0)
    assert second.send(0, b"anyone there?")  # with no SIGPIPE, which a user's program may not ignore
    second.close()
    with pytest.raises(RankLost, match="rank 0"):
        second.receive(0)


def test_other_hosts_and_other_namespaces_stay_with_gloo(monkeypatch):
    first, second = opened(hosts="ab")
    assert not first.send(1, b"x") and second.receive(0) is None
    monkeypatch.setattr(pipes, "_reach", lambda pid, number, inode, real=pipes._reach: real(pid, number, inode + 1))
    first, second = opened()
    assert not first.send(1, b"x") and second.receive(0) is None
