"""Draws chart.svg from `pumice bench models --json FILE`. Usage: python docs/images/chart.py FILE..."""

import json
import sys
from pathlib import Path

MODELS = {
    "mobilenet_v3_small": "MobileNetV3-Small",
    "resnet50": "ResNet-50",
    "vit_b16": "ViT-B/16",
    "minilm": "MiniLM",
    "gpt2": "GPT-2",
}
COLOURS = {"Pumice on Vulkan": "#c8502a", "torch.compile on CUDA": "#8a949e"}
WIDTH, LEFT, TOP, BAR, ROW = 640, 150, 62, 15, 42


def chart(runs: list[dict]) -> str:
    results = {result["name"]: result for run in runs for result in run["results"]}
    rows = {
        label: (results[name]["call_seconds"] * 1e3, results[name]["extras"]["torch.compile ms"])
        for name, label in MODELS.items()
    }
    scale = (WIDTH - LEFT - 60) / max(map(max, rows.values()))
    title = f"Milliseconds a call, f16 at batch 1, on an {runs[0]['device']}. Shorter is better."
    parts = [
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="12" y="22" font-weight="bold">{title}</text>',
    ]
    for number, (name, colour) in enumerate(COLOURS.items()):
        parts.append(f'<rect x="{LEFT + 170 * number}" y="34" width="12" height="12" fill="{colour}"/>')
        parts.append(f'<text x="{LEFT + 170 * number + 18}" y="45">{name}</text>')
    for row, (label, times) in enumerate(rows.items()):
        parts.append(f'<text x="{LEFT - 10}" y="{TOP + row * ROW + BAR + 4}" text-anchor="end">{label}</text>')
        for number, (time, colour) in enumerate(zip(times, COLOURS.values())):
            y, length = TOP + row * ROW + number * BAR, round(time * scale)
            parts.append(f'<rect x="{LEFT}" y="{y}" width="{length}" height="{BAR - 1}" fill="{colour}"/>')
            parts.append(f'<text x="{LEFT + length + 6}" y="{y + BAR - 3}">{time:.2f}</text>')
    size = f'width="{WIDTH}" height="{TOP + len(rows) * ROW}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])


if __name__ == "__main__":
    Path(__file__).with_suffix(".svg").write_text(chart([json.loads(Path(name).read_text()) for name in sys.argv[1:]]))
