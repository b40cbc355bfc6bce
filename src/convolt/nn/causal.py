"""Causal convolution layers, which take a clip whole or as a stream of chunks.

A stream's state holds the frames from the start of the next window on. Where the stride exceeds the
kernel's span, a window counts as one stride long and ignores its first frames. So the state's
length alone says where in the stride the stream stands.
"""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.overrides import handle_torch_function

from convolt.causal.api import causal_conv1d_fn
from convolt.causal.checks import check_indices
from convolt.causal.torch_ops import Packing, taps_of
from convolt.compat import private
from convolt.convolution.api import conv
from convolt.core import arguments
from convolt.core.arguments import Padding, PaddingMode, PerAxis, check_alike, check_device
from convolt.core.dispatch import any_subclass, autocast, autocast_dtype
from convolt.core.views import lies_last
from convolt.memory_order.api import in_order, reorder
from convolt.nn.calls import (
    Call,
    convolve_batch,
    convolve_in_order,
    result_is_channels_last,
    wants_channels_last,
)
from convolt.nn.conv import CALL, Conv1d, Conv3d, _Conv
from convolt.nn.guards import read_call


class _Stream:
    """Carries a state through a call of the layer, whose hooks then see only frames."""

    def __init__(self, state: Tensor | None) -> None:
        self.state = state  # which stays, since checkpointing repeats the call
        self.next_state: Tensor | None = None
        self.has_run = False


