"""`program-0.1.pt2` was exported by release 0.1 from `EveryOperator`, by running this file."""

from pathlib import Path

import torch

import convolt

STORED = Path(__file__).with_name("program-0.1.pt2")
PACKED = "('forward', (2, 4, 4, 4), (1, 1), (1, 1), (0, 0), (0, 0), 'zeros,zeros', 1, False, False)"


class EveryOperator(torch.nn.Module):
    def forward(self, x, w, offset):
        operators, ones, none = torch.ops.convolt, (1, 1), (0, 0)
        y = convolt.conv(x, w, padding=((1, 0), (0, 2)), padding_mode="reflect", flip=True)
        grads = operators.deform_conv_backward(
            x, offset, w, None, x[..., 2:, 2:], ones, ones, none, none, [True, True, True, False]
        )
        return (
            y,
            convolt.conv_transpose(x, w, stride=2, output_padding=1),
            convolt.grad.conv_weight(x, w.shape, x, padding=1),
            convolt.conv(x, w, w[:, 0, 0, 0], padding=1, scale=0.5, residual=x, activation="silu"),
            convolt.fold(convolt.unfold(x, 3, stride=2), (6, 6), 3, stride=2, reduce="mean"),
            convolt.avg_pool(x, 3, 2, ((0, 1), (1, 0)), count_include_pad=False),
            *convolt.max_pool(x, 3, 2, ((0, 1), (1, 0)), return_indices=True),
            convolt.to_channels_last(x),
            convolt.deform_conv(x, offset, w),
            convolt.gaussian_blur(x, 3, 0.8, layout="NCHW"),
            *grads[:3],
            # Only the cache of `torch.compile` holds these two.
            operators._packed_convolution(x, w, None, PACKED, ""),
            *operators._quantize(x, None, w[:, 0, 0, 0], torch.int8),
        )


def inputs():
    return torch.randn(2, 4, 6, 6), torch.randn(4, 4, 3, 3), torch.randn(2, 18, 4, 4)


def test_the_stored_program_names_every_operator():
    nodes = torch.export.load(STORED).graph.nodes
    named = {node.target.name() for node in nodes if "convolt" in str(node.target)}
    registered = torch._C._dispatch_get_all_op_names()
    only_compiled = {"convolt::_layer", "convolt::_script"}  # no export holds them
    only_compiled |= {f"convolt::_causal_conv1d{end}" for end in ("", "_backward", "_update")}
    assert named == {name for name in registered if name.startswith("convolt::")} - only_compiled


def test_the_stored_program_gives_the_results_of_its_release():
    program, saved = torch.export.load(STORED), torch.load(STORED.with_name("results-0.1.pt"))
    found = program.module()(*saved["inputs"])
    torch.testing.assert_close(list(found), saved["results"], atol=1e-4, rtol=1e-4)
    assert [each.stride() for each in found] == [each.stride() for each in saved["results"]]


if __name__ == "__main__":
    given = inputs()
    exported = torch.export.export(EveryOperator(), given)
    for node in exported.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(exported, STORED)
    results = list(EveryOperator()(*given))
    torch.save({"inputs": given, "results": results}, STORED.with_name("results-0.1.pt"))
