"""An edit to the package that changes what a run computes retrains it. Any other edit does not."""

import json
import shutil
import subprocess
import sys

import pytest

from helpers import ROOT, run

pytestmark = pytest.mark.no_shortcuts

# An edit is made to a copy of the package, which is then imported afresh. torch is imported only once.
ASK = """
import json, os, sys, torch, torch._dynamo
from pathlib import Path
sys.dont_write_bytecode = True
overrides, edits = json.loads(sys.argv[1])
for name, old, new in edits:
    path = Path("mini_transformer", name)
    source = path.read_text()
    assert old in source, old
    path.write_text(source.replace(old, new, 1))
    if not os.fork():
        from mini_transformer import load_config
        from mini_transformer.run import spec, store
        from mini_transformer.storage.folder import RunFolder
        from mini_transformer.variants.lookup import find_variants

        def is_reused(config, folder):
            asked = spec.resolve(config, spec.read_text(config, []), find_variants(config))
            return not store.differences(RunFolder(folder), asked)

        print(is_reused(load_config(overrides), "run"), flush=True)
        os._exit(0)
    os.wait()
    path.write_text(source)
"""
EDITS = {
    ("model/ffn.py", "import torch", "import torch  # a comment"): True,
    ("model/ffn.py", "F.relu(x)", "x.clamp(min=0)"): True,
    ("model/ffn.py", "F.silu(", "F.mish("): True,  # another FFN's
    ("model/ffn.py", "F.relu(x)", "0 * x"): False,
    ("training/optim.py", "3.4445", "3.3"): False,
    ("config/schema.py", "clip: Amount = 1.0", "clip: Amount = 0.1"): False,
}


def test_edits_to_the_model_the_optimiser_and_a_default(tiny, make):
    run(make("ffn=relu", "train.steps=2", "run_dir=run"))
    shutil.copytree(ROOT / "mini_transformer", "mini_transformer")
    shutil.copytree(ROOT / "configs", "configs")
    asked = json.dumps([[*tiny, "ffn=relu", "train.steps=2"], list(EDITS)])
    said = subprocess.check_output([sys.executable, "-c", ASK, asked], text=True)
    assert [line for line in said.splitlines() if line in ("True", "False")] == list(map(str, EDITS.values()))
