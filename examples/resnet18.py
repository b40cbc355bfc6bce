"""Classify photos with a pretrained ResNet-18, then train it, on PyTorch and on convolt.

    pip install timm scikit-image scikit-learn
    python examples/resnet18.py

On a GPU, cuDNN is ruled out for convolt's copy of the model, so every convolution in it runs on
convolt's own kernels. Exits with status 1 if the two copies disagree.
"""

import argparse
import copy
import sys
from collections import Counter, defaultdict

import timm
import timm.data
import torch
from pretrained import argument_parser, load_model, photo_path, read_photo
from torch import Tensor, nn

import convolt

MODEL = "resnet18.a1_in1k"
PHOTOS = ["astronaut", "cat", "coffee", "motorcycle", "rocket", "flower", "pagoda"]
STEPS = 5
LEARNING_RATE = 0.002

# Both copies compute in float32, and differ in the order of their sums. Training magnifies that.
LOGIT_TOLERANCE = 1e-3
LOSS_TOLERANCE = 1e-2  # relative


def load_photos(model: nn.Module) -> tuple[list[str], Tensor]:
    """The photos' names, and the photos as one batch prepared for the model."""
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return PHOTOS, torch.stack([prepare(read_photo(photo_path(name))) for name in PHOTOS])


@torch.no_grad()
def classify(model: nn.Module, images: Tensor) -> Tensor:
    return model.eval()(images)


def train(model: nn.Module, images: Tensor) -> list[float]:
    """Teach the model to give each photo its place in the batch; return each step's loss."""
    labels = torch.arange(len(images), device=images.device)
    optimizer = torch.optim.SGD(model.train().parameters(), lr=LEARNING_RATE, momentum=0.9)
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def count_algorithms(model: nn.Module, images: Tensor) -> dict[str, Counter[str]]:
    """For each pass, how many layers each algorithm takes under the current options."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)

    def record(layer: nn.Conv2d, inputs: tuple[Tensor], y: Tensor) -> None:
        (x,), w = inputs, layer.weight
        calls = {
            "forward": (convolt.conv2d, x, w, layer.bias),
            "weight gradient": (convolt.grad.conv_weight, x, w.shape, y),
        }
        if x is not images:  # which need no gradient
            calls["input gradient"] = (convolt.grad.conv_input, x.shape, w, y)
        for name, call in calls.items():
            plan = convolt.plan(*call, layer.stride, layer.padding, layer.dilation, layer.groups)
            counts[name][plan.algorithm] += 1

    hooks = [m.register_forward_hook(record) for m in model.modules() if isinstance(m, nn.Conv2d)]
    classify(model, images)
    for hook in hooks:
        hook.remove()
    return counts


def compare_classes(names: list[str], expected: Tensor, actual: Tensor) -> bool:
    classes = timm.data.ImageNetInfo()

    def best(logits: Tensor) -> str:
        probability, index = logits.softmax(0).max(0)
        return f"{classes.index_to_description(int(index)).split(',')[0]} {probability:.1%}"

    print(f"\n{'photo':<12}{'PyTorch':<28}convolt")
    for name, theirs, ours in zip(names, expected, actual, strict=True):
        print(f"{name:<12}{best(theirs):<28}{best(ours)}")
    difference = (actual - expected).abs().max().item()
    print(f"Largest difference in a logit: {difference:.1e} (allowed: {LOGIT_TOLERANCE:.0e})")
    return torch.equal(actual.argmax(1), expected.argmax(1)) and difference <= LOGIT_TOLERANCE


def compare_losses(expected: list[float], actual: list[float]) -> bool:
    print(f"\n{'step':<12}{'PyTorch loss':<28}convolt loss")
    pairs = list(zip(expected, actual, strict=True))
    for step, (theirs, ours) in enumerate(pairs, start=1):
        print(f"{step:<12}{theirs:<28.5f}{ours:.5f}")
    return all(abs(ours - theirs) <= LOSS_TOLERANCE * theirs for theirs, ours in pairs)


def parse_arguments() -> argparse.Namespace:
    parser = argument_parser(__doc__, MODEL)
    parser.add_argument(
        "--channels-last", action="store_true", help="keep convolt's copy channels-last"
    )
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    torch.backends.cudnn.allow_tf32 = False  # its rounding would hide a small fault

    original = load_model(MODEL, arguments.weights).to(device)
    accelerated = convolt.accelerate(copy.deepcopy(original), channels_last=arguments.channels_last)
    names, images = load_photos(original)
    images = images.to(device)

    if on_gpu:
        print(f"{MODEL} on {torch.cuda.get_device_name()}, with convolt's kernels only")
    else:
        print(f"{MODEL} on the CPU, where convolt hands convolutions to torch (`vendor`)")

    with convolt.options(vendor=not on_gpu):
        for name, count in count_algorithms(accelerated, images).items():
            print(f"  {name}: " + ", ".join(f"{n} layers on {a}" for a, n in count.most_common()))
        same_classes = compare_classes(
            names, classify(original, images), classify(accelerated, images)
        )
        same_losses = compare_losses(train(original, images), train(accelerated, images))

    print(f"\nClasses: {'match' if same_classes else 'MISMATCH'}")
    print(f"Losses: {'match' if same_losses else 'MISMATCH'}")
    return 0 if same_classes and same_losses else 1


if __name__ == "__main__":
    sys.exit(main())
