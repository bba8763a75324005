"""Program assembly, the last step of a build: gathers the signature, the buffers, the compiled kernels and the steps.

    Launch(a); Launch(b); Launch(c), which reads both    becomes    dispatch a; dispatch b; barrier; dispatch c

The result is plain data with no IR in it, which a runtime can execute without the compiler.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from pumice.runtime.format import program as pm

from ...frontend.func import Func
from ...frontend.sources import Input, Source, State
from ...ir import index as ix
from ...ir.buffers import Buffer, Space
from ...ir.expressions import SizeRef
from ...ir.node import Node
from ..analysis.algorithm import Function, Requirement, escaped
from .arenas import plan_arenas
from .host_values import HostValues
from .program_ir import ProgramIR
from .tasks import CompiledLaunch, HostLoop, Relaunch, Task, Transfer, in_waves


def assemble(program: ProgramIR, host: HostValues) -> pm.Program:
    return _Assembler(program, host).program()


def state_spec(state: State) -> pm.StateSpec:
    return pm.StateSpec(state.name, state.dtype, state.shape, state.init)


class _Assembler:
    def __init__(self, program: ProgramIR, host: HostValues) -> None:
        self._lowered, self._host = program, host
        self._algorithm, self._memory, self._trap = program.plan.algorithm, program.memory, program.context.trap
        # These give each buffer, image and distinct kernel its position in the Program.
        self._buffers: dict[Buffer, int] = {}
        self._images: dict[Buffer, int] = {}
        self._kernels: dict[bytes, tuple[int, pm.Kernel]] = {}

    def program(self) -> pm.Program:
        pipeline, functions, host = self._algorithm.pipeline, self._algorithm.functions, self._host
        inputs = tuple(
            self._arrays(functions[item])[0]
            if isinstance(item, Input)
            else pm.Scalar(item.name, item.dtype, item.node.parameter.where)
            for item in pipeline.inputs
        )
        outputs = [array for func in pipeline.outputs for array in self._arrays(functions[func])]
        updated = [f for f in pipeline.sources if isinstance(f, Func) and f.in_place and f not in pipeline.outputs]
        hidden = [array for func in updated for array in self._arrays(functions[func])]
        states = {self._memory.argument(functions[state])[0]: n for n, state in enumerate(pipeline.states)}
        arguments = {*self._buffers, *states}
        waves = in_waves(self._lowered.tasks)
        steps = self._steps(waves)
        constants = [buffer for buffer in (*self._buffers, *self._images) if buffer in self._memory.constants]
        numbers = {buffer: number for number, buffer in enumerate(constants)}
        temporaries = {b for b in self._buffers if b not in arguments and b not in numbers and b is not self._trap}
        places, arenas = plan_arenas(_lifetimes(waves, temporaries))

        def describe(buffer: Buffer) -> pm.BufferSpec:
            nbytes = host(buffer.nbytes)
            if buffer in places:
                return pm.BufferSpec(buffer.name, "temporary", nbytes, places[buffer][0], host(places[buffer][1]))
            if buffer in states:
                return pm.BufferSpec(buffer.name, "state", nbytes, states[buffer])
            if buffer in numbers:
                return pm.BufferSpec(buffer.name, "constant", nbytes, numbers[buffer])
            return pm.BufferSpec(buffer.name, "trap" if buffer is self._trap else "argument", nbytes)

        requirements = [*self._lowered.requirements, *[_addressable(buffer) for buffer in places]]
        # A call's own check counts a complex value as one element, but kernels address it as two.
        requirements += [_addressable(b) for array in self._complex_arguments() for b in self._memory.argument(array)]
        strided = [self._memory.argument(functions[array])[0] for array in pipeline.offset_sizes]
        requirements += map(_addressable, strided)
        checks = {
            host(each.condition): pm.ArgumentCheck(host(each.condition), each.message, tuple(map(host, each.details)))
            for each in requirements
            if each.condition is not ix.TRUE
        }
        buffers, arena_sizes = tuple(map(describe, self._buffers)), tuple(map(host, arenas))
        images = tuple(pm.Image(b.name, b.dtype, tuple(map(host, b.texels)), numbers.get(b)) for b in self._images)
        return pm.Program(
            name=pipeline.name,
            target=self._lowered.plan.target,
            inputs=inputs,
            outputs=(*outputs, *hidden),
            returns_tuple=pipeline.returns_tuple or len(outputs) > 1,
            sizes=self._sizes(),
            values=tuple(host.table),
            checks=tuple(checks.values()),
            buffers=buffers,
            arenas=arena_sizes,
            images=images,
            constants=tuple(self._memory.constants[buffer] for buffer in constants),
            kernels=tuple(kernel for _, kernel in self._kernels.values()),
            steps=steps,
            traps=tuple(self._lowered.context.trap_messages),
            prints=self._lowered.context.prints,
            hidden_outputs=len(hidden),
            states=tuple(map(state_spec, pipeline.states)),
        )

    def _arrays(self, function: Function) -> list[pm.Array]:
        """An Array for each of the Function's values, of which there are several if it holds tuples."""
        buffers = self._memory.argument(function)
        shape = tuple(self._host(span.extent) for span in function.region)
        names = [f"{function.name}_{n}" for n in range(len(buffers))] if len(buffers) > 1 else [function.name]
        return [
            pm.Array(name, dtype, shape, self._number(buffer), function.source.where, *self._layout(function))
            for name, dtype, buffer in zip(names, function.source.value_types, buffers)
        ]

    def _layout(self, function: Function) -> tuple[tuple[pm.Ref, ...] | None, pm.Ref | None]:
        """An argument's strides and offset. A lone Size is not rounded to its multiple, so a runtime can find it."""
        array, algorithm = function.updated_input or function.source, self._algorithm
        if array.stride_nodes is None:
            return None, None
        nodes = [each if isinstance(each, SizeRef) else algorithm.host_index(each) for each in array.stride_nodes]
        return tuple(map(self._host, nodes)), self._host(algorithm.pipeline.offset_sizes[array])

    def _complex_arguments(self) -> list[Function]:
        functions = self._algorithm.functions.values()
        return [
            each for each in functions if each.source.complex_at and (each.is_output or isinstance(each.source, Input))
        ]

    def _sizes(self) -> tuple[pm.SizeSpec, ...]:
        pipeline, sources = self._algorithm.pipeline, dict[str, tuple[int, int]]()
        for position, item in enumerate(pipeline.inputs):
            for axis, extent in enumerate(item.extents or () if isinstance(item, Input) else ()):
                if isinstance(extent, SizeRef):
                    sources.setdefault(extent.name, (position, axis))

        def buffer(array: Source) -> int:
            return self._number(self._memory.argument(self._algorithm.functions[array])[0])

        strides = {name: (buffer(array), axis) for name, (array, axis) in pipeline.stride_sizes.items()}
        offsets = {size.name: buffer(array) for array, size in pipeline.offset_sizes.items()}
        return tuple(
            pm.SizeSpec(name, sources.get(name), size.multiple_of, size.hi, strides.get(name), offsets.get(name))
            for name, size in pipeline.sizes.items()
        )

    def _number(self, buffer: Buffer) -> int:
        table = self._images if buffer.space is Space.TEXTURE else self._buffers
        return table.setdefault(buffer.within or buffer, len(table))

    def _steps(self, waves: list[list[Task]]) -> tuple[pm.Step, ...]:
        steps: list[pm.Step] = []
        for wave in waves:
            for task in wave:
                for buffer in task.touched:
                    self._number(buffer)
                if isinstance(task, Transfer):
                    steps += [self._copy(*copy) for copy in task.copies]
                elif isinstance(task, HostLoop):
                    steps.append(
                        pm.Repeat(self._host(task.count), (*self._steps(in_waves(task.tasks)), pm.BarrierStep()))
                    )
                else:
                    steps += self._dispatches(task)
            steps.append(pm.BarrierStep())
        return tuple(steps[:-1])

    def _copy(self, source: Buffer, start: Node, destination: Buffer, offset: Node, nbytes: Node) -> pm.Step:
        host = self._host
        return pm.Copy(self._number(source), host(start), self._number(destination), host(offset), host(nbytes))

    def _dispatches(self, task: Task) -> Iterator[pm.Dispatch]:
        launch = task.original if isinstance(task, Relaunch) else task
        assert isinstance(launch, CompiledLaunch)
        for code in launch.kernels:
            number, _ = self._kernels.setdefault(code.kernel.spirv, (len(self._kernels), code.kernel))
            refs = self._host.adopt(code.values)
            uniforms = tuple(replace(u, index=refs[u.index]) if u.kind == "value" else u for u in code.uniforms)
            x, y, z = map(self._host, code.grid)
            bound = tuple(self._number(task.touched[position]) for position in code.bound)
            name = task.name if isinstance(task, Relaunch) else code.name
            yield pm.Dispatch(name, number, (x, y, z), bound, uniforms, None if code.work is None else refs[code.work])


def _lifetimes(waves: list[list[Task]], wanted: set[Buffer]) -> dict[Buffer, range]:
    lifetimes: dict[Buffer, range] = {}
    for number, wave in enumerate(waves):
        for buffer in (buffer for task in wave for buffer in task.touched if buffer in wanted):
            lifetimes[buffer] = range(lifetimes[buffer].start if buffer in lifetimes else number, number + 1)
    return lifetimes


def _addressable(buffer: Buffer) -> Requirement:
    message = escaped(f"{buffer.name} would hold ") + f"{{0}} elements, and the limit is {pm.MAX_EXTENT}; "
    return Requirement(
        ix.less_equal(buffer.size, pm.MAX_EXTENT),
        message + "compute it in tiles, or pass smaller arrays",
        (buffer.size,),
    )
