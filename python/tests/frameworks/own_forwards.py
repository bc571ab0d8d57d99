"""A user's subclass of ParakeetForTDT, which calls the joint and the loss itself."""

import tiny_transformers as tiny
from compare import (
    twins,
)


def own_step(model, inputs, around=lambda function, *args: function(*args), **options):
    """A user's copy of ParakeetForTDT's forward. `around` calls the joint and the loss."""
    encoded = model.get_audio_features(inputs["input_features"], inputs["attention_mask"])
    labels = inputs["targets"]

    def joint_and_loss(encoder, decoder):
        logits = model.joint(
            encoder_hidden_states=encoder[:, :, None], decoder_hidden_states=decoder[:, None]
        )
        lengths = encoded.attention_mask.sum(-1), (labels != tiny.PAD).sum(-1)
        parts = logits[..., : tiny.BLANK + 1], logits[..., tiny.BLANK + 1 :]
        return model.loss_function(
            *parts, labels, *lengths, tiny.BLANK, [0, 1, 2], **{"reduction": "mean_batch"} | options
        )

    return around(joint_and_loss, encoded.pooler_output, model.decoder(inputs["decoder_input_ids"]))


def with_forward(forward, **options):
    """Stock and patched twins whose class has this forward."""

    def build():
        model = tiny.model(**options)
        model.__class__ = type("Own", (type(model),), {"forward": forward})
        return model

    return twins(build)


def with_targets(model, seed):
    batch = tiny.batch(seed)
    return model(targets=batch.pop("labels"), **batch)
