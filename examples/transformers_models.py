"""Check that Transformers' ResNet-50, Whisper and wav2vec2 give the same outputs on convolt.

    pip install transformers
    python examples/transformers_models.py

Each model runs on seeded inputs in float32, on the GPU if there is one: first as it is, then
accelerated in three ways. Exits with status 1 if an output differs by more than rounding.
"""

import argparse
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

import convolt

BATCH = 2
TOLERANCE = 1e-3  # of an output's largest value; sums run in another order


class ModelCase(NamedTuple):
    checkpoint: str
    model_class: Any
    settings: dict[str, Any]  # in which the checkpoint's sizes differ from the class's defaults
    inputs: Callable[[], dict[str, Tensor]]
    outputs: tuple[str, ...] = ("logits",)


CASES = {
    "resnet-50": ModelCase(
        "microsoft/resnet-50",
        transformers.ResNetForImageClassification,
        {"num_labels": 1000},
        lambda: {"pixel_values": torch.randn(BATCH, 3, 224, 224)},
    ),
    "whisper": ModelCase(
        "openai/whisper-tiny",
        transformers.WhisperForConditionalGeneration,
        {},
        lambda: {
            "input_features": torch.rand(BATCH, 80, 3000) * 2 - 1,  # 30 s of log-mel frames
            "decoder_input_ids": torch.randint(50000, (BATCH, 8)),
        },
        ("logits", "encoder_last_hidden_state"),  # an untrained decoder hardly heeds its encoder
    ),
    "wav2vec2": ModelCase(
        "facebook/wav2vec2-base-960h",
        transformers.Wav2Vec2ForCTC,
        {},
        lambda: {"input_values": torch.randn(BATCH, 32000)},  # 2 s at 16 kHz
    ),
}

# The arguments of `accelerate`, and of `options`.
WAYS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "with fuse=False": ({"fuse": False}, {}),
    "with channels_last": ({"channels_last": True}, {}),
    "with vendor=False": ({}, {"vendor": False}),
}


def random_model(case: ModelCase, device: torch.device) -> nn.Module:
    with device:
        model = case.model_class(case.model_class.config_class(**case.settings))
    # New biases are zero and new norms change nothing, which would hide a fault in either.
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.weight.uniform_(0.5, 1)
            layer.running_var.uniform_(0.5, 2)
            layer.running_mean.normal_(std=0.1)
        if isinstance(layer, nn.BatchNorm2d | nn.Conv1d) and layer.bias is not None:
            layer.bias.normal_(std=0.1)
    return model


def relative_difference(actual: Tensor, expected: Tensor) -> Tensor:
    return (actual - expected).abs().max() / expected.abs().max()


@torch.no_grad()
def compare(case: ModelCase, random_weights: bool, device: torch.device) -> bool:
    torch.manual_seed(0)
    inputs = {name: tensor.to(device) for name, tensor in case.inputs().items()}
    if random_weights:
        model = random_model(case, device)
    else:
        model = case.model_class.from_pretrained(case.checkpoint, use_kernels=False)
    model.to(device, torch.float32).eval()
    expected = model(**inputs)

    found = convolt.report(convolt.accelerate(model))
    print(f"\n{case.checkpoint}: {len(found.taken)} layers taken, {len(found.left)} left")
    for name, reason in found.left.items():
        print(f"  left {name} ({reason})")

    matches = []
    for way, (arguments, options) in WAYS.items():
        with convolt.options(**options):
            actual = convolt.accelerate(model, **arguments)(**inputs)
        differences = [relative_difference(actual[name], expected[name]) for name in case.outputs]
        difference = torch.stack(differences).max().item()  # which keeps a NaN
        matches.append(difference <= TOLERANCE)
        print(f"  {way:<30}{difference:.1e}  {'match' if matches[-1] else 'MISMATCH'}")
    return all(matches)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--random-weights",
        action="store_true",
        help="use seeded random weights instead of downloading the pretrained ones",
    )
    parser.add_argument("--model", choices=CASES, help="check only this one")
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    torch.backends.cudnn.allow_tf32 = False  # its rounding would hide a small fault
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    weights = "Seeded random" if arguments.random_weights else "Pretrained"
    print(f"{weights} weights on {torch.cuda.get_device_name() if on_gpu else 'the CPU'}")
    print(f"Largest difference from PyTorch, over the largest output (allowed: {TOLERANCE:.0e})")
    names = [arguments.model] if arguments.model else CASES
    matches = [compare(CASES[name], arguments.random_weights, device) for name in names]
    return 0 if all(matches) else 1


if __name__ == "__main__":
    sys.exit(main())
