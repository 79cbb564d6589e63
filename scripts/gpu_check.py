"""All that must be seen on a GPU, each figure beside its target. `make gpu-check TEXT=tinyshakespeare.txt`"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmark import our_step, our_trainer, plain_step, race

from mini_transformer import load_config, train
from mini_transformer.console import show_table
from mini_transformer.fairness.accounting import sizes_of
from mini_transformer.storage.folder import RunFolder
from mini_transformer.training.device import Hardware

ROOT = Path(__file__).parents[1]
Line = tuple[str, str, str, bool]  # what, its figure, its target, and whether that is met
STEP_TARGETS = {  # in ms
    "model=micro train.batch_size=16 tokenizer.vocab_size=1024 compile=false": 1.5,
    "model=tiny train.batch_size=32 tokenizer.vocab_size=2048 compile=false": 2.5,
}
GPT2 = "model=gpt2 arch=gpt2 optim=adamw ffn=gelu train.batch_size=16 tokenizer.vocab_size=50304 compile=true"


class Checks:
    def __init__(self, text: str, overrides: list[str], folder: Path) -> None:
        self.text, self.overrides, self.folder = text, overrides, folder

    def tests(self) -> Iterator[Line]:
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-n",
            "auto",
            "--maxprocesses=12",
            "-m",
            "gpu",
            "tests/training/test_gpu.py",
        ]
        done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
        print(done.stdout)
        yield "GPU tests", done.stdout.splitlines()[-1], "all pass", done.returncode == 0 and "passed" in done.stdout

    def default_run(self) -> Iterator[Line]:
        result = train(load_config(["ffn=swiglu", *self.overrides]), parent=self.folder)
        yield "train ffn=swiglu", f"{result.tokens_per_second:,.0f} tokens/s", "finishes", result.status == "finished"

    def kill_and_resume(self) -> Iterator[Line]:
        settings = ["model=small", "train.steps=100", "train.checkpoint_every=20", *self.overrides]
        command = [sys.executable, "-m", "mini_transformer", "train", *settings]
        killed, alone = RunFolder(self.folder / "killed"), RunFolder(self.folder / "alone")
        with subprocess.Popen([*command, f"run_dir={killed.path}"]) as process:
            while process.poll() is None and not killed.checkpoints:
                time.sleep(0.01)
            process.kill()
        midway = not killed.ended
        for run in killed, alone:
            subprocess.run([*command, f"run_dir={run.path}"], check=True)
        same = len({(run.path / "model.safetensors").read_bytes() for run in (killed, alone)}) == 1
        yield (
            "Kill and resume at model=small",
            "the same bytes" if same else "other bytes",
            "the same bytes",
            same and midway,
        )

    def nanogpt(self) -> Iterator[Line]:
        config = load_config(["experiment=nanogpt_gpu", f"data.path={self.text}", *self.overrides])
        loss = train(config, parent=self.folder).best_val_loss
        yield "experiment=nanogpt_gpu, best validation loss", f"{loss:.4f}", "at most 1.49", loss <= 1.49

    def speed(self) -> Iterator[Line]:
        for settings, target in STEP_TARGETS.items():
            config = load_config(["ffn=swiglu", *settings.split(), *self.overrides])
            with Hardware(config).activate():
                trainer = our_trainer(config)
                took = 1e3 * statistics.median(race({"ours": our_step(trainer)}, trainer.hardware.device, 5)["ours"])
            yield f"A step at {settings.split()[0]}", f"{took:.2f} ms", f"at most {target}", took <= target

    def gpt2(self) -> Iterator[Line]:
        """Times GPT-2 small in turns with a plain compiled loop over transformers' model."""
        config = load_config([*GPT2.split(), *self.overrides])
        with Hardware(config).activate():
            trainer = our_trainer(config)
            seconds = race({"ours": our_step(trainer), "plain": plain_step(config)}, trainer.hardware.device, 9)
        ours, plain = (statistics.median(times) for times in seconds.values())
        mfu = trainer.hardware.mfu(3 * sizes_of(trainer.model).flops["total"] * config.tokens_per_step / ours)
        yield "MFU of GPT-2 small", "unknown" if mfu is None else f"{mfu:.1%}", "at least 45%", (mfu or 0) >= 0.45
        yield "Its step, and a plain loop's", f"{1e3 * ours:.1f} and {1e3 * plain:.1f} ms", "no slower", ours <= plain


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="Tiny Shakespeare")
    parser.add_argument("overrides", nargs="*", default=["device=cuda"], help="for every run")
    args, lines = parser.parse_args(), list[Line]()
    with tempfile.TemporaryDirectory() as folder:
        checks = Checks(args.text, args.overrides, Path(folder))
        steps: list[Callable[[], Iterator[Line]]] = [
            checks.tests,
            checks.default_run,
            checks.kill_and_resume,
            checks.nanogpt,
            checks.speed,
            checks.gpt2,
        ]
        for check in steps:
            try:
                lines.extend(check())
            except Exception as error:  # the rest are still worth seeing
                lines.append((check.__name__, repr(error)[:80], "runs", False))
    show_table(("Check", "Figure", "Target", "Met"), [(*line, "yes" if met else "NO") for *line, met in lines])
    return 0 if all(met for *_, met in lines) else 1


if __name__ == "__main__":
    sys.exit(main())
