import gguf
import pytest

from models.convert import STAGING_PREFIX
from models.errors import UserError
from models.sources.locate import locate, locate_safetensors
from models.weights.header import read_header
from tests import tiny


def write(path, kind="model", architecture="llama"):
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type(kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def test_a_file_keeps_its_name(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "link.gguf").symlink_to(write(tmp_path / "blob"))
    assert locate("~/link.gguf") == tmp_path / "link.gguf"


@pytest.mark.parametrize("inside", [".", "Q4_0"])
def test_a_folder_with_one_split_model(tmp_path, inside):
    parts = [write(tmp_path / inside / f"m-0000{number}-of-00002.gguf") for number in (1, 2)]
    write(tmp_path / "mmproj-f16.gguf")
    write(tmp_path / "m-assistant-Q8_0.gguf", architecture="gemma4-assistant")
    write(tmp_path / "tuned.gguf", "adapter")
    (tmp_path / "._m.gguf").write_text("a resource fork")
    assert locate(str(tmp_path)) == parts[0]


def test_a_folder_chooses_among_quantizations_as_a_repository_does(tmp_path):
    for name in ("m-BF16.gguf", "m-Q8_0.gguf", "mtp-m-Q4_K_M.gguf", "UD-IQ1_S/m-UD-IQ1_S-00001-of-00002.gguf"):
        write(tmp_path / name)
    assert locate(str(tmp_path)).name == "m-Q8_0.gguf"
    assert locate(f"{tmp_path}:iq1_s").parent.name == "UD-IQ1_S"
    with pytest.raises(UserError, match=r"has no Q4_K_M\. Choose one of UD-IQ1_S, BF16, Q8_0"):
        locate(f"{tmp_path}:Q4_K_M")
    write(tmp_path / "other-Q8_0.gguf")
    with pytest.raises(UserError, match=r"2 models: m-Q8_0\.gguf, other-Q8_0\.gguf"):
        locate(f"{tmp_path}:Q8_0")


def test_an_unreadable_quantization_does_not_hide_the_others(tmp_path):
    whole = write(tmp_path / "m-Q4_K_M.gguf")
    (tmp_path / "m-Q8_0.gguf").write_bytes(whole.read_bytes()[:30])  # still downloading
    assert locate(str(tmp_path)) == locate(f"{tmp_path}:Q4_K_M") == whole
    with pytest.raises(UserError, match=r"m-Q8_0\.gguf is truncated"):
        read_header(locate(f"{tmp_path}:Q8_0"))


def test_a_folder_with_no_model_or_several(tmp_path):
    with pytest.raises(UserError, match="holds no model"):
        locate(str(tmp_path))
    for name in ("a.gguf", "b.gguf"):
        write(tmp_path / name)
    with pytest.raises(UserError, match=r"2 models: a\.gguf, b\.gguf"):
        locate(str(tmp_path))
    with pytest.raises(UserError, match="not a safetensors model"):
        locate_safetensors(str(tmp_path))


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("", "is empty"),
        ("org/repo", "No such file.*hf:org/repo"),
        ("~nobody-at-all/m.gguf", "No such file"),
        ("x" * 300, "too long"),
        *((spec, "does not name a repository") for spec in ("hf:", "hf:a", "hf:a/b/c", "hf:a/b:", "hf:a/b:../c")),
    ],
)
def test_bad_specs(spec, cause):
    with pytest.raises(UserError, match=cause):
        locate(spec)


def test_safetensors_are_converted_once_and_again_when_they_change(tmp_path):
    folder = tmp_path / "model"
    tiny.build("llama", folder)
    assert locate_safetensors(str(folder)) == (folder, None)
    first = locate(str(folder))
    written = first.stat().st_mtime_ns
    assert read_header(first).tensors["token_embd.weight"].type.name == "Q8_0"
    assert (locate(str(folder)), first.stat().st_mtime_ns) == (first, written)

    killed = first.with_name(f"{STAGING_PREFIX}killed")
    write(killed / "partial")
    (folder / "chat_template.jinja").write_text("changed")
    assert read_header(locate(str(folder))).metadata.get("tokenizer.chat_template", str) == "changed"
    assert not first.exists()
    assert not killed.exists()


def test_an_unusable_cache(tmp_path, home):
    tiny.build("llama", tmp_path / "model")
    home.write_text("a file")
    with pytest.raises(UserError, match="set HF_HOME"):
        locate(str(tmp_path / "model"))
