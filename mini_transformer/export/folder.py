"""The files of an exported model."""

import json
from pathlib import Path

import safetensors.torch

from mini_transformer.data.tokenizer import end_of_text
from mini_transformer.errors import InputError
from mini_transformer.export.stock import convert
from mini_transformer.export.with_code import convert_with_code
from mini_transformer.run.load import Run
from mini_transformer.storage.files import write_atomic, writing


def export_run(run: Run, out: Path, with_code: bool = False) -> str:
    """Returns the name of the class that loads `out`."""
    settings, tensors, code = convert_with_code(run) if with_code else (*convert(run.model), {})
    end = end_of_text(run.tokenizer)
    token = None if end is None else run.tokenizer.id_to_token(end)
    tokenizer = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": token, "eos_token": token}
    tokenizer |= {"model_max_length": run.config.model.context, "clean_up_tokenization_spaces": False}  # type: ignore[dict-item]
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
        if any(out.iterdir()):
            raise InputError(f"{out} is not empty. Choose a new folder for the export.")
    tensors = {name: tensor.detach().contiguous() for name, tensor in tensors.items()}
    write_atomic(out / "model.safetensors", safetensors.torch.save(tensors, {"format": "pt"}))
    plain = json.loads(run.tokenizer.to_str()) | {"post_processor": None}  # it would add tokens that training did not
    write_atomic(out / "tokenizer.json", json.dumps(plain))
    write_atomic(out / "tokenizer_config.json", json.dumps(tokenizer, indent=2))
    for name, source in code.items():
        write_atomic(out / name, source)
    ids = {"bos_token_id": end, "eos_token_id": end, "pad_token_id": None}
    write_atomic(out / "config.json", json.dumps(settings | ids, indent=2))
    return settings["architectures"][0]
