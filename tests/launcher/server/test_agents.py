"""Codex, Claude Code and guidellm, set up as docs/recipes.md says. Each is skipped unless it is on PATH."""

import json
import os
import shutil

import pytest

from tests.running import run
from tests.scripted import AFTER_TOOL, call, scripted
from tests.serving import in_process

pytestmark = pytest.mark.slow

KEY, NOTE, CONTEXT = "dummy", "The tide turns at noon.", 200_000
SCRIPTS = {
    None: ["Good", " morning", " to", " you."],
    "1": ["<think>", "The shell will do.", "</think>I will run cat.", *call("exec_command", '{"cmd": "cat note.txt"}')],
    "2": ["<think>Read will do.", "</think>I will read it.", *call("Read", '{"file_path": "note.txt"}')],
    AFTER_TOOL: ["High", " water."],
}
CODEX_CONFIG = """
model = "talker"
model_provider = "ggufrun"
model_context_window = {context}
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false

[model_providers.ggufrun]
name = "ggufrun"
base_url = "{url}/v1"
env_key = "GGUFRUN_API_KEY"
"""


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program} on PATH")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    path = scripted(tmp_path_factory.mktemp("agents") / "talker.gguf", SCRIPTS, CONTEXT, layers=1)
    with in_process(path, KEY) as endpoint:
        yield endpoint


@pytest.fixture
def client(tmp_path):
    """Runs a program beside a note, with an empty home and none of this process's settings."""
    (tmp_path / "note.txt").write_text(NOTE)

    def finished(*command, **variables):
        done = run(
            *command, cwd=tmp_path, input="", env={"PATH": os.environ["PATH"], "HOME": str(tmp_path), **variables}
        )
        assert done.status == 0, done
        return done

    return finished


@needs("codex")
def test_codex(server, client, tmp_path):
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex/config.toml").write_text(CODEX_CONFIG.format(url=server.url, context=CONTEXT))
    done = client("codex", "exec", "--skip-git-repo-check", "Question 1", GGUFRUN_API_KEY=KEY)
    assert done.out.strip() == "High water."
    assert NOTE in server.prompt and "<think>The shell will do.</think>I will run cat." in server.prompt


@needs("claude")
def test_claude_code(server, client):
    done = client(
        *("claude", "--print", "Question 2"),
        ANTHROPIC_BASE_URL=server.url,
        ANTHROPIC_AUTH_TOKEN=KEY,
        ANTHROPIC_MODEL="talker",
        CLAUDE_CODE_MAX_CONTEXT_TOKENS=str(CONTEXT),
        CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
        DISABLE_AUTOUPDATER="1",
    )
    assert done.out.strip() == "High water."
    assert NOTE in server.prompt and "<think>Read will do.</think>I will read it." in server.prompt
    assert server.submitted[0].cached_tokens > 0.9 * len(server.submitted[0].prompt_ids)


@needs("guidellm")
def test_guidellm(server, client, tmp_path):
    from tests import tiny

    tiny.build("llama", tmp_path / "tokenizer")
    client(
        *("guidellm", "run", "--backend", f"kind=openai_http,target={server.url},api_key={KEY}"),
        *("--tokenizer", "kind=huggingface_auto,model=tokenizer"),
        *("--data", "kind=synthetic_text,prompt_tokens=32,output_tokens=12"),
        *("--profile", "kind=concurrent,streams=2", "--constraint", "kind=max_requests,count=6"),
        HF_HUB_OFFLINE="1",
        HF_HUB_DISABLE_TELEMETRY="1",
    )
    [benchmark] = json.loads((tmp_path / "benchmarks.json").read_text())["benchmarks"]
    assert not benchmark["requests"]["errored"]
    assert [request["output_tokens"] for request in benchmark["requests"]["successful"]] == [12] * 6
