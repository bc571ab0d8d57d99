"""What people do to a model that they fine-tune, for each framework, and the fastest route that each allows.

A change takes a Subject. It may add to the subject's `terms`, which are summed into the loss.
"""

import contextlib
import copy
import functools

import gornnt
import tiny_espnet
import tiny_nemo
import tiny_transformers
import torch
import torchaudio
from torch import nn

FUSED, TILED, STORED = range(3)


def subclass(module, **methods):
    """Each method is given the one that it overrides, and then its own arguments."""
    base = type(module)

    def override(name, method):
        return lambda self, *args, **kwargs: method(getattr(super(kind, self), name), *args, **kwargs)

    kind = type(f"My{base.__name__}", (base,), {name: override(name, m) for name, m in methods.items()})
    module.__class__ = kind


def penalty(logits):
    return 0.01 * logits.clone().logsumexp(-1).square().mean()


class Subject:
    """A model, and where its parts are."""

    def __init__(self, model, joint, head, activation):
        self.model, self.paths, self.terms, self.contexts = model, (joint, head, activation), [], []

    @property
    def joint(self):
        return self.model.get_submodule(self.paths[0])

    @property
    def head(self):
        return self.joint.get_submodule(self.paths[1])

    @property
    def linear(self):
        return next(m for m in self.head.modules() if isinstance(m, nn.Linear))

    def put(self, index, module):
        owner, _, name = self.paths[index].rpartition(".")
        setattr((self.joint if index else self.model).get_submodule(owner), name, module)

    def loss(self, model, seed):
        self.terms.clear()
        with contextlib.ExitStack() as stack:
            for context in self.contexts:
                stack.enter_context(context())
            return self.step(model, seed).sum() + sum(self.terms)


class Around(nn.Module):
    """A user's wrapper of the output layer: function(wrapper, hidden activations)."""

    def __init__(self, subject, function, **parts):
        super().__init__()
        self.layer, self.function = subject.head, function
        for name, part in parts.items():
            setattr(self, name, part)
        subject.put(1, self)

    def forward(self, hidden):
        return self.function(self, hidden)


def hook_stores_the_logits(s):
    s.head.register_forward_hook(lambda module, inputs, logits: s.terms.append(penalty(logits)))


def hook_scales_the_input(s):
    s.head.register_forward_pre_hook(lambda module, inputs: inputs[0] / 2)


def hook_normalises_the_gradient(s):
    s.head.register_full_backward_pre_hook(lambda module, grads: (grads[0] / grads[0].norm(),))


def global_hook(s):
    def halve(module, inputs, output):
        return output / 2 if module is s.head else None

    s.contexts.append(lambda: nn.modules.module.register_module_forward_hook(halve))


def hook_on_the_encoder(s):
    first = next(m for m in s.model.encoder.modules() if isinstance(m, nn.Linear | nn.Conv1d | nn.Conv2d))
    first.register_forward_hook(lambda module, inputs, output: 0.9 * output)


def lora(s):
    width, vocab = s.linear.in_features, s.linear.out_features
    adapter = nn.Sequential(nn.Dropout(0.0), nn.Linear(width, 2, False), nn.Linear(2, vocab, False))
    Around(s, lambda w, x: w.layer(x) + w.adapter(x), adapter=adapter)


def spectral_norm(s):
    nn.utils.parametrizations.spectral_norm(s.linear)


def layer_norm(s):
    Around(s, lambda w, x: w.layer(w.norm(x)), norm=nn.LayerNorm(s.linear.in_features))


def batch_norm(s):
    norm = nn.BatchNorm1d(s.linear.in_features)
    Around(s, lambda w, x: w.layer(w.norm(x.flatten(0, -2)).view_as(x)), norm=norm)


def wrapper_stores_the_logits(s):
    def store(wrapper, hidden):
        s.terms.append(penalty(logits := wrapper.layer(hidden)))
        return logits

    Around(s, store)


def next_frame_behind_a_gate_at_zero(s):
    Around(s, lambda w, x: w.layer(x + w.gate * x.roll(-1, 1)), gate=nn.Parameter(torch.zeros(())))


def bias_by_position(s):
    Around(s, lambda w, x: w.layer(x + 0.1 * torch.arange(x.shape[-2])[:, None]))


def private_generator(s):
    generator = torch.Generator()
    # The seed is set at each call, so the noise is the stock model's only if the shape is.
    Around(s, lambda w, x: w.layer(x + 0.1 * torch.rand(x.shape, generator=generator.manual_seed(0))))


def unknown_activation(s):
    s.put(2, nn.Mish())


def joint_replaced(s):
    joint = s.joint
    fresh = copy.copy(joint)
    fresh._modules = dict(joint._modules)
    s.put(0, fresh)
    lora(s)


def joint_subclass_that_changes_nothing(s):
    subclass(s.joint)


