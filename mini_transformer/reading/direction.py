"""Whether a result is better when it is higher. Lower is better unless the user says otherwise."""

import re

from mini_transformer.errors import InputError

USUALLY_MAXIMISED = {
    *("acc", "accuracy", "accuracies", "top", "f1", "auc", "auroc", "auprc", "recall", "precision", "correct", "match"),
    *("bleu", "rouge", "chrf", "meteor", "map", "mrr", "ndcg", "iou", "miou", "dice", "psnr", "ssim", "mcc", "r2"),
    *("reward", "rewards", "return", "score", "success", "win", "pass", "elo", "throughput", "correlation"),
}


def is_maximised(name: str, given: bool | None, how_to_say: str) -> bool:
    """`name` is a column, a score or a pattern. One that sounds like accuracy needs its direction given."""
    spaced = re.sub(r"\\.|(?<=[a-z])(?=[A-Z])", " ", name)  # at a pattern's escapes, and inside valAcc
    words = {*re.findall(r"[a-z]+", f"{spaced} {name}".lower()), *re.findall(r"[a-z]+\d", spaced.lower())}
    if given is None and words & USUALLY_MAXIMISED:
        raise InputError(f"'{name}' sounds like a result that is better when higher. Say which it is: {how_to_say}.")
    return bool(given)
