import pytest

from tests.launcher.engine.stand_in import DraftsAll


@pytest.fixture(autouse=True)
def drafts_all(monkeypatch):
    """Tiny models gain nothing from drafts, and the tests that check drafts must have them whatever the clock says."""
    monkeypatch.setattr("launcher.engine.loop.DraftPolicy", DraftsAll)
