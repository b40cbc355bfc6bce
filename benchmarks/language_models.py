"""Time Transformers' language models with short convolutions, before and after `accelerate`.

    pip install transformers
    python benchmarks/language_models.py

The models have seeded random weights, the width of a released one and a few of its layers. Training
is under autocast, and the rest in bfloat16. Exits with status 1 unless every convolution ran on
convolt's kernels, and the logits are as close to the float32 model's as PyTorch's are.
"""

import argparse
import copy
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import convolt
from convolt.tools.bench.rounds import Race, run_races

GPU, BF16 = torch.device("cuda", 0), torch.bfloat16
VOCABULARY, NEW_TOKENS = 8192, 8
ALLOWANCE = 1.25  # of our error over PyTorch's
# The batch and the tokens of each use.
USES = {"training": (4, 1024), "prefill": (4, 1024), "generate": (8, 16)}

MODELS: dict[str, dict[str, Any]] = {
    "Mamba2": {"hidden_size": 1024, "num_heads": 32, "n_groups": 1, "chunk_size": 64},  # 370M
    "Qwen3Next": {"num_experts": 8, "num_experts_per_tok": 2},  # 80B, with fewer experts
    "Lfm2": {"hidden_size": 2048, "full_attn_idxs": [2]},  # 1.2B
}


def build(name: str) -> nn.Module:
    torch.manual_seed(0)
    factory = getattr(transformers, f"{name}ForCausalLM")
    config = factory.config_class(vocab_size=VOCABULARY, num_hidden_layers=4, **MODELS[name])
    with GPU:
        return factory(config)


def step_of(model: Any, use: str, tokens: Tensor) -> Callable[[], Tensor]:
    """A call that waits for the GPU, and gives logits."""

    def train() -> Tensor:
        with torch.autocast("cuda", BF16):
            output = model(tokens, labels=tokens, use_cache=False)
        output.loss.backward()
        model.zero_grad()
        return output.logits.detach()

    def generate() -> Tensor:
        # Every side is fed the same tokens, or one rounding could part their ways for good.
        forced = transformers.LogitsProcessorList(
            [lambda _, scores: -scores.new_ones(VOCABULARY).cumsum(0).expand_as(scores)]
        )
        output = model.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=NEW_TOKENS,
            do_sample=False,
            eos_token_id=None,
            pad_token_id=1,
            logits_processor=forced,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return torch.stack(output.logits)

    run = {"training": train, "prefill": lambda: model(tokens).logits, "generate": generate}[use]

    def step() -> Tensor:
        with torch.set_grad_enabled(use == "training"):
            logits = run()
        torch.cuda.synchronize()
        return logits

    model.train(use == "training")
    return step


def convolutions(step: Callable[[], object]) -> tuple[int, int]:
    """The forward ones of a step that run on our causal kernels, and on torch."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        step()
    names = [event.name for event in trace.events()]
    ours = names.count("convolt.causal_conv1d") + names.count("convolt.causal_conv1d_update")
    return ours, names.count("aten::convolution")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--budget-ms", type=int, default=4000, help="for each side of a timing")
    budget_ms, rows = parser.parse_args().budget_ms, []
    transformers.logging.set_verbosity_error()
    warnings.filterwarnings("error", "convolt could not")  # or torch would stand in for a kernel
    for name in MODELS:
        model = build(name)
        for use, shape in USES.items():
            tokens = torch.randint(2, VOCABULARY, shape, device=GPU)
            exact_use = "prefill" if use == "training" else use
            exact = step_of(model, exact_use, tokens)()
            stored = torch.float32 if use == "training" else BF16
            orders = ("first",) if use == "generate" else ("first", "last")  # one token has both
            sides = [copy.deepcopy(model).to(stored) for _ in range(1 + len(orders))]
            for order, side in zip(orders, sides[1:], strict=True):
                convolt.accelerate(side, channels_last=order == "last")
            theirs, *ours = map(partial(step_of, use=use, tokens=tokens), sides)
            their_error = torch.dist(theirs().float(), exact)
            for order, step in zip(orders, ours, strict=True):
                ratio = float(torch.dist(step().float(), exact) / their_error)
                run_races([race := Race(step, theirs)], budget_ms)
                times = race.our_us, race.their_us, race.error
                rows.append((name, use, order, step, ratio, times))

    has_failed = False
    for name, use, order, step, ratio, (our_us, their_us, doubt) in rows:
        on_ours, on_torch = convolutions(step)  # last, since the profiler slows later launches
        has_failed |= bool(on_torch or not on_ours or not ratio <= ALLOWANCE)
        print(
            f"{name:<10}{use:<9}{order:<6}{their_us / 1e3:7.1f} to {our_us / 1e3:6.1f} ms, "
            f"speed-up {their_us / our_us:.3f} ± {doubt:.3f}, error {ratio:.2f} of PyTorch's; "
            f"{on_ours} convolutions on convolt and {on_torch} on torch"
        )
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
