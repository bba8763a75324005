import html
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pumice as pu
import pytest
from PIL import Image
from pumice.report.units import byte_count, scaled
from pumice.runtime.profiles import PROFILES

y, x, yo, xo, yi, xi, ko, ki = pu.vars("y x yo xo yi xi ko ki")
PHOTO = np.random.default_rng(0).random((32, 48), np.float32)
NASTY = [
    "</pre><script>document.write(1)</script>",
    '"><img src=x onerror=f()>',
    "*/ ../é雪 &amp;",
    "</title></svg><b>",
]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, name, attributes):
        self.elements.append((name, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def having(self, attribute):
        return [attributes[attribute] for _, attributes in self.elements if attribute in attributes]


def blur(names=("img", "rows", "out", "blur"), at_root=False):
    img = pu.Input(names[0], pu.f32, ("H", "W"))
    edge, rows, out = pu.repeat_edge(img), pu.Func(names[1]), pu.Func(names[2], shape=img.shape)
    rows[y, x] = edge[y, x - 1] + edge[y, x] + edge[y, x + 1]
    out[y, x] = (rows[y - 1, x] + rows[y, x] + rows[y + 1, x]) * 0.25
    s = pu.Schedule()
    s[out].gpu_tile((y, x), (yo, xo), (yi, xi), (4, 16))
    s[rows].compute_root() if at_root else s[rows].compute_at(out, xo).gpu_threads(y, x)
    return pu.Pipeline(names[3], [img], out), s


def product():
    a, b, k = pu.Input("a", pu.f16, (64, 32)), pu.Input("b", pu.f16, (32, 16)), pu.RVar("k", 32)
    c, s = pu.Func("c", shape=(64, 16)), pu.Schedule()
    c[y, x] = pu.sum(pu.cast(pu.f32, a[y, k]) * pu.cast(pu.f32, b[k, x]), k)
    update = s[c].update(0).tile((y, x), (yo, xo), (yi, xi), (16, 16)).split(k, ko, ki, 16)
    update.reorder(yo, xo, ko, yi, xi, ki).gpu_blocks(yo, xo).tensorize(yi, xi, ki)
    return c, s


def launches(explanation):
    return explanation._facts.launches


def test_a_producer_is_shown_inside_its_loop_and_before_its_consumer():
    pipeline, schedule = blur()
    lines = str(pu.explain(pipeline, schedule=schedule)).splitlines()
    expected = [
        "kernel out: workgroups of 4 × 16, 384 B shared",
        "  gpu_blocks yo < (H + 3) // 4:",
        "    gpu_blocks xo < (W + 15) // 16:",
        "      compute rows in shared f32[6, 16]:",
        "      gpu_threads yi < 4:",
        "        gpu_threads xi < 16:",
        "          out[y, x] from rows",
    ]
    assert [line for line in lines if line in expected] == expected
    assert lines[lines.index(expected[4]) - 1].strip() == "rows[y, x] from img"


def test_work_counts_recomputation_and_each_byte_once(device):
    pipeline, schedule = blur()
    (launch,) = launches(pu.compile(pipeline, schedule=schedule, device=device).explain(PHOTO))
    assert launch.work == (PHOTO.size * (3 + 2 * 6 / 4), 2 * PHOTO.nbytes, 0) and launch.seconds > 0
    c, schedule = product()
    arrays = np.ones((64, 32), np.float16), np.ones((32, 16), np.float16)
    (launch,) = launches(pu.compile(c, schedule=schedule, device=device).explain(*arrays))
    on_units = 2 * 64 * 32 * 16 if "cooperative_matrix" in launch.kernel.features else 0
    assert launch.work == (2 * 64 * 32 * 16, sum(a.nbytes for a in arrays) + 64 * 16 * 4, on_units)


def test_a_lookup_moves_only_what_it_reads(device):
    table, at = pu.Input("table", pu.f32, (65536,)), pu.Input("at", pu.u16, ("N",))
    out = pu.Func("out", shape=at.shape)
    out[x] = table[at[x]]
    explanation = pu.compile(out, device=device).explain(np.ones(65536, np.float32), np.ones(10, np.uint16))
    assert sum(launch.work.nbytes for launch in launches(explanation)) == 10 * (4 + 2 + 4)


def test_fallbacks_are_named():
    c, schedule = product()
    assert "tensorize runs as scalar code" in str(pu.explain(c, schedule=schedule))
    text = str(pu.explain(c, schedule=schedule, target=PROFILES["lavapipe"]))
    assert "on 8×8×8 matrix units" in text and "note" not in text
    a, k = pu.Input("a", pu.f32, (8, 32)), pu.RVar("k", 32)
    total, s = pu.Func("total", shape=(8,)), pu.Schedule()
    total[y] = pu.sum(a[y, k], k)
    s[total].update(0).gpu_blocks(y).gpu_lanes(k)
    assert "through shared memory" in str(pu.explain(total, schedule=s))
    assert "note" not in str(pu.explain(total, schedule=s, target=PROFILES["lavapipe"]))


def test_only_the_variant_that_ran_has_a_time(device):
    a = pu.Input("a", pu.f32, ("N",))
    out, s = pu.Func("out", shape=a.shape), pu.Schedule()
    out[x] = a[x] + 1
    s[out].specialize(a.shape[0] > 100).gpu_tile(x, xo, xi, 128)
    s[out].gpu_tile(x, xo, xi, 32)
    compiled = pu.compile(out, schedule=s, device=device)
    for size, threads in ((500, 128), (50, 32)):
        found = launches(compiled.explain(np.ones(size, np.float32)))
        (timed,) = [launch for launch in found if launch.seconds is not None]
        assert len(found) == 2 and f"xi < {threads}:" in timed.loops and "variant" in timed.notes[0]


def test_a_fold_and_an_update_in_place(device):
    state, k = pu.Input("state", pu.f32, (4,)), pu.RVar("k", 5)
    start, updated = pu.Func("start"), pu.Func("updated", updates=state)
    start[x] = 1.0
    (power,) = pu.fold(k, (start,), lambda value: (value[x] * state[3 - x],))
    updated[x] += power[x]
    given = np.ones(4, np.float32)
    explanation = pu.compile(updated, schedule=pu.Schedule(), device=device).explain(given)
    assert given.tolist() == [1] * 4
    assert sum(launch.work.operations for launch in launches(explanation)) == 4 * 5 + 4
    assert "updated" in Page(explanation.html()).texts


def test_the_page_has_every_part_and_needs_nothing_else(device):
    pipeline, schedule = blur(at_root=True)
    explanation = pu.compile(pipeline, schedule=schedule, device=device).explain(img=PHOTO)
    page = Page(explanation.html())
    assert {"stages", "time", "schedule", "kernels", "memory"} <= set(page.having("id"))
    assert page.having("aria-label") == ["Stage graph", "Roofline"] and page.having("class").count("point") == 2
    assert {"img → rows", "rows → out", "inlines img_repeat_edge", byte_count(34 * 48 * 4)} <= set(page.texts)
    assert sum("OpEntryPoint" in text for text in page.texts) == 2 and schedule.to_text(pipeline) in page.texts
    assert {link.removeprefix("#") for link in page.having("href")} <= set(page.having("id")) and not page.having("src")
    (frame,) = Page(explanation._repr_html_()).elements
    assert frame[1]["srcdoc"] == explanation.html()


def test_a_browser_draws_it_and_names_stay_text(device, tmp_path):
    pipeline, schedule = blur(NASTY, at_root=True)
    pu.compile(pipeline, schedule=schedule, device=device).explain(PHOTO).save(tmp_path / "page.html")
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), "chromium")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --dump-dom --window-size=1000,1000" + " --no-sandbox" * (os.geteuid() == 0)
    paths = [f"--user-data-dir={tmp_path / 'profile'}", f"--screenshot={tmp_path / 'page.png'}"]
    command = [browser, *flags.split(), *paths, (tmp_path / "page.html").as_uri()]
    drawn = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    written = Page((tmp_path / "page.html").read_text())
    names = [name for name, _ in Page(drawn).elements if name != "tbody"]
    assert names == [name for name, _ in written.elements] and not {"script", "img", "b"} & set(names)
    assert set(NASTY) <= {html.unescape(text) for text in re.findall(r">([^<]*)<", drawn)}
    pixels = np.asarray(Image.open(tmp_path / "page.png").convert("RGB"))
    assert (pixels == (0x1F, 0x6F, 0xEB)).all(axis=2).sum() > 1000  # the slowest kernel's bar


