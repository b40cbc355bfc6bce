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
from typing import NamedTuple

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

# Both copies compute in float32, and differ in the order of their sums. That is enough to flip a
# few ReLUs, which shows in the gradient.
LOGIT_TOLERANCE = 1e-3
LOSS_TOLERANCE, GRADIENT_TOLERANCE = 1e-4, 3e-2  # relative


class Step(NamedTuple):
    their_loss: float
    our_loss: float
    gradient_error: float  # the norm of the difference, over that of PyTorch's gradient


def load_photos(model: nn.Module) -> tuple[list[str], Tensor]:
    """The photos' names, and the photos as one batch prepared for the model."""
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return PHOTOS, torch.stack([prepare(read_photo(photo_path(name))) for name in PHOTOS])


@torch.no_grad()
def classify(model: nn.Module, images: Tensor) -> Tensor:
    return model.eval()(images)


def loss_and_gradient(model: nn.Module, images: Tensor) -> tuple[float, Tensor]:
    """For the task of giving each photo its place in the batch."""
    labels = torch.arange(len(images), device=images.device)
    model.train().zero_grad()
    loss = nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    return loss.item(), torch.cat([each.grad.flatten() for each in model.parameters()])


def train(original: nn.Module, accelerated: nn.Module, images: Tensor) -> list[Step]:
    """Train convolt's copy. PyTorch repeats each step from the same weights.

    Two separate runs would drift apart within five steps, even both on PyTorch.
    """
    optimizer = torch.optim.SGD(accelerated.parameters(), lr=LEARNING_RATE, momentum=0.9)
    steps = []
    for _ in range(STEPS):
        original.load_state_dict(accelerated.state_dict())
        their_loss, theirs = loss_and_gradient(original, images)
        our_loss, ours = loss_and_gradient(accelerated, images)
        steps.append(Step(their_loss, our_loss, (torch.dist(ours, theirs) / theirs.norm()).item()))
        optimizer.step()
    return steps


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


def compare_steps(steps: list[Step]) -> bool:
    print(f"\n{'step':<12}{'PyTorch loss':<16}{'convolt loss':<16}difference in the gradient")
    for number, (theirs, ours, error) in enumerate(steps, start=1):
        print(f"{number:<12}{theirs:<16.5f}{ours:<16.5f}{error:.1e}")
    return all(
        abs(ours - theirs) <= LOSS_TOLERANCE * theirs and error <= GRADIENT_TOLERANCE
        for theirs, ours, error in steps
    )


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
        same_steps = compare_steps(train(original, accelerated, images))

    print(f"\nClasses: {'match' if same_classes else 'MISMATCH'}")
    print(f"Training: {'match' if same_steps else 'MISMATCH'}")
    return 0 if same_classes and same_steps else 1


if __name__ == "__main__":
    sys.exit(main())
