"""Tests of packing, causality, dropout, decoding and the pointer in the T5 backbones."""

import builders
import jax
import numpy as np
import pytest
from builders import LAYOUTS, MAX_HISTORY, build_epoch

from soda_jax.data.batches import build_history_batch
from soda_jax.data.sequences import Sequences
from soda_jax.data.training_batches import TrainingBatches
from soda_jax.kernels.dropout import Dropout
from soda_jax.models.backbone import Backbone
from soda_jax.objectives.forward import Forward
from soda_jax.objectives.soda import Soda
from soda_jax.objectives.tiger import NextItem


def create_forward(model, batch, dropout=Dropout()):
    catalogue = builders.copy_to_device(builders.create_catalogue())
    tokenizer = builders.copy_to_device(builders.create_tokenizer())
    return Forward(tokenizer.to_module(), model.to_module(), catalogue, batch, dropout)


@jax.jit
@jax.value_and_grad
def compute_loss_and_gradients(model, batch):
    forward = create_forward(model, batch)
    return NextItem(z_loss=1e-2)(forward) + Soda(tau=0.5, beta=1.0)(forward)


@jax.jit
def compute_outputs(model, batch):
    forward = create_forward(model, batch)
    return forward.logits, forward.history_latents


def build_single_batch(log, layout):
    batches = TrainingBatches(log, MAX_HISTORY, 10**6, LAYOUTS[layout].one_pass)
    (batch,) = build_epoch(batches)
    return batch


@pytest.mark.parametrize("layout", LAYOUTS)
def test_packing_preserves_loss_and_gradients(layout):
    log = builders.create_random_log(14, MAX_HISTORY + 1)
    examples = [
        (user, items[:end], items[end])
        for user, items in enumerate(log.to_lists())
        for end in range(1, len(items))
    ]
    users, histories, targets = zip(*examples, strict=True)
    padded = build_history_batch(
        Sequences.from_lists(histories, map(str, users)),
        np.arange(len(examples))[:, None],
        MAX_HISTORY,
    )._replace(targets=np.array(targets)[:, None])
    packed = build_single_batch(log, layout)
    assert packed.segments.max() > 1

    model = builders.create_model(layout)
    actual_leaves = jax.tree.leaves(compute_loss_and_gradients(model, packed))
    expected_leaves = jax.tree.leaves_with_path(compute_loss_and_gradients(model, padded))
    for actual, (path, expected) in zip(actual_leaves, expected_leaves, strict=True):
        # Only ETEGRec's loss reads the preference projection.
        assert np.any(expected) != ("preference_projection" in str(path))
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("first_changed_slot", range(1, MAX_HISTORY))
def test_one_pass_outputs_are_independent_of_later_items(first_changed_slot):
    batch = build_single_batch(builders.create_sequences([range(MAX_HISTORY + 1)]), "one_pass")
    items = np.where(np.arange(MAX_HISTORY) >= first_changed_slot, 30, batch.items)
    changed_batch = batch._replace(items=items.astype(np.int32))
    model = builders.create_model("one_pass")
    for before, after in zip(
        compute_outputs(model, batch), compute_outputs(model, changed_batch), strict=True
    ):
        np.testing.assert_array_equal(before[:first_changed_slot], after[:first_changed_slot])
        assert not np.allclose(before[first_changed_slot], after[first_changed_slot])


def test_dropout_masks_differ_between_packed_examples():
    equal_histories = Sequences.from_lists([[1, 2]] * 2, ["", ""])
    batch = build_history_batch(equal_histories, np.array([[0, 1]]), MAX_HISTORY)

    @jax.jit
    def compute_logits(model, rate):
        return create_forward(model, batch, Dropout.from_key(rate, jax.random.key(0))).logits

    model = builders.create_model("published")
    np.testing.assert_allclose(*compute_logits(model, 0.0), atol=1e-5)
    assert not np.allclose(*compute_logits(model, 0.3), atol=1e-2)


@pytest.mark.parametrize("layout", ["user_tokens", "pointer"])
def test_default_decode_targets_matches_t5_decode_targets(layout):
    batch = build_single_batch(builders.create_random_log(8, MAX_HISTORY + 1), layout)
    assert batch.target_mask.sum(axis=1).max() > 1

    @jax.jit
    def compute_logits(model, catalogue):
        backbone, ids = model.to_module().backbone, catalogue.ids[batch.targets]
        context = backbone.encode_history(catalogue, batch, Dropout(), False)
        return (
            Backbone.decode_targets(backbone, context, ids, Dropout()).logits,
            backbone.decode_targets(context, ids, Dropout()).logits,
        )

    actual, expected = compute_logits(builders.create_model(layout), builders.create_catalogue())
    np.testing.assert_allclose(actual[batch.target_mask], expected[batch.target_mask], atol=1e-5)


@pytest.mark.parametrize("layout", ["user_tokens", "pointer"])
def test_pointer_biases_next_codes_of_history_items_with_matching_prefix(layout):
    batch = build_single_batch(builders.create_sequences([[3, 9, 3, 17, 22, 9, 3]]), layout)
    model, ids = builders.create_model(layout), builders.create_catalogue().ids
    names = "backbone.pointer.by_level", "backbone.pointer.by_age"
    by_level, by_age = (model.arrays[name] for name in names)
    unbiased_model = model.replace_arrays({name: 0 * model.arrays[name] for name in names})
    bias = np.asarray(compute_outputs(model, batch)[0] - compute_outputs(unbiased_model, batch)[0])

    expected = np.zeros(bias.shape)
    for index, (row, target) in enumerate(np.ndindex(batch.target_mask.shape)):
        slot, target_codes = batch.target_slots[row, target], ids[batch.targets[row, target]]
        history_mask = batch.segments[row, : slot + 1] == batch.segments[row, slot]
        history = batch.items[row, : slot + 1][history_mask]
        for age, codes in enumerate(ids[history[::-1]]):
            for level, code in enumerate(codes):
                if (codes[:level] == target_codes[:level]).all():
                    expected[index, level, code] += 3 * (by_level[level] + by_age[age, level])
    target_mask = batch.target_mask.ravel()
    assert np.any(expected[target_mask, -1])
    np.testing.assert_allclose(bias[target_mask], expected[target_mask], atol=1e-4)
