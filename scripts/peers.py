"""The plain scripts that one would write in place of each command. `benchmark.py --commands` runs them.

`python scripts/peers.py NAME ARGUMENTS` calls the function of that name. Each imports only what it needs.
"""

import csv
import gzip
import json
import os
import re
import sys
from glob import glob
from pathlib import Path
from typing import Any

GPT2 = "openai-community/gpt2"


def _documents(path: str) -> list[str]:
    with gzip.open(path, "rt") if path.endswith(".gz") else open(path) as file:
        return [json.loads(line)["text"] for line in file] if ".jsonl" in path else [file.read()]


def import_torch() -> None:
    import torch  # noqa: F401


def tiktoken(text: str) -> None:
    """As nanoGPT prepares its text, with a thread for each core."""
    import numpy as np
    from huggingface_hub import hf_hub_download
    from tiktoken import Encoding
    from tiktoken.load import data_gym_to_mergeable_bpe_ranks
    from tiktoken_ext.openai_public import r50k_pat_str

    ranks = data_gym_to_mergeable_bpe_ranks(hf_hub_download(GPT2, "merges.txt"), hf_hub_download(GPT2, "vocab.json"))
    encoding = Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={})
    with open("tokens.bin", "wb") as file:
        for ids in encoding.encode_ordinary_batch(_documents(text), num_threads=os.cpu_count() or 1):
            np.array([*ids, len(ranks)], np.uint16).tofile(file)


def tokenizers(text: str) -> None:
    import numpy as np
    from tokenizers.implementations import ByteLevelBPETokenizer

    documents, tokenizer = _documents(text), ByteLevelBPETokenizer()
    sample = documents[:: sum(map(len, documents)) // 4_000_000 + 1]
    tokenizer.train_from_iterator(iter(sample), 2048, show_progress=False)
    with open("tokens.bin", "wb") as file:
        for encoding in tokenizer.encode_batch(documents):
            np.array(encoding.ids, np.uint16).tofile(file)


def numpy(text: str) -> None:
    import numpy as np

    np.frombuffer("\0".join(_documents(text)).encode(), np.uint8).astype(np.uint16).tofile("tokens.bin")


def _gpt2(vocab: int, width: int, layers: int, heads: int, context: int) -> Any:
    from transformers import GPT2Config, GPT2LMHeadModel

    no_dropout: Any = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    sizes: Any = {"vocab_size": vocab, "n_embd": width, "n_layer": layers, "n_head": heads, "n_positions": context}
    return GPT2LMHeadModel(GPT2Config(**sizes, **no_dropout, bos_token_id=None, eos_token_id=None))


def params(*shape: str) -> None:
    import torch

    with torch.device("meta"):
        print(_gpt2(*map(int, shape)).num_parameters())


def train(text: str, steps: str) -> None:
    """nanoGPT's CPU recipe. Like our command, it ends with the validation loss and a saved model."""
    import torch

    whole = "".join(_documents(text))
    ids = {character: i for i, character in enumerate(sorted(set(whole)))}
    tokens, held_out = torch.tensor([ids[character] for character in whole]).tensor_split([len(whole) * 9 // 10])
    model = _gpt2(len(ids), 128, 4, 4, 64)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for _ in range(int(steps)):
        rows = tokens[torch.randint(len(tokens) - 64, (12, 1)) + torch.arange(64)]
        optimizer.zero_grad()
        model(rows, labels=rows).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    print(_mean_loss(model, held_out, 64))
    model.save_pretrained("model")


def _mean_loss(model: Any, tokens: Any, context: int) -> float:
    import torch

    batches = tokens[: len(tokens) // context * context].view(-1, context).split(4096 // context)
    with torch.no_grad():
        return sum(model.eval()(rows, labels=rows).loss.item() for rows in batches) / len(batches)


def _load(folder: str) -> tuple[Any, Any]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    return AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


def sample(folder: str, tokens: str) -> None:
    model, tokenizer = _load(folder)
    length = {"min_new_tokens": int(tokens), "max_new_tokens": int(tokens)}
    ids = model.generate(tokenizer("\n", return_tensors="pt").input_ids, do_sample=True, top_k=40, **length)
    print(tokenizer.decode(ids[0]))


def evaluate(folder: str, text: str) -> None:
    """On as many tokens as our command takes."""
    model, tokenizer = _load(folder)
    tokens = tokenizer(_documents(text)[0][:200_000], return_tensors="pt").input_ids[0, :32_768]
    print(_mean_loss(model, tokens, model.config.max_position_embeddings))


def export(folder: str) -> None:
    for part in _load(folder):
        part.save_pretrained("saved")


def compare(*arms: str) -> None:
    """Each arm is NAME=GLOB. It tests each against the first."""
    from scipy.stats import ttest_ind

    logs = [map(Path, glob(arm.partition("=")[2])) for arm in arms]
    losses = [[float(re.findall(r"val loss (\S+)", log.read_text())[-1]) for log in arm] for arm in logs]
    print([ttest_ind(other, losses[0], equal_var=False).pvalue for other in losses[1:]])


def plot(log: str) -> None:
    """It only draws the curve, and finds nothing in it."""
    import matplotlib.pyplot as plt

    with open(log) as file:
        plt.plot([float(row["loss"]) for row in csv.DictReader(file)])
    plt.savefig("loss.png")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
