import pytest
from huggingface_hub import constants


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Empty caches, for this process and those that it starts."""
    home = tmp_path / "home"
    for setting, folder in (("HF_HUB_CACHE", "hub"), ("HF_ASSETS_CACHE", "assets")):
        monkeypatch.setattr(constants, setting, str(home / folder))
        monkeypatch.setenv(setting, str(home / folder))
    monkeypatch.setenv("HF_HOME", str(home))
    return home
