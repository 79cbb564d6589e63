"""The four kinds of tokenizer, all as `tokenizers` objects."""

import re
from collections.abc import Iterable
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from mini_transformer.config.schema import BYTE_VOCAB, MAX_VOCAB, TokenizerConfig
from mini_transformer.data.sources import why_not
from mini_transformer.errors import InputError, first_line

END_OF_TEXT = "<|endoftext|>"
KNOWN_ENDS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
END_NAME = re.compile("(eos|eot|eod|end|endof(text|sentence|sequence|document))(token)?")  # its letters alone


def load(path: Path) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_str(path.read_text("utf-8-sig"))
    except Exception as error:
        cause = "it is not UTF-8 text" if isinstance(error, UnicodeError) else first_line(error)
        raise InputError(
            f"Cannot load {path} as a tokenizer.json: {cause}. A SentencePiece model, such as tokenizer.model, must "
            "be converted: give the tokenizer.json that `save_pretrained` of transformers writes for it."
        ) from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if isinstance(tokenizer.model, models.BPE):
        tokenizer.model.dropout = None  # which would give a text other tokens each time
    tokenizer.encode_special_tokens = True  # "<|endoftext|>" in a user's text is text
    if vocab_size(tokenizer) > MAX_VOCAB:
        raise InputError(f"{path} has a vocabulary past the limit of {MAX_VOCAB:,} tokens.")
    return tokenizer


def pretrained_file(name: str) -> Path:
    path = Path(name).expanduser()
    if path.exists() or path.suffix.lower() == ".json":
        return path / "tokenizer.json" if path.is_dir() else path
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "tokenizer.json"))
    except Exception as error:
        raise InputError(
            f"Cannot get tokenizer.name={name}: {why_not(error)}. You can also give the path of a tokenizer.json."
        ) from None


def for_characters(alphabet: set[str]) -> Tokenizer:
    """It gets an end-of-text token only if there are several documents, which keeps Tiny Shakespeare at its 65."""
    tokenizer = Tokenizer(models.BPE({char: i for i, char in enumerate(sorted(alphabet))}, []))
    tokenizer.decoder = decoders.Fuse()
    return tokenizer


def require_characters(tokenizer: Tokenizer, characters: Iterable[str], where: str) -> None:
    if unseen := sorted(set(characters) - set(tokenizer.get_vocab())):
        raise InputError(
            f"{where} has characters that the run's own text did not: {unseen[:20]}. "
            "Leave them out, or use a run with tokenizer=bpe or bytes."
        )


def train_bpe(sample: Iterable[str], size: int) -> Tokenizer:
    """Starts from all 256 bytes, so no text is unknown to it. At BYTE_VOCAB it is the byte tokenizer."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=size > BYTE_VOCAB)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, initial_alphabet=alphabet, special_tokens=[END_OF_TEXT], show_progress=False
    )
    tokenizer.train_from_iterator(sample, trainer)
    return tokenizer


def vocab_size(tokenizer: Tokenizer) -> int:
    return max(tokenizer.get_vocab().values(), default=0) + 1


def planned_vocab_size(config: TokenizerConfig) -> int:
    """The size to expect before any text is read."""
    if config.name:
        return config.vocab_size or vocab_size(load(pretrained_file(config.name)))
    return BYTE_VOCAB if config.kind == "bytes" else config.vocab_size or BYTE_VOCAB


def end_of_text(tokenizer: Tokenizer) -> int | None:
    special = [token.content for _, token in sorted(tokenizer.get_added_tokens_decoder().items()) if token.special]
    other_ends = [name for name in special if END_NAME.fullmatch(re.sub("[^a-z]", "", name.lower()))]
    return next((i for i in map(tokenizer.token_to_id, (*KNOWN_ENDS, *other_ends)) if i is not None), None)
