import numpy as np
import pytest

from mini_transformer.data.batches import evaluation_of, training_batch


def evaluation_rows(tokens, config):
    """Each token stands for as many bytes as its number."""
    (inputs, targets), text_bytes = evaluation_of(tokens, tokens, config)
    assert text_bytes == targets[targets >= 0].sum()
    return inputs, targets


TOKENS = np.arange(16 * 40 + 1)


def test_a_batch_depends_on_the_seed_and_the_step_alone(make):
    batch = training_batch(TOKENS, make("ffn=relu"), 7)
    assert (
        batch == training_batch(TOKENS, make("ffn=swiglu", "train.eval_every=3", "train.micro_batch_size=1"), 7)
    ).all()
    assert (batch != training_batch(TOKENS, make("seed=1"), 7)).any()
    assert (np.diff(batch) == 1).all()


def test_an_epoch_predicts_every_token_once_in_a_new_order(make):
    config = make()
    first, second = (np.concatenate([training_batch(TOKENS, config, s + i) for i in range(10)]) for s in (1, 11))
    assert sorted(first[:, 1:].flat) == list(TOKENS[1:]) != list(first[:, 1:].flat)
    assert len(set(second[:, 1:].flat)) == 640 and (first[:, 0] // 16 != second[:, 0] // 16).any()


def test_evaluation_covers_the_whole_split_or_the_same_tokens_at_any_context(make):
    def targets(length, *overrides):
        inputs, found = evaluation_rows(np.arange(length), make(*overrides))
        assert (found == inputs + 1)[found >= 0].all()
        return found[found >= 0].tolist()

    assert targets(1000, "train.eval_tokens=0") == list(range(1, 1000))
    assert targets(9000, "train.eval_tokens=1024") == targets(
        9000, "train.eval_tokens=1024", "model.context=48", "seed=4"
    )


@pytest.mark.parametrize("wanted", ["null", 5000, 0])
def test_the_scored_tokens_do_not_depend_on_the_context(make, wanted):
    scored = []
    for context in 16, 100, 256, 300, 1024:
        inputs, targets = evaluation_rows(
            np.arange(100_000), make(f"model.context={context}", f"train.eval_tokens={wanted}")
        )
        assert (targets == inputs + 1)[targets >= 0].all()
        assert (inputs == inputs[:, :1] + np.arange(context))[targets >= 0].all()  # each after its own text
        scored.append(targets[targets >= 0].tolist())
    assert all(tokens == scored[0] for tokens in scored) and len(scored[0]) > 4000
