"""Decoding one token at a time, and measuring its speed and memory."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import llama
import numpy as np
from tqdm import tqdm

import jaxcast

#: A prompt is read in pieces of this many tokens, so that any length compiles once.
PIECE = 64


def cache_length(token_count: int) -> int:
    """Leaves room for the padding of a prompt's last piece."""
    return -(-token_count // PIECE) * PIECE


class Decoder:
    """A model that is compiled to give the likeliest next token. Any weight may be `Quantized`.

    `arranged` turns the parameters, as they lie in memory, into those that llama.py takes. A
    `recipe` rounds the activations that meet a `Quantized`.
    """

    def __init__(
        self,
        config: llama.Config,
        params: llama.Params,
        length: int,
        arranged: Callable[[llama.Params], llama.Params] = lambda params: params,
        recipe: Any = None,
    ) -> None:
        def step(params: llama.Params, cache: llama.Cache, token: Any, position: Any) -> Any:
            params = arranged(params)
            vectors, cache = llama.read(config, params, token[None], cache, position)
            scores = llama.logits(params, vectors)[0]
            return jnp.where(jnp.isfinite(scores.max()), scores.argmax(), -1), cache

        def fill(params: llama.Params, cache: llama.Cache, tokens: Any, start: Any) -> Any:
            return llama.read(config, arranged(params), tokens, cache, start)[1]

        # These two lines are all that it takes to run the model on quantized weights.
        step = jax.jit(jaxcast.dequantizing(step, recipe=recipe), donate_argnums=1)
        self._fill = jax.jit(jaxcast.dequantizing(fill, recipe=recipe), donate_argnums=1)

        self._params, self._cache = jax.device_put(params), llama.empty_cache(config, length)
        self._step = step.lower(self._params, self._cache, np.int32(0), np.int32(0)).compile()
        self._length = length

    @property
    def nbytes(self) -> int:
        """The memory that a step needs: the weights, the cache and the temporaries."""
        memory = self._step.memory_analysis()
        return memory.argument_size_in_bytes + memory.temp_size_in_bytes

    def next_token(self, token: int, position: int) -> int:
        arguments = self._params, self._cache, np.int32(token), np.int32(position)
        best, self._cache = self._step(*arguments)
        if int(best) < 0:
            raise ValueError("The model gives NaN or infinity, so its weights are damaged.")
        return int(best)

    def continuation(self, prompt: np.ndarray, count: int) -> Iterator[int]:
        """The `count` tokens that follow. All of them and the prompt must fit in the cache."""
        starts = range(0, len(prompt) - 1, PIECE)
        for start in tqdm(starts, "Reading the prompt", unit="piece", leave=False):
            # No token sees the padding, since each overwrites its own place in the cache first.
            piece = np.resize(prompt[start : start + PIECE], PIECE)
            self._cache = jax.block_until_ready(self._fill(self._params, self._cache, piece, start))
        token = prompt[-1]
        for position in range(len(prompt) - 1, len(prompt) - 1 + count):
            token = self.next_token(token, position)
            yield token

    def tokens_a_second(self, count: int = 32) -> float:
        """From the median of some steps. Each attends to the whole cache, wherever it stands."""
        token, seconds = 0, []
        for position in range(min(count, self._length)):
            start = time.perf_counter()
            token = self.next_token(token, position)
            seconds.append(time.perf_counter() - start)
        return 1 / float(np.median(seconds))


def _transposed(params: llama.Params) -> llama.Params:
    return jax.tree.map(lambda x: x.T, params)


def float32_decoders(config: llama.Config, params: llama.Params, length: int) -> Iterator[Decoder]:
    """The dense model, with its matrices as [out, in] and then as [in, out].

    Which is faster depends on the version of XLA. The layers must be unrolled: on a CPU, `scan`
    would copy each dense weight out of its stack.
    """
    yield Decoder(config, params, length)
    in_out = jax.tree.map(np.ascontiguousarray, _transposed(params))
    yield Decoder(config, in_out, length, arranged=_transposed)
