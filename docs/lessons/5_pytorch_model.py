"""Lesson 5: a PyTorch model. Its whole graph becomes one pipeline, which is scheduled like any other."""

import tempfile
from pathlib import Path

import torch
from pumice.apps import nn

torch.manual_seed(0)
model = torch.nn.Sequential(
    torch.nn.Conv2d(3, 16, 3, padding=1),
    torch.nn.BatchNorm2d(16),
    torch.nn.ReLU(),
    torch.nn.AdaptiveAvgPool2d(1),
    torch.nn.Flatten(),
    torch.nn.Linear(16, 10),
    torch.nn.Softmax(dim=1),
).eval()
images = torch.randn(2, 3, 32, 32)

# The example gives the types and shapes, and `dynamic_shapes` frees some of them. An operator that Pumice lacks would
# run on the CPU, with a warning; `fallback=False` makes that an error.
batch = torch.export.Dim("batch", max=64)
compiled = nn.compile(model, (images,), dynamic_shapes=({0: batch},), fallback=False)

# Call it like the module.
with torch.no_grad():
    for given in (images, torch.randn(5, 3, 32, 32)):
        torch.testing.assert_close(compiled(given), model(given))

# Operators are fused: the convolution, its batch norm and the ReLU are one kernel.
print(compiled.profile(images))

# With device arrays in, device arrays come out, and nothing waits until one is read.
scores = compiled(compiled.device.array(images.numpy()))
print("\nClasses:", scores.numpy().argmax(axis=1))

# The page shows which operators each kernel holds, and where it stands on the device's roofline.
page = Path(tempfile.mkdtemp(prefix="pumice-lesson-"), "model.html")
compiled.explain(images).save(page)
print(f"Open {page.as_uri()}")

# The saved program holds the weights, and runs without PyTorch. The next lesson is about such files.
compiled.program.save(page.with_suffix(".pmx"))
