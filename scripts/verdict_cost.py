"""The cost of a verdict: the CPU-seconds that it takes to bound SwiGLU against GELU to 0.01 on either side.

`benchmark.py --verdict` runs it.
"""

import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from earlier import ROOT, checked_out
from scipy import stats
from transformers import ArceeConfig, AutoModelForCausalLM, LlamaConfig

from mini_transformer import load_study, run_custom_study
from mini_transformer.config.schema import Config
from mini_transformer.console import say, show_table
from mini_transformer.data.batches import evaluation_splits
from mini_transformer.data.cache import prepare

HALF_WIDTH, WORKERS = 0.01, 2


class Cost(NamedTuple):
    name: str
    study_seconds: float | None  # of study=quick, from start to exit
    run_seconds: float  # of one core
    tuning_runs: int  # of both arms
    gaps: list[float]  # by seed
    tuning_error: float

    def seeds_needed(self, tuning_error: float) -> int | None:
        for seeds in range(3, 1000):
            error = math.sqrt(statistics.variance(self.gaps) / seeds + tuning_error**2)
            if stats.t.isf(0.025, seeds - 1) * error <= HALF_WIDTH:
                return seeds
        return None

    def cell(self, tuning_error: float) -> str:
        if (seeds := self.seeds_needed(tuning_error)) is None:
            return "out of reach"
        return f"{(self.tuning_runs + 2 * seeds) * self.run_seconds:,.0f} ({seeds} seeds)"


def cost_of_quick(name: str, checkout: Path, folder: Path, seeds: int, overrides: list[str]) -> tuple[Cost, Config]:
    """Times that checkout's study=quick. It then takes the two arms on to `seeds`, for their spread."""
    command = [sys.executable, str(checkout / "scripts" / "study.py"), "study=quick", *overrides]
    command += [f"study.dir={folder}", f"study.workers={WORKERS}", f"data.cache_dir={folder}-tokens"]
    environment = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
    began = time.perf_counter()
    subprocess.run(command, env=environment, check=True)
    seconds = time.perf_counter() - began
    run_seconds = WORKERS * seconds / len(load_study(folder).runs)  # so all that a study does beside training counts

    subprocess.run([*command, "study.variants=[gelu,swiglu]", f"study.seeds={seeds}"], env=environment, check=True)
    gelu, swiglu = load_study(folder).arms
    gaps = np.array(list(swiglu.losses.values()), float) - np.array(list(gelu.losses.values()), float)
    tuning_runs = gelu.row["tuning_runs"] + swiglu.row["tuning_runs"]
    return Cost(name, seconds, run_seconds, tuning_runs, gaps.tolist(), swiglu.difference.tuning_error), gelu.config


def cost_of_plain_loop(config: Config, seeds: int) -> Cost:
    """transformers' Llama under AdamW, at the shape and on the tokens of `config`, on one core."""
    corpus, shape, losses = prepare(config), config.model, {}
    tokens = torch.from_numpy(corpus.tokens("train").astype(np.int64))
    held_out = {split: evaluation.rows for split, evaluation in evaluation_splits(corpus, config).items()}

    def train(ffn: str, lr: float, seed: int) -> float:
        torch.manual_seed(seed)
        kind, ratio, activation = {"gelu": (ArceeConfig, 4, "gelu"), "swiglu": (LlamaConfig, 8 / 3, "silu")}[ffn]
        settings = kind(
            vocab_size=corpus.meta["vocab_size"],
            hidden_size=shape.d_model,
            intermediate_size=round(ratio * shape.d_model),
            num_hidden_layers=shape.n_layers,
            num_attention_heads=shape.n_heads,
            hidden_act=activation,
            use_cache=False,
            bos_token_id=None,
            eos_token_id=None,
        )
        model, batches = AutoModelForCausalLM.from_config(settings), torch.Generator().manual_seed(seed)
        optimizer = torch.optim.AdamW(model.parameters(), lr)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, config.train.steps, pct_start=0.05)
        for _ in range(config.train.steps):
            starts = torch.randint(len(tokens) - shape.context, (config.train.batch_size, 1), generator=batches)
            rows = tokens[starts + torch.arange(shape.context + 1)]
            optimizer.zero_grad()
            model(rows[:, :-1], labels=rows[:, :-1], shift_labels=rows[:, 1:].contiguous()).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
        inputs, targets = map(torch.from_numpy, held_out["test" if seed else "val"])
        with torch.no_grad():
            logits = model(inputs).logits.flatten(0, 1)
        losses[ffn, lr, seed] = torch.nn.functional.cross_entropy(logits, targets.flatten(), ignore_index=-1).item()
        return losses[ffn, lr, seed]

    torch.set_num_threads(1)
    began = time.process_time()
    found = run_custom_study(train, ["gelu", "swiglu"], [0.01, 0.02, 0.04], seeds=seeds)["swiglu"]
    run_seconds = (time.process_time() - began) / len(losses)
    by_seed = {(ffn, seed): loss for (ffn, _, seed), loss in losses.items()}
    gaps = [by_seed["swiglu", seed] - by_seed["gelu", seed] for seed in range(1, seeds + 1)]
    return Cost("transformers loop", None, run_seconds, len(losses) - 2 * seeds, gaps, found.tuning_error)


def show_verdict_costs(commit: str | None, seeds: int, overrides: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        ours, config = cost_of_quick("study=quick", ROOT, Path(scratch, "today"), seeds, overrides)
        costs = [ours]
        if commit:
            with checked_out(commit) as checkout:
                name = f"study=quick at {commit}"
                costs.append(cost_of_quick(name, checkout, Path(scratch, "earlier"), seeds, overrides)[0])
        costs.append(cost_of_plain_loop(config, seeds))
    rows = []
    for cost in costs:
        whole = f"{cost.study_seconds:.0f}" if cost.study_seconds else ""
        spreads = f"{statistics.stdev(cost.gaps):.4f}", f"{cost.tuning_error:.4f}"
        rows.append([cost.name, whole, f"{cost.run_seconds:.1f}", *spreads, cost.cell(0), cost.cell(cost.tuning_error)])
    header = "Method", "Study, s", "A run, CPU-s", "Gap's sd", "Tuning error", "CPU-s, LRs taken as best", "CPU-s"
    show_table(header, rows)
    say(f"The spreads are from {seeds} seeds. Both costs include the tuning runs.")