COMMON = {
    hook_stores_the_logits: STORED,
    hook_scales_the_input: STORED,
    hook_normalises_the_gradient: STORED,
    global_hook: STORED,
    hook_on_the_encoder: FUSED,
    lora: FUSED,
    spectral_norm: FUSED,
    layer_norm: TILED,
    batch_norm: STORED,
    wrapper_stores_the_logits: STORED,
    next_frame_behind_a_gate_at_zero: STORED,
    bias_by_position: STORED,
    private_generator: STORED,
    unknown_activation: TILED,
    joint_replaced: FUSED,
    joint_subclass_that_changes_nothing: FUSED,
}


def previous_frame(encoder):
    return torch.cat([torch.zeros_like(encoder[:, :1]), encoder[:, :-1]], 1)


class Transformers(Subject):
    def __init__(self, name):
        super().__init__(tiny_transformers.model(name), "joint", "head", "activation")
        self.logits = "logits" if name == "ParakeetForRNNT" else "token_logits"
        pad = tiny_transformers.BLANK if name == "ParakeetForRNNT" else tiny_transformers.PAD
        self.step = lambda model, seed: model(**tiny_transformers.batch(seed, pad)).loss

    def wrap_loss(self, wrapper):
        function = self.model.loss_function
        self.model.loss_function = functools.wraps(function)(lambda **given: wrapper(function, **given))

    def subclass_passes_options(self):
        subclass(
            self.model, forward=lambda stock, **inputs: stock(**inputs | {"sigma": 0.05, "reduction": "sum"})
        )

    def subclass_uses_the_logits(self):
        def forward(stock, **inputs):
            output = stock(**inputs)
            output.loss = output.loss + penalty(output.logits)
            return output

        subclass(self.model, forward=forward)

    def hook_on_the_model_uses_the_logits(self):
        self.model.register_forward_hook(
            lambda model, inputs, output: self.terms.append(penalty(output.logits))
        )

    def partial_passes_options(self):
        self.model.loss_function = functools.partial(self.model.loss_function, reduction="mean_batch")

    def subclass_has_a_loss_method(self):
        function = self.model.loss_function
        self.model.__class__ = type(
            "Own", (type(self.model),), {"loss_function": lambda _, **given: 2 * function(**given)}
        )

    def loss_is_scaled(self):
        self.wrap_loss(lambda stock, **given: 0.3 * stock(**given))

    def loss_gets_sliced_logits(self):
        def without_the_first_frame(stock, **given):
            given |= {name: value[:, 1:] for name, value in given.items() if name.endswith("logits")}
            return stock(**given | {"logit_lengths": given["logit_lengths"] - 1})

        self.wrap_loss(without_the_first_frame)

    def loss_changes_the_logits_in_place(self):
        def favouring_the_blank(stock, **given):
            given[self.logits][..., -1] += 1
            return stock(**given)

        self.wrap_loss(favouring_the_blank)

    def loss_is_an_autograd_function(self):
        def with_torchaudios(stock, **given):
            logits = given[self.logits][:, : int(given["logit_lengths"].max())].contiguous()
            indices = (given[name].int() for name in ("labels", "logit_lengths", "label_lengths"))
            return stock(**given) + torchaudio.functional.rnnt_loss(
                logits, *indices, blank=tiny_transformers.BLANK
            )

        self.wrap_loss(with_torchaudios)

    def joint_mixes_frames(self):
        def forward(stock, decoder_hidden_states, encoder_hidden_states):
            mixed = encoder_hidden_states + previous_frame(encoder_hidden_states)
            return stock(decoder_hidden_states=decoder_hidden_states, encoder_hidden_states=mixed)

        subclass(self.joint, forward=forward)

    def joint_has_a_temperature(self):
        subclass(self.joint, forward=lambda stock, **inputs: stock(**inputs) / 2)

    def hook_on_the_joint(self):
        self.joint.register_forward_hook(
            lambda module, inputs, logits: logits - logits.mean(1, keepdim=True) / 2
        )

    changes = COMMON | {
        subclass_passes_options: FUSED,
        subclass_uses_the_logits: STORED,
        hook_on_the_model_uses_the_logits: STORED,
        partial_passes_options: FUSED,
        subclass_has_a_loss_method: FUSED,
        loss_is_scaled: FUSED,
        loss_gets_sliced_logits: STORED,
        loss_changes_the_logits_in_place: STORED,
        loss_is_an_autograd_function: STORED,
        joint_mixes_frames: STORED,
        joint_has_a_temperature: TILED,
        hook_on_the_joint: STORED,
    }