@pytest.mark.parametrize(
    ("number", "text"), [(0, "0 s"), (2e-7, "0.2 µs"), (0.0009999, "1 ms"), (1.5, "1.5 s"), (1234e9, "1.23 Ts")]
)
def test_quantities(number, text):
    assert scaled(number, "s") == text


def test_a_workgroup_smaller_than_a_subgroup_is_given_as_the_reason():
    a, k, out, s = pu.Input("a", pu.f32, (8, 64)), pu.RVar("k", 64), pu.Func("out", (8,)), pu.Schedule()
    out[y] = pu.sum(a[y, k], k)
    s[out].update(0).split(k, ko, ki, 16).gpu_blocks(y).gpu_threads(ki)
    text = str(pu.explain(out, schedule=s, target="nvidia-hopper"))
    assert "16 threads is not a whole number of subgroups of 32" in text
    assert "aren't usable" not in text


def test_a_fold_that_the_host_runs_is_shown_as_a_loop_with_all_its_dispatches():
    a, out = pu.Input("a", pu.f32, (512,)), pu.Func("out", (512,))

    def step(state):
        following = pu.Func("following", (512,))
        following[x] = state[(x + 1) % 512] + 1
        return following

    out[x] = pu.fold(pu.RVar("t", 100), a, step)[x]
    text = str(pu.explain(out, schedule=pu.Schedule()))
    assert text.startswith("out: 102 dispatches")
    assert text.count("for t < 100, on the host:") == 1
