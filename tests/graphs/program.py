"""A random graph: the text of a PyTorch module, the calls to make to it, and how to compile it."""

import inspect
import re
from dataclasses import dataclass, replace
from enum import Enum

import pumice as pu
import torch

BREAK = "torch._dynamo.graph_break()"


def data(seed, shape, dtype, layout="dense"):
    """Small integers, or for a float type small quarters, so that much arithmetic on them is exact."""
    generator = torch.Generator().manual_seed(seed)
    order = list(range(len(shape)))
    if layout == "reversed":
        order.reverse()
    elif layout == "channels_last":
        order = order[:1] + order[2:] + order[1:2]
    stored = [shape[axis] for axis in order]
    if layout == "strided" and stored:
        stored[-1] = 2 * stored[-1] + 1
    elif layout == "offset" and stored:
        stored[0] += 1
    elif layout == "expanded" and stored:
        stored[0] = 1
    numbers = torch.randint(-12 if dtype.is_signed else 0, 13, stored, generator=generator)
    tensor = (numbers / 4 if dtype.is_floating_point else numbers % 2 if dtype is torch.bool else numbers).to(dtype)
    if layout == "strided" and stored:
        return tensor[..., 1::2]
    if layout == "offset" and stored:
        return tensor[1:]
    if layout == "expanded" and stored:
        return tensor.expand(shape)
    return tensor if order == sorted(order) else tensor.permute([order.index(axis) for axis in range(len(shape))])


def open_device(target):
    """The default device, given the code that a GPU would get, or the code for a device with no optional feature."""
    device = pu.Device()
    if target == "gpu":
        device.target = replace(device.target, is_cpu=False, family="nvidia", compute_units=8)
    elif target == "portable":
        device.target = pu.Target.portable()
    return device


class ErrorBound(Enum):
    """How far two correct evaluations of a statement may differ, given the same operands."""

    NONE = 0
    RELATIVE = 1  # by a few roundings of each element
    ABSOLUTE = 2  # by a few roundings of the largest operand or result, because terms may cancel
    POSITIONAL = 3  # by that, and by one rounding of a position along the longest axis


@dataclass(frozen=True)
class Line:
    text: str
    target: str | None = None  # the tensor that it makes or changes
    error: ErrorBound = ErrorBound.NONE

    @property
    def names(self):
        return tensor_names(self.text)

    @property
    def is_definition(self):
        """Whether it makes a new tensor, rather than change one."""
        return re.match(r"t\d+ = ", self.text) is not None

    @property
    def operands(self):
        return self.names[1:] if self.is_definition else self.names


def tensor_names(text):
    return list(dict.fromkeys(re.findall(r"\b(?:[xt]\d+|self\.[wb]\d+)\b", text)))


@dataclass(frozen=True)
class Call:
    arguments: tuple[str, ...]  # each is the text of a call to `data`
    negated: str | None = None  # a weight that is changed before this call


@dataclass(frozen=True)
class RandomGraph:
    seed: int
    frontend: str  # "nn.compile" or "torch.compile"
    target: str  # as `open_device` takes it
    grad_mode: str  # the name of one of PyTorch's context managers
    dynamic: object  # the axes of each argument for nn.compile, and the `dynamic` option for torch.compile
    calls: tuple[Call, ...]
    members: tuple[tuple[str, str], ...] = ()  # the weights w0, w1, ... and the buffers b0, b1, ..., with their text
    statements: tuple[Line, ...] = ()
    outputs: tuple[str, ...] = ()
    invalid_calls: tuple[Call, ...] = ()  # These come last, and have sizes for which eager mode raises an error.

    @property
    def parameters(self):
        return [f"x{position}" for position in range(len(self.calls[0].arguments))]

    def member_lines(self):
        return [
            f"self.{name} = torch.nn.{'Parameter' if name.startswith('w') else 'Buffer'}({text})"
            for name, text in self.members
        ]

    def module_source(self):
        body = [statement.text for statement in self.statements] + [f"return [{', '.join(self.outputs)}]"]
        return "\n".join(
            [
                "class Model(torch.nn.Module):",
                "    def __init__(self):",
                *[f"        {line}" for line in ["super().__init__()", *self.member_lines()]],
                "",
                f"    def forward(self, {', '.join(self.parameters)}):",
                *[f"        {line}" for line in body],
            ]
        )

    def dynamic_shapes_source(self):
        if not any(self.dynamic):
            return "None"
        entries = ["{" + ", ".join(f"{axis}: Dim.AUTO" for axis in axes) + "}" for axes in self.dynamic]
        return f"[{', '.join(entries)}]"

    def compiling_source(self):
        """An expression of `model` and `device`."""
        if self.frontend == "torch.compile":
            options = '{"device": device, "fallback": False}'
            return f'torch.compile(model, backend="pumice", dynamic={self.dynamic}, options={options})'
        examples, shapes = ", ".join(self.calls[0].arguments), self.dynamic_shapes_source()
        return f"nn.compile(model, [{examples}], dynamic_shapes={shapes}, fallback=False, device=device)"

    def source(self, with_helpers=True):
        """A program that makes the same calls in eager mode and with Pumice, and compares their results."""
        lines = [
            f"model, eager, device = Model(), Model(), open_device({self.target!r})",
            f"compiled = {self.compiling_source()}",
            f"with torch.{self.grad_mode}():",
        ]
        for call in self.calls:
            if call.negated:
                lines.append(f"    model.{call.negated}.data.neg_(), eager.{call.negated}.data.neg_()")
            lines.append(f"    compare(lambda: [{', '.join(call.arguments)}])")
        for call in self.invalid_calls:
            lines.append(f"    compiled({', '.join(call.arguments)})  # This must raise an error.")
        helpers = [IMPORTS, *[inspect.getsource(each).strip() for each in (data, open_device)], _COMPARE]
        parts = [*helpers, self.module_source()] if with_helpers else [self.module_source()]
        return f"# Graph {self.seed}\n" + "\n\n\n".join([*parts, "\n".join(lines)]) + "\n"


IMPORTS = """\
from dataclasses import replace

import pumice as pu
import torch
import torch.nn.functional as F
from pumice.apps import nn
from torch.export import Dim"""

_COMPARE = """\
def compare(arguments):
    ours, theirs = arguments(), arguments()
    torch.testing.assert_close(
        {"results": compiled(*ours), "arguments": ours},
        {"results": eager(*theirs), "arguments": theirs},
        equal_nan=True,
    )"""
