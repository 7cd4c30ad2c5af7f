import dataclasses

import jax
import numpy as np

from checkers import CHECKERS, checker, context, method
from pe_research.encodings.extension.gali import interpolated_prefix
from pe_research.encodings.extension.ms_poe import head_order
from pe_research.encodings.extension.scales import log_length_scale


def extended(name, s, **options):
    return method("rope", layout="half", base=s.get("base", 1e4)) + method(name, **options)


def decoder_context(s, k, queries=None, positions=None):
    """Of a decoder that has read `train_length` tokens in training, and reads `length` now."""
    ctx = context(k, True, queries, positions)
    dims = dataclasses.replace(ctx.dims, train_tokens=s.get("train_length", 1) + 1)
    return ctx.replace(dims=dims, length=s.get("length", len(k)) + 1)


def logits(encoding, q, k, ctx):
    """One program compiles faster than its operations do one by one."""
    return np.asarray(jax.jit(lambda: encoding.dot({}, *encoding.qkv({}, q, k, k, ctx)[:2], ctx))())


def past(q, k):
    return np.tri(len(q), len(k), len(k) - len(q), bool)


def rescaling(name, *keys):
    def check(s, a):
        return rescaled(extended(name, s, **{key: s[key] for key in keys}), s, a)

    CHECKERS[name] = check


def rescaled(encoding, s, a):
    q, k, extension = np.asarray(a["q"])[:, None], np.asarray(a["k"])[:, None], encoding.parts[-1]
    ctx = decoder_context(s, k, positions=a["positions"])
    return {
        "inv_freq": extension.frequencies({}, ctx),
        "amplitude": extension.amplitude(ctx.dims),
        "query_scale": log_length_scale(ctx),
        "logits": logits(encoding, q, k, ctx)[0],
    }


rescaling("linear", "factor")
rescaling("ntk", "factor")
rescaling("dynamic_ntk", "factor")
rescaling("yarn", "factor", "beta_fast", "beta_slow")
rescaling("llama3", "factor", "low_freq_factor", "high_freq_factor")


@checker
def abf(s, a):
    return rescaled(extended("abf", s, base=s["new_base"]), s, a)


@checker
def entropy_abf(s, a):
    return rescaled(extended("entropy_abf", s, base=s["new_base"]), s, a)


@checker
def giraffe(s, a):
    encoding = extended("giraffe", s, power=s["power"], truncate=s["truncate_length"] > 0)
    return rescaled(encoding, {"train_length": s["truncate_length"]}, a)


def near_and_far(encoding, s, a):
    q, k, extension = np.asarray(a["q"])[:, None], np.asarray(a["k"])[:, None], encoding.parts[-1]
    ctx = decoder_context(s, k)
    near, (far_query, far_key) = jax.device_get(
        jax.jit(lambda: (ctx.distance[..., 0], extension.remapped(ctx)))()
    )
    distance = np.where(near < extension.near(ctx.dims), near, far_query - far_key.T)
    return {
        "distance": np.where(past(q, k), distance, np.nan),
        "logits": np.where(past(q, k), logits(encoding, q, k, ctx)[0], np.nan),
    }


@checker
def self_extend(s, a):
    return near_and_far(extended("self_extend", s, group=s["group"], window=s["window"]), s, a)


@checker
def string(s, a):
    options = {key: s[key] for key in ("shift", "local", "amplitude")}
    return near_and_far(extended("string", s, **options), s, a)


@checker
def rerope(s, a):
    return near_and_far(extended("rerope", s, window=s["window"], leak=s["leak"]), s, a)


@checker
def gali(s, a):
    """The queries are the last of one chunk that starts at the training length."""
    length, trained = s["length"], s["train_length"]
    encoding = extended("gali", s, window=s["window"], chunk=length, noise=False)
    q, k = np.asarray(a["q"])[:, None], np.asarray(a["k"])[:, None]
    ctx, index = decoder_context(s, k, len(q)), np.arange(length)
    end = max(length, trained)
    group, prefix = map(int, interpolated_prefix(end, trained, s["window"]))
    return {
        "ids": np.where(index < prefix, index / group, index - end + trained),
        "logits": np.where(past(q, k), logits(encoding, q, k, ctx)[0], np.nan),
    }


@checker
def ms_poe(s, a):
    encoding = extended("ms_poe", s, ratio_min=s["ratio_min"], ratio_max=s["ratio_max"])
    q, k = a["q_last"][None], a["k"].swapaxes(0, 1)
    ctx = decoder_context(s, k, 1)
    return {
        "ratio_index": jax.jit(head_order)(logits(method("none"), q, k, ctx), ctx.visible)[:, 0],
        "logits": logits(encoding, q, k, ctx)[:, 0],
    }
