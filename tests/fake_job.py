"""A stand-in for training, which fills a run's folder from a formula."""

import math
import random
from dataclasses import asdict

from mini_transformer.run.train import _claim
from mini_transformer.storage.files import write_record

QUALITY = {"swiglu": -0.1, "geglu": -0.2, "linear": 0.3, "none": 0.5}
SIZES = {}


def loss_of(config, key):
    """A parabola about an LR of 0.02, with some luck that the arms share and some that they do not."""
    tuning = min(0.02 * math.log2(config.optim.lr / 0.02) ** 2, 2)
    if config.ffn.name == "silu":  # which is as good as GELU at a gain of 3
        tuning += 0.014 * math.log2(config.ffn.gain / 3) ** 2
    if config.ffn.name == "gelu":
        tuning += 0.014 * math.log2(config.ffn.gain) ** 2
    luck = random.Random(config.seed).gauss(0, 0.02) + random.Random(key).gauss(0, 0.002)
    return 3 + QUALITY.get(config.ffn.name, 0) + tuning + luck


def run(task, folder, threads, gpu):
    spec, config = task, task.config
    folder.path.mkdir(parents=True, exist_ok=True)
    _claim(folder, spec)
    if task.arm_key not in SIZES:
        SIZES[task.arm_key] = asdict(spec.sizes)
    loss, steps = loss_of(config, spec.key), range(1, config.train.steps + 1)
    rows = [{"step": step, "tokens": step * config.tokens_per_step, "loss": 6, "step_seconds": 1} for step in steps]
    folder.rewrite("metrics.jsonl", rows)
    data = {"fingerprint": spec.inputs.data, "tokenizer": spec.inputs.tokenizer, "vocab_size": spec.vocab_size}
    data |= {"eval_fingerprint": spec.eval_fingerprint, "eval_tokens": {"val": 1, "test": 1}, "train_tokens": 10**6}
    result = {
        "status": "finished",
        "steps": len(rows),
        "val_loss": loss,
        "test_loss": loss + 1,
        "data": data,
        "events": {},
    }
    result |= {"tokens_per_second": 1, "precision": config.precision, "hardware": {"name": "fake", "device": "cpu"}}
    result["versions"] = {"mini_transformer": "0", "code": spec.trainer_hash, "torch": "0"}
    write_record(folder.path / "result.json", result | SIZES[task.arm_key])
