"""Names in torch's profiler, which would not see the calls that skip its dispatcher."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

# A range with a name and inputs. Unlike `record_function`, it costs next to nothing unobserved.
profiled: Callable[[str, Sequence[Tensor | None]], AbstractContextManager[object]]
profiled = torch._C._profiler._RecordFunctionFast  # type: ignore[assignment]
