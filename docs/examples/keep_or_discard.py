"""Tries each idea against the best so far, and keeps it only if it wins twice."""

import json
import subprocess

best = "relu"
for idea in ["gelu_tanh", "swiglu", "geglu"]:
    command = ["mini-transformer", "study", "study=quick", f"study.variants=[{best},{idea}]", f"study.baseline={best}"]
    command += ["study.seeds=5", "study.replicate=true", "study.report=false", "--json"]
    answer = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    row = answer["results"][1]
    print(f"{idea} against {best}: {row['verdict']}, {row['diff']:+.3f}")
    if row["verdict"] == "better":
        best = idea
print("Kept:", best)