class _CausalConv(_Conv):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: Padding = "causal",
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: PaddingMode = "zeros",
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        window = (kernel_size, stride, "causal", dilation)
        super().__init__(
            in_channels, out_channels, *window, groups, bias, padding_mode, device, dtype
        )
        if not arguments.depends_on_size(padding):
            before, after = arguments.fixed_padding(padding, self._rank)
            self.padding = ((self._span()[0] - 1, 0), *zip(before[1:], after[1:], strict=True))

    def forward(
        self, input: Tensor, seq_idx: Tensor | None = None, *, _stream: _Stream | None = None
    ) -> Tensor:
        """In 1-D, `seq_idx` packs several sequences into each row, as in `causal_conv1d_fn`."""
        if seq_idx is not None:
            call = self._layer_call(input, self.weight, self.bias)
            return _packed(seq_idx, self._rank, wants_channels_last(self), *call)
        if not isinstance(_stream, _Stream):
            return self._conv_forward(input, self.weight, self.bias)
        output, _stream.next_state = self._checked_step(input, _stream.state)
        _stream.has_run = True
        return output

    def step(self, input: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Convolve a stream's next chunk. The results of all chunks, joined, are `forward`'s.

        Args:
            input: Any number of frames, with or without a batch axis.
            state: What the previous step returned, or None to start a stream. It is not modified.
                It may be float32 beside 16-bit input, and the next one then is too.

        Returns:
            A frame for each window that the chunk completes, and the next state: a copy of the
            frames that later windows need, or None until the stream has had a frame.
        """
        # Hooks may compute or load the weights. Any other `forward` may itself be the caller.
        if private.is_hooked(self) and self._leads_to_own_forward():
            stream = _Stream(state)
            output = self(input, _stream=stream)
            if stream.has_run:  # or a wrapper has dropped the keyword
                return output, stream.next_state
        return self._checked_step(input, state)

    def _leads_to_own_forward(self) -> bool:
        """Whether a call runs it, bare or within wrappers that pass keywords on, as hooks do."""
        forward = self.__dict__.get("forward")
        if forward is None:
            return type(self).forward is _CausalConv.forward
        parameters = inspect.signature(forward, follow_wrapped=False).parameters.values()
        takes_keywords = any(each.kind is each.VAR_KEYWORD for each in parameters)
        inner = inspect.unwrap(forward)
        is_own = getattr(inner, "__func__", None) is _CausalConv.forward
        return is_own and (takes_keywords or inner is forward)

    def _checked_step(self, input: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        modes = arguments.padding_modes(self.padding_mode, self._rank)
        self._check_step(input, state, modes[0])
        if state is not None and state.dtype != input.dtype:
            output, later = self._checked_step(input, state.to(input.dtype))
            return output, None if later is None else later.to(state.dtype)
        if input.dim() == self._rank + 2:
            return self._step(input, state, modes)
        output, state = self._step(input[None], None if state is None else state[None], modes)
        return output[0], None if state is None else state[0]

    def _step(
        self, input: Tensor, state: Tensor | None, modes: tuple[str, ...]
    ) -> tuple[Tensor, Tensor | None]:
        size, span, stride = input.shape[2:], self._span(), self.stride
        before, after = arguments.padding_widths(self.padding, size, span, stride)
        window = max(span[0], stride[0])
        held = window - 1 if state is None else state.shape[2]
        windows = (held + size[0] - window) // stride[0] + 1
        channels_last = lies_last(input)

        if windows == 0:
            others = [
                max((size[a] + before[a] + after[a] - span[a]) // stride[a] + 1, 0)
                for a in range(1, self._rank)
            ]
            shape = (input.shape[0], self.out_channels, 0, *others)
            output = input.new_empty(shape, dtype=autocast_dtype(input))
        else:
            frames, history = input, None
            if state is not None:
                ignored = window - span[0]
                if held > ignored:
                    history = state[:, :, ignored:] if ignored else state
                elif held < ignored:
                    frames = input[:, :, ignored - held :]
                before, modes = (max(held - ignored, 0), *before[1:]), ("zeros", *modes[1:])
            weight, bias = self.weight, self.bias
            if history is not None and any_subclass(frames, weight, bias):  # torch has no history
                frames, history, before = torch.cat([history, frames], 2), None, (0, *before[1:])
            padding = tuple(zip(before, after, strict=True))
            settings = (stride, padding, self.dilation, self.groups, modes)
            call = Call(frames, weight, bias, *settings)
            as_forward = call._replace(padding_mode=self.padding_mode)
            order = result_is_channels_last(self, as_forward, channels_last)
            output = convolve_batch(self, call, order, history=history)

        if state is None and size[0] == 0:  # there is no first frame to repeat yet
            return output, None
        needed = held + size[0] - windows * stride[0]
        return output, _last_frames(input, state, needed, modes[0], channels_last)

    def _check_step(self, input: Tensor, state: Tensor | None, time_mode: str) -> None:
        if time_mode not in ("zeros", "replicate"):
            raise ValueError(
                f"padding_mode={self.padding_mode!r} pads time with frames that a stream has not "
                "had yet; use 'zeros' or 'replicate' on the first axis, or pass the whole clip "
                "to forward."
            )
        _check_input(input, self._rank, self.in_channels)
        if state is None:
            return
        if not isinstance(state, Tensor):
            raise TypeError(f"state is a {type(state).__name__}; pass a torch.Tensor.")
        shape, time = input.shape, input.dim() - self._rank
        is_wider = state.dtype is torch.float32 and input.dtype in (torch.float16, torch.bfloat16)
        (check_device if is_wider else check_alike)("state", state, "input", input)
        window = max(self._span()[0], self.stride[0])
        least, most = window - self.stride[0], window - 1
        if not (
            state.dim() == len(shape)
            and state.shape[:time] == shape[:time]
            and state.shape[time + 1 :] == shape[time + 1 :]
            and least <= state.shape[time] <= most
        ):
            frames = f"{most}" if least == most else f"{least} to {most}"
            raise ValueError(
                f"state has shape {tuple(state.shape)}, but this layer keeps {frames} frames like "
                f"those of the input, of shape {tuple(shape)}; pass the state from its previous "
                "step, or None to start a new stream."
            )


def _packed(seq_idx: Any, rank: int, channels_last: bool, *layers: Any) -> Tensor:
    """The rest is a layer's `Call`. To `torch.fx`, any call may be packed, so this is one node."""
    if isinstance(seq_idx, Proxy):
        return handle_torch_function(_packed, (seq_idx,), seq_idx, rank, channels_last, *layers)
    input, weight, bias, stride, _, dilation, groups, mode = layers
    if seq_idx is None:
        return convolve_in_order(rank, False, channels_last, *layers[:-1], padding_mode=mode)
    if (rank, tuple(stride), arguments.padding_modes(mode, rank)) != (1, (1,), ("zeros",)):
        raise ValueError(
            f"seq_idx needs a 1-D layer with stride 1 and padding by zeros, but this {rank}-D one "
            f"has stride={stride} and padding_mode={mode!r}; pass each sequence on its own."
        )
    _check_input(input, rank, weight.shape[1] * groups)
    check_indices("seq_idx", seq_idx, input, (*input.shape[:-2], input.shape[-1]))
    if input.dim() == 2:
        return _packed(seq_idx[None], rank, False, input[None], *layers[1:])[0]
    if weight.shape[:2] == (groups, 1) and dilation[0] == 1:
        output = causal_conv1d_fn(autocast(input), weight[:, 0], bias, seq_idx)
    else:  # a pointwise layer over what each tap reads
        packing = Packing.of(input.shape[2], seq_idx, None)
        taps = torch.stack([*taps_of(input, packing, weight.shape[2], dilation[0])], 2)
        output = conv(taps.flatten(1, 2), weight.flatten(1)[..., None], bias, groups=groups)
        output = output.where((seq_idx >= 0)[:, None], 0)
    return in_order(output, channels_last)


def _check_input(input: Tensor, rank: int, channels: int) -> None:
    if not isinstance(input, Tensor):
        raise TypeError(f"input is a {type(input).__name__}; pass a torch.Tensor.")
    if input.dim() - rank not in (1, 2) or input.shape[-rank - 1] != channels:
        raise ValueError(
            f"input has shape {tuple(input.shape)}; pass {channels} channels and then {rank} "
            f"spatial {'axis' if rank == 1 else 'axes'}, with or without a batch axis."
        )


def _last_frames(
    input: Tensor, state: Tensor | None, count: int, time_mode: str, channels_last: bool
) -> Tensor:
    """A copy of the stream's last frames, which may reach back into the state or the padding."""
    earlier = count - input.shape[2]
    if earlier <= 0:
        return reorder(input[:, :, -earlier:], channels_last)
    if state is not None:
        parts = [state[:, :, -earlier:], input]
    else:
        edge = input[:, :, :1] if time_mode == "replicate" else torch.zeros_like(input[:, :, :1])
        parts = [edge.expand(-1, -1, earlier, *edge.shape[3:]), input]
    if channels_last:  # `cat` knows this order only in some ranks, and only if all parts have it
        return torch.cat([part.movedim(1, -1) for part in parts], 1).contiguous().movedim(-1, 1)
    return torch.cat(parts, 2).contiguous()


class CausalConv1d(_CausalConv, Conv1d):
    """`Conv1d` that sees no later frame, whatever `padding` is, and can `step` through a stream."""


class CausalConv3d(_CausalConv, Conv3d):
    """`Conv3d` that sees no later frame, and can `step` through a stream.

    Time is the first spatial axis. An explicit `padding` applies to the other two.
    """


for _cls in (CausalConv1d, CausalConv3d):
    setattr(_cls, CALL, read_call(_cls, private.CONV_FORWARD))
