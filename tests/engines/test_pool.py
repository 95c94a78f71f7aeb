import pytest
import uvloop

from pytest_batchgpu.engines.pool import Pool
from pytest_batchgpu.errors import EngineError
from pytest_batchgpu.evidence.samples import Replica
from pytest_batchgpu.routes.answer import Tokens
from pytest_batchgpu.routes.exchange import Reply, Request
from pytest_batchgpu.routes.table import CHAT


class Blinking:
    """Unavailable for its first few requests, as a Ray actor can be, and then healthy."""

    def __init__(self, outages):
        self.outages = outages

    async def send(self, request):
        self.outages -= 1
        if self.outages >= 0:
            raise EngineError("It is unavailable.")
        return Reply(200, b"{}")

    async def score(self, tokens):
        raise EngineError("It has died.")

    async def check(self):
        pass


def test_a_replica_that_was_lost_and_came_back_is_still_reported():
    pool = Pool([(Blinking(1), Replica(1, "here")), (Blinking(0), Replica(2, "there"))])
    assert uvloop.run(pool.send(Request(CHAT.path, {}))).status == 200
    with pytest.raises(EngineError, match=r"Replica 1 \(here\) was lost"):
        uvloop.run(pool.check())


def test_a_replica_that_dies_while_it_scores_stops_a_stage_and_not_a_night():
    pool = Pool([(Blinking(0), Replica(1, "here")), (Blinking(0), Replica(2, "there"))])
    with pytest.raises(EngineError, match="It has died"):
        uvloop.run(pool.score(Tokens([1], [2], replica=1)))
    pool.needs_every_member = False
    assert uvloop.run(pool.score(Tokens([1], [2], replica=2))) is None
