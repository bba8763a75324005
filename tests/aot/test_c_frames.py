"""Runs recorded into an application's command buffers, and its images as arguments."""

import ctypes as c
import os
import re

import numpy as np
import pumice as pu
import pytest
from aot import everything
from aot.support import (
    ARGUMENT,
    FRAME_EXAMPLE,
    RUNTIME,
    CError,
    CView,
    Spy,
    Vulkan,
    assert_same_bits,
    cc,
    described,
    frozen,
    pointers,
    run,
    structure,
    viewed,
    vulkan_loader,
)
from aot.test_c_modules import TOKENS, built
from modules.support import WIDTH, counter, decoded, decoder, weights
from modules.test_strides import doubling, noise, x, y
from numpy.testing import assert_allclose, assert_array_equal

UNDEFINED, GENERAL, SOURCE, DESTINATION = 0, 1, 6, 7  # VkImageLayout
RGBA8, RGB8, R32F = 37, 23, 100  # VkFormat
EngineState = structure(("vulkan", Vulkan), *pointers("pool"))
EngineImage = structure(*pointers("image", "pixels", "extent", "buffer", "image_memory", "buffer_memory"))
EngineJob = structure(*pointers("commands", "fence"))
CImage = structure(
    ("size", c.c_size_t),
    *pointers("image"),
    *[(name, c.c_int) for name in ("format", "x", "y", "width", "height", "mip", "layer", "layout", "final_layout")],
)
SMEARED = [[0, 255, 0, 0, 0, 0, 0, 0], *([127 * (x in (1, 1 + n)) for x in range(8)] for n in range(1, 5))]


def smear():
    return pu.parse(FRAME_EXAMPLE / "smear.pum").pipeline


