import random

import pytest
import sentencepiece
import transformers
from gguf import TokenType
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers, processors
from transformers.convert_slow_tokenizer import TikTokenConverter

from models.convert.tokenizer import tokenizer_keys
from models.errors import UserError
from tests import tiny

BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


def keys_of(folder, rows=400):
    keys = tokenizer_keys(folder.path, rows)
    return {key.removeprefix("tokenizer.").removeprefix("ggml."): value for key, value in keys.items()}


def change(folder, **stages):
    tokenizer = Tokenizer.from_file(str(folder.path / "tokenizer.json"))
    for stage, value in stages.items():
        setattr(tokenizer, stage, value)
    tokenizer.save(str(folder.path / "tokenizer.json"))


def splits(*patterns):
    return pre_tokenizers.Sequence([*(pre_tokenizers.Split(Regex(each), "isolated") for each in patterns), BYTES])


def test_byte_level_vocabulary_is_padded_to_the_embedding(make):
    folder = make()
    metadata, vocabulary = folder.metadata(), Tokenizer.from_file(str(folder.path / "tokenizer.json")).get_vocab()
    keys, size = metadata.under("tokenizer.ggml"), len(vocabulary)
    assert keys.array("tokens", str)[:size] == sorted(vocabulary, key=vocabulary.get)
    expected = [TokenType.CONTROL] * 3 + [TokenType.NORMAL] * (size - 3) + [TokenType.UNUSED] * (307 - size)
    assert keys.array("token_type", int) == expected
    assert keys.array("merges", str)[:2] == ["Ġ t", "Ġt h"]
    assert (keys.get("pre", str), keys.get("eos_token_id", int), keys.get("add_bos_token", bool)) == (
        "smollm",
        2,
        False,
    )
    assert metadata.get("tokenizer.chat_template", str) == tiny.CHAT_TEMPLATE


@pytest.mark.parametrize(
    ("source", "name"), [("GPT2Tokenizer", "gpt-2"), ("Qwen2Tokenizer", "qwen2"), ("CohereTokenizer", "smollm")]
)
def test_pre_tokenizers_of_transformers_are_recognised(make, source, name):
    folder, backend = make(), getattr(transformers, source)().backend_tokenizer
    change(folder, pre_tokenizer=backend.pre_tokenizer, normalizer=backend.normalizer)
    assert keys_of(folder)["pre"] == name


def test_llama_3_is_recognised(make):
    folder = make()
    change(folder, pre_tokenizer=splits(TikTokenConverter().pattern))
    assert keys_of(folder)["pre"] == "llama-bpe"


@pytest.mark.parametrize(
    "stages",
    [
        {"pre_tokenizer": splits(r"\w+")},
        {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=True)},
        {"normalizer": normalizers.Lowercase()},
    ],
)
def test_unknown_pre_tokenizer(make, stages):
    folder = make()
    change(folder, **stages)
    with pytest.raises(UserError, match="unknown pre-tokenizer"):
        keys_of(folder)


def test_bos_from_the_post_processor(make):
    folder = make()
    change(folder, post_processor=processors.TemplateProcessing("S $A", special_tokens=[("S", 1)]))
    keys = keys_of(folder)
    assert (keys["add_bos_token"], keys["bos_token_id"], keys["add_eos_token"]) == (True, 1, False)


def test_settings_beside_the_tokenizer(make):
    folder = make()
    (folder.path / "chat_template.jinja").unlink()
    added = {"303": {"content": "<think>"}, "304": {"content": "<｜User｜>"}, "400": {"content": "<beyond>"}}
    templates = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    folder.edit("tokenizer_config.json", add_bos_token=True, added_tokens_decoder=added, chat_template=templates)
    folder.edit("generation_config.json", eos_token_id=[304, 2])
    keys = keys_of(folder)
    assert keys["token_type"][303:305] == [TokenType.USER_DEFINED, TokenType.CONTROL]
    assert (keys["add_bos_token"], keys["eos_token_id"], keys["eot_token_id"]) == (True, 2, 304)
    assert (keys["chat_template"], keys["chat_template.tool_use"]) == ("plain", "tools")


def test_more_tokens_than_the_embedding_has_rows(make):
    with pytest.raises(UserError, match="302 tokens, and the model has 280"):
        keys_of(make(), 280)


def train_sentencepiece(folder, model_type):
    letters = random.Random(0)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder.path / name).unlink()
    with (folder.path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=("".join(letters.choices("etaoins  ", k=60)) for _ in range(200)),
            model_writer=file,
            model_type=model_type,
            vocab_size=390,
            byte_fallback=True,
            minloglevel=2,
        )
    return sentencepiece.SentencePieceProcessor(model_file=str(folder.path / "tokenizer.model"))


def test_sentencepiece_model(make):
    folder = make()
    model, keys = train_sentencepiece(folder, "bpe"), keys_of(folder)
    assert keys["tokens"][:390] == model.id_to_piece(list(range(390)))
    assert keys["scores"][:390] == model.get_score(list(range(390)))
    assert keys["token_type"][:4] == [TokenType.UNKNOWN, TokenType.CONTROL, TokenType.CONTROL, TokenType.BYTE]
    assert (keys["model"], keys["add_bos_token"], keys["add_space_prefix"]) == ("llama", True, True)


def test_sentencepiece_from_tokenizer_json_keeps_the_order_of_the_scores(make):
    folder = make()
    train_sentencepiece(folder, "bpe")
    expected = keys_of(folder)
    pieces = expected["tokens"][:390]
    merges = [(a, text[len(a) :]) for text in pieces[259:] for a in pieces if text.startswith(a)]
    vocabulary = {text: index for index, text in enumerate(pieces)}
    tokenizer = transformers.LlamaTokenizer(vocabulary, [pair for pair in merges if pair[1] in vocabulary])
    tokenizer.save_pretrained(folder.path)
    (folder.path / "tokenizer.model").unlink()
    keys = keys_of(folder)
    for key in ("model", "tokens", "token_type", "add_space_prefix"):
        assert keys[key] == expected[key]
    joined = [index for index in range(259, 390) if len(pieces[index]) > 1]
    assert sorted(joined, key=keys["scores"].__getitem__) == sorted(joined, key=expected["scores"].__getitem__)


def test_unigram_is_refused(make):
    folder = make()
    train_sentencepiece(folder, "unigram")
    with pytest.raises(UserError, match="neither byte-level BPE nor SentencePiece BPE"):
        keys_of(folder)
