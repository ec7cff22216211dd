import pytest

from models.sources.names import choose, gguf_models

FILES = [
    "README.md",
    "imatrix_unsloth.gguf",
    "mmproj-F16.gguf",
    "M-BF16.gguf",
    "M-Q2_K_XL.gguf",
    "M.q2_k.gguf",
    "M-UD-Q4_K_M.gguf",
    "M-Q4_K_M.gguf",
    "M-Q8_0-lora.gguf",
    "M-Q8_0-imatrix.gguf",
    "M-F32-IQ4_XS.gguf",
    "M-UD-IQ1_S/M-UD-IQ1_S-00002-of-00002.gguf",
    "M-UD-IQ1_S/M-UD-IQ1_S-00001-of-00002.gguf",
    "Q6_K/model.gguf",
]


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        (None, "M-Q4_K_M.gguf"),
        ("bf16", "M-BF16.gguf"),
        ("Q2_K", "M.q2_k.gguf"),
        ("Q2_K_XL", "M-Q2_K_XL.gguf"),
        ("UD-Q4_K_M", "M-UD-Q4_K_M.gguf"),
        ("Q8_0", "M-Q8_0-imatrix.gguf"),
        ("IQ1_S", "M-UD-IQ1_S/M-UD-IQ1_S-00001-of-00002.gguf"),
        ("Q6_K", "Q6_K/model.gguf"),
        ("model.gguf", "Q6_K/model.gguf"),
        ("F16", None),
        ("F32", None),
        ("Q4_K", None),
        ("Q4_XS", None),
    ],
)
def test_tags(tag, expected):
    assert choose(gguf_models(FILES), tag) == expected


def test_without_a_tag_q8_0_is_next_and_then_any():
    assert choose(["m-f16.gguf", "m-q8_0.gguf"], None) == "m-q8_0.gguf"
    assert choose(["m.gguf"], None) == "m.gguf"


def test_fp16_is_f16():
    assert choose(["m-fp16.gguf"], "F16") == "m-fp16.gguf"