class NeMo(Subject):
    def __init__(self, kind, fuse):
        # Without the log-softmax, a user's code may change the logits in place, as it may on a GPU.
        model = tiny_nemo.on_the_cpu(tiny_nemo.model(kind, fuse, joint={"log_softmax": False}))
        super().__init__(model, "joint", "joint_net.1", "joint_net.0")
        self.step = tiny_nemo.loss

    def loss_has_a_hook(self):
        self.model.loss.register_forward_hook(lambda module, inputs, loss: loss / 2)

    def loss_is_scaled(self):
        subclass(self.model.loss, forward=lambda stock, **given: 0.3 * stock(**given))

    def inner_loss_gets_sliced_logits(self):
        def forward(stock, acts, labels, act_lens, label_lens):
            return stock(
                acts=acts[:, 1:].contiguous(), labels=labels, act_lens=act_lens - 1, label_lens=label_lens
            )

        subclass(self.model.loss._loss, forward=forward)

    def loss_uses_the_logits(self):
        subclass(self.model.loss, forward=lambda stock, **given: stock(**given) + penalty(given["log_probs"]))

    def subclass_scales_the_step(self):
        subclass(self.model, training_step=lambda stock, *batch: {"loss": 2 * stock(*batch)["loss"]})

    def hook_on_a_projection(self):
        self.joint.enc.register_forward_hook(lambda module, inputs, output: output + previous_frame(output))

    def joint_mixes_frames(self):
        subclass(self.joint, joint_after_projection=lambda stock, f, g: stock(f + previous_frame(f), g))

    def joint_has_a_temperature(self):
        subclass(self.joint, joint_after_projection=lambda stock, f, g: stock(f, g) / 2)

    changes = COMMON | {
        loss_has_a_hook: FUSED,
        loss_is_scaled: FUSED,
        inner_loss_gets_sliced_logits: STORED,
        loss_uses_the_logits: STORED,
        subclass_scales_the_step: FUSED,
        hook_on_a_projection: FUSED,
        joint_mixes_frames: STORED,
        joint_has_a_temperature: TILED,
    }


class ESPnet(Subject):
    def __init__(self, kind):
        super().__init__(tiny_espnet.model(kind), "joint_network", "lin_out", "joint_activation")
        self.model.criterion_transducer = tiny_espnet.RNNTLoss()
        self.step = tiny_espnet.loss

    def loss_has_a_hook(self):
        self.model.criterion_transducer.register_forward_hook(lambda module, inputs, loss: loss / 2)

    def loss_is_scaled(self):
        subclass(self.model.criterion_transducer, forward=lambda stock, *given: 0.3 * stock(*given))

    def loss_gets_sliced_logits(self):
        def forward(stock, logits, labels, frames, lengths):
            return stock(logits[:, 1:].contiguous(), labels, frames - 1, lengths)

        subclass(self.model.criterion_transducer, forward=forward)

    def subclass_scales_the_loss(self):
        def scaled(stock, *given):
            result = stock(*given)
            return (2 * result[0], *result[1:]) if isinstance(result, tuple) else 2 * result

        subclass(self.model, _calc_transducer_loss=scaled)

    def hook_on_a_projection(self):
        self.joint.lin_enc.register_forward_hook(lambda module, inputs, output: output / 2)

    def joint_mixes_frames(self):
        subclass(self.joint, forward=lambda stock, enc, dec: stock(enc + previous_frame(enc), dec))

    def joint_has_a_temperature(self):
        subclass(self.joint, forward=lambda stock, enc, dec: stock(enc, dec) / 2)

    changes = COMMON | {
        loss_has_a_hook: FUSED,
        loss_is_scaled: FUSED,
        loss_gets_sliced_logits: STORED,
        subclass_scales_the_loss: FUSED,
        hook_on_a_projection: FUSED,
        joint_mixes_frames: STORED,
        joint_has_a_temperature: TILED,
    }


SUBJECTS = {
    "TDT": functools.partial(Transformers, "ParakeetForTDT"),
    "RNN-T": functools.partial(Transformers, "ParakeetForRNNT"),
    "NeMo": functools.partial(NeMo, "rnnt", False),
    "NeMo TDT in sub-batches": functools.partial(NeMo, "tdt", True),
    "ESPnet ASR": functools.partial(ESPnet, "asr"),
    "ESPnet transducer": functools.partial(ESPnet, "transducer"),
}


def changed(name, changes, patch_after=None):
    """A subject with these changes, which is patched after so many of them."""
    torch.manual_seed(0)
    subject = SUBJECTS[name]()
    for i, change in enumerate([*changes, None]):
        if i == patch_after:
            gornnt.patch(subject.model)
        if change:
            change(subject)
    return subject


def fastest_route(name, changes):
    route = max((SUBJECTS[name].func.changes[change] for change in changes), default=FUSED)
    names = {change.__name__ for change in changes}
    # A tile is one more call, at which spectral norm would take one more step. And a joint with a forward of
    # its own runs its projections on each tile, where a hook would see them.
    repeats = "spectral_norm" in names or {"hook_on_a_projection", "joint_has_a_temperature"} <= names
    return STORED if route == TILED and repeats else route
