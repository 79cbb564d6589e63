"""Trains a tiny Llama on the bytes of a text file with transformers' Trainer. It knows nothing of mini-transformer."""

import argparse
import tempfile
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser()
parser.add_argument("text", type=Path)
parser.add_argument("--activation", default="silu")
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

data = torch.tensor(list(args.text.read_bytes()))
rows = [{"input_ids": row, "labels": row} for row in data.unfold(0, 32, 32)]
set_seed(args.seed)
shape = LlamaConfig(
    vocab_size=256,
    hidden_size=48,
    intermediate_size=128,
    num_hidden_layers=1,
    num_attention_heads=4,
    hidden_act=args.activation,
)
with tempfile.TemporaryDirectory() as scratch:
    settings = TrainingArguments(
        scratch,
        max_steps=300,
        per_device_train_batch_size=32,
        learning_rate=args.lr,
        seed=args.seed,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = Trainer(LlamaForCausalLM(shape), settings, train_dataset=rows[:-1000], eval_dataset=rows[-1000:])
    trainer.train()
    print("held-out loss", trainer.evaluate()["eval_loss"])