def smeared(pixels, distance):
    return ((pixels.astype(int) + pixels[:, np.maximum(np.arange(pixels.shape[1]) - distance, 0)]) // 2).astype("u1")


def engine_object(toolchain):
    if not (toolchain.folder / "engine").exists():
        cc("-c", "-fPIC", "-I", RUNTIME, FRAME_EXAMPLE / "engine.c", "-o", toolchain.folder / "engine")
    return toolchain.folder / "engine"


class Application:
    """The example's engine, which owns the device, the images and the command buffers."""

    def __init__(self, toolchain):
        library = toolchain.folder / "engine.so"
        if not library.exists():
            cc("-shared", engine_object(toolchain), vulkan_loader(), "-o", library)
        self.engine, self.state, self.spy, self._made = c.CDLL(str(library)), c.pointer(EngineState()), Spy(), []
        self.engine.engine_open(self.state)
        self.state[0].vulkan.get_instance_proc_addr = self.spy.vulkan.get_instance_proc_addr

    def open_device(self, open_c):
        self.device = open_c(vulkan=c.addressof(self.state[0]))
        self.device.api.pumice_view_of_image.restype = CView

    def close(self):
        for destroy, made in self._made:
            destroy(self.state, c.byref(made))
        self.engine.engine_close(self.state)

    def frame(self):
        frame = self.device.own(self.device.api.pumice_frame_destroy, c.c_void_p())
        self.device.check(self.device.api.pumice_frame_create(self.device.handle, c.byref(frame)))
        return frame

    def begin(self):
        self._made.append((self.engine.engine_destroy_job, job := EngineJob()))
        self.engine.engine_create_job(self.state, c.byref(job))
        self.engine.engine_begin(c.byref(job))
        return job, c.c_void_p(job.commands)

    def finish(self, *jobs):
        for step in (self.engine.engine_submit, self.engine.engine_wait):
            for job in jobs:
                step(self.state, c.byref(job))

    def drawn(self, pixels, format):
        """An image that holds these pixels, in the layout DESTINATION."""
        self._made.append((self.engine.engine_destroy_image, image := EngineImage()))
        self.engine.engine_create_image(self.state, format, pixels.shape[1], pixels.shape[0], c.byref(image))
        c.memmove(image.pixels, pixels.tobytes(), pixels.nbytes)
        job, commands = self.begin()
        self.engine.engine_draw(commands, c.byref(image))
        self.finish(job)
        return image

    def shown(self, image, like):
        job, commands = self.begin()
        self.engine.engine_show(commands, c.byref(image))
        self.finish(job)
        return np.frombuffer(c.string_at(image.pixels, like.nbytes), like.dtype).reshape(like.shape)

    def view(self, image, format, area, layout=DESTINATION, final_layout=SOURCE, size=None):
        texels = CImage(size or c.sizeof(CImage), image.image, format, *area, 0, 0, layout, final_layout)
        view = self.device.api.pumice_view_of_image(c.byref(texels))
        view.texels = texels  # This keeps it alive.
        return view


@pytest.fixture
def application(toolchain, c_environment, capfd):
    opened = Application(toolchain)
    yield opened
    opened.close()
    assert "Validation " not in capfd.readouterr().out


@pytest.fixture
def app(application, open_c):
    """In this order, Pumice's device closes before the application's."""
    application.open_device(open_c)
    return application


def test_the_example(toolchain, c_environment, tmp_path):
    source = pu.aot.write_c(built(smear), tmp_path)[1]
    objects = *toolchain.objects, engine_object(toolchain), vulkan_loader()
    rpath = f"-Wl,-rpath,{os.path.dirname(vulkan_loader())}"
    cc("-I", tmp_path, FRAME_EXAMPLE / "main.c", source, *objects, "-ldl", rpath, "-o", tmp_path / "example")
    assert_array_equal(np.loadtxt(run(tmp_path / "example").stdout.splitlines()), SMEARED)


def test_frames_keep_their_own_inputs_params_and_textures_until_they_are_reset(app):
    device, loaded, frames = app.device, app.device.load(frozen()), [app.frame(), app.frame()]
    for turn in range(3):
        jobs, results = [], []
        for number, frame in enumerate(frames):
            job, commands = app.begin()
            jobs.append(job)
            for n, m in [(37, 10), (5, 300_000), (37, 4)]:  # The second outgrows the memory that the first refers to.
                a, total, *numbers = arguments = everything.arguments(n, m, seed=2 * turn + number)
                expected = everything.expected(*arguments)
                buffers = [device.buffer(array) for array in (total, *map(np.zeros_like, expected[1:]))]
                views = [viewed(array, array, buffer) for array, buffer in zip(expected, buffers)]
                app.spy.allocated.clear(), app.spy.submits.clear()
                loaded.call("record", viewed(a), views[0], *numbers, *views[1:], before=(frame, commands))
                assert not app.spy.submits and not (turn and app.spy.allocated)
                a[:] = -1
                results.append((buffers, expected))
        assert_same_bits(loaded(*everything.arguments(n=9)), everything.expected(*everything.arguments(n=9)))
        app.finish(*jobs)
        for buffers, expected in results:
            assert_same_bits(tuple(map(device.read, buffers, expected)), expected)
        for frame in frames:
            device.check(device.api.pumice_frame_check(frame))
            device.api.pumice_frame_reset(frame)


def test_recorded_steps_advance_a_state_and_report_their_checks(app):
    device, frame, outputs = app.device, app.frame(), np.zeros((9, WIDTH), np.float32)
    module, buffer = device.load(built(decoder, room=8)), device.buffer(outputs)
    job, commands = app.begin()
    module["prefill"].call("record", viewed(TOKENS[:2]), before=(frame, commands))
    for step in range(2, 9):
        module["decode"].call(
            "record", viewed(TOKENS[step]), viewed(outputs[step], outputs, buffer), before=(frame, commands)
        )
    assert module.read("position") == 0 and device.api.pumice_frame_check(frame) == 0
    module.destroy()  # The frame keeps what it needs.
    app.finish(job)
    for step, got in enumerate(device.read(buffer, outputs)[2:8], 2):
        assert_allclose(got, decoded(TOKENS[: step + 1], weights()), rtol=1e-3, atol=1e-3)
    with pytest.raises(CError, match="the cache is full"):
        device.check(device.api.pumice_frame_check(frame))
    device.api.pumice_frame_reset(frame)
    assert device.api.pumice_frame_check(frame) == 0 and len(device.errors) == 1


def brighten():
    brighter = pu.Func("brighter", updates=pu.Input("img", pu.u32, ("H", "W")))
    brighter[y, x] += 0x01020304
    return brighter


@pytest.mark.parametrize("how", ["run_views", "record"])
def test_images_as_inputs_and_outputs(app, how):
    def call(make, *arguments):
        job, commands = app.begin()
        app.device.load(built(make)).call(how, *arguments, before=(app.frame(), commands) if how == "record" else ())
        app.finish(job)

    pixels = noise((33, 47, 4))
    image = app.drawn(pixels, RGBA8)
    call(smear, app.view(image, RGBA8, (3, 5, 20, 9), final_layout=GENERAL), 2, app.view(image, RGBA8, (9, 6, 20, 9)))
    pixels[6:15, 9:29] = smeared(pixels[5:14, 3:23], 2)
    assert_array_equal(app.shown(image, pixels), pixels)

    words = app.view(image, RGBA8, (1, 0, 46, 33), SOURCE, UNDEFINED)
    words.array.dtype, words.array.rank = described(np.uint32([])).dtype, 2
    call(brighten, words)
    pixels[:, 1:] += np.uint8([4, 3, 2, 1])
    assert_array_equal(app.shown(image, pixels), pixels)

    depths = noise((6, 7), np.float32)
    image = app.drawn(np.zeros_like(depths), R32F)
    call(doubling, viewed(depths), app.view(image, R32F, (0, 0, 7, 6), UNDEFINED))
    assert_array_equal(app.shown(image, depths), 2 * depths)


def test_wrong_images_and_frames_are_refused_and_record_nothing(app, open_c):
    pixels, area = noise((4, 5, 4)), (0, 0, 5, 4)
    image, loaded, frame = app.drawn(pixels, RGBA8), app.device.load(built(smear)), app.frame()
    job, commands = app.begin()
    good, narrow, doubled = (app.view(image, RGBA8, area) for _ in range(3))
    narrow.array.shape[1], doubled.array.host = 4, pixels.ctypes.data
    for given, output, message in [
        (app.view(image, RGB8, area), good, "has VkFormat 23"),
        (app.view(image, R32F, area), good, "has dtype f32, but u8 is needed"),
        (app.view(image, RGBA8, area, UNDEFINED), good, "is read, but its layout is UNDEFINED"),
        (good, app.view(image, RGBA8, area, UNDEFINED, UNDEFINED), "Set its final_layout"),
        (app.view(image, RGBA8, (0, 0, 0, 4)), good, "empty area"),
        (app.view(image, RGBA8, area, size=8), good, r"sizeof\(pumice_vulkan_image\)"),
        (app.view(EngineImage(), RGBA8, area), good, "has no VkImage"),
        (narrow, good, "doesn't describe its image"),
        (doubled, good, "both an image and other memory"),
        (good, viewed(pixels), "in host memory, which recorded commands can't write"),
    ]:
        with pytest.raises(CError, match=message) as caught:
            loaded.call("record", given, 1, output, before=(frame, commands))
        assert caught.value.status == ARGUMENT
    other = open_c(vulkan=c.addressof(app.state[0])).load(built(smear))
    for program, before, message in [
        (loaded, (None, commands), "frame is NULL"),
        (loaded, (frame, None), "command buffer is NULL"),
        (other, (frame, commands), "frame belongs to another device"),
    ]:
        with pytest.raises(CError, match=message):
            program.call("record", good, 1, good, before=before)
    app.finish(job)
    loaded.call("run_views", good, 0, viewed(copy := np.zeros_like(pixels)))  # It is still in its layout.
    assert_array_equal(copy, pixels)

    own = open_c()
    with pytest.raises(CError, match="needs the VkDevice that made it"):
        own.load(built(smear)).call("run_views", good, 1, viewed(pixels))
    with pytest.raises(CError, match="A frame needs the VkDevice"):
        own.check(own.api.pumice_frame_create(own.handle, c.byref(c.c_void_p())))


def test_the_manuals_fragments_compile(tmp_path):
    for make in (smear, counter):
        pu.aot.write_c(built(make), tmp_path)
    headers = "".join(f'#include "{name}.h"\n' for name in ("stdio", "smear", "counter", "pumice_vulkan"))
    given = "pumice_array array; pumice_buffer *buffer; pumice_frame *frame; smear_handle *smear; pumice_view in, out;"
    fragments = re.findall(r"```c\n(.*?)```", (FRAME_EXAMPLE.parents[2] / "docs" / "c.md").read_text(), re.DOTALL)
    source = f"{headers}{given} VkCommandBuffer commands; VkImage image;\nvoid f(void) {{ {''.join(fragments)} }}\n"
    (tmp_path / "page.c").write_text(source)
    cc("-fsyntax-only", "-Wno-unused-variable", tmp_path / "page.c")
    assert len(fragments) >= 4
