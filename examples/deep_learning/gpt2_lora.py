"""distilgpt2 with LoRA, on the text of Python's reference manual: IVON against AdamW.

To suit two cores, a step has four passages of 48 tokens.
"""

import os

os.environ["KERAS_BACKEND"] = "jax"

from pydoc_data.topics import topics

import _plain
import jax
import keras
import keras_hub
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
from tokenizers import Tokenizer

import numpyro_bnn as bnn

NAME, TOKENS, BATCH, HELD_OUT = "distilbert/distilgpt2", 48, 4, 48


def load():
    """Passages with their next tokens. The validation passages come from other paragraphs."""
    paragraphs = sorted(
        {" ".join(x.split()) for text in topics.values() for x in text.split("\n\n")}
    )
    np.random.default_rng(0).shuffle(paragraphs)
    ids = np.array(Tokenizer.from_pretrained(NAME).encode("\n".join(paragraphs)).ids, np.int32)
    passages = ids[: len(ids) - len(ids) % (TOKENS + 1)].reshape(-1, TOKENS + 1)
    held, kept = np.split(passages, [HELD_OUT])
    return (kept[:, :-1], kept[:, 1:]), (held[:, :-1], held[:, 1:])


def network():
    keras.utils.set_random_seed(0)
    backbone = keras_hub.models.Backbone.from_preset(f"hf://{NAME}", dropout=0.0)
    backbone.enable_lora(rank=2)
    tokens = keras.Input((TOKENS,), dtype="int32")
    states = backbone({"token_ids": tokens, "padding_mask": keras.ops.ones_like(tokens)})
    return keras.Model(tokens, backbone.token_embedding(states, reverse=True))


def main():
    options = _plain.parse(__doc__, steps=150, rate=3e-3, temperature=0.01)
    (train, (x_held, y_held)), net, key = load(), network(), jax.random.key(0)
    params, frozen = (
        [x.value for x in xs] for xs in (net.trainable_variables, net.non_trainable_variables)
    )

    def loss(params, frozen, key, x, y):
        return _plain.cross_entropy(net.stateless_call(params, frozen, x)[0], y), None

    def model(x, y=None):
        prior = bnn.nn.priors.Gaussian(loc="init")
        logits = bnn.nn.keras_module("net", net, prior=prior)(x)
        with numpyro.plate("data", len(x)):
            numpyro.sample("y", dist.Categorical(logits=logits).to_event(1), obs=y)

    held_loss = jax.jit(lambda params, frozen: loss(params, frozen, key, x_held, y_held)[0])
    optimizer = optax.adamw(_plain.schedule(options.rate, options.steps))

    def by_adamw(steps):
        return _plain.train(loss, params, frozen, optimizer, train, steps, BATCH)[0]

    def by_ivon(steps):
        method, temperature = bnn.methods.ivon(num_steps=steps), options.temperature
        return bnn.fit(model, key, *train, method=method, batch_size=BATCH, temperature=temperature)

    def with_times(fit):
        """The result and its seconds. Two more runs of unequal length time one step."""
        result, first = _plain.timed(lambda: fit(options.steps))
        short, long = (_plain.timed(lambda n=n: fit(n))[1] for n in (10, 70))
        return result, {"seconds": first, "seconds a step": (long - short) / 60}

    (trained, adamw_times), (posterior, ivon_times) = map(with_times, (by_adamw, by_ivon))
    prediction = posterior.predict(key, x_held, num_samples=4)
    losses = {
        "pretrained": float(held_loss(params, frozen)),
        "AdamW": float(held_loss(trained, frozen)),
        "IVON": bnn.diagnostics.nll(prediction, y_held),
    }
    _plain.report("validation loss", losses)
    _plain.report("AdamW", adamw_times)
    _plain.report("IVON", ivon_times)
    figure, ax = plt.subplots(figsize=(6, 2.5), layout="constrained")
    ax.bar_label(ax.barh(list(losses), list(losses.values())), fmt="%.3f", padding=3)
    ax.set(xlabel="validation loss, nats a token", xmargin=0.15)
    figure.savefig(options.output / "gpt2_lora.png", dpi=100)


if __name__ == "__main__":
    main()
