"""Reads the level lines of text in a photo, with RapidOCR's models. Usage: read_text.py PHOTO [FOLDER]

One model finds the lines, one says which are upside down, and one reads them. Each is compiled once, for images of any
size. The models are in FOLDER, or else in the package `rapidocr`: `pip install --no-deps rapidocr`. It needs SciPy.
"""

import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from pumice.apps.onnx import InferenceSession
from scipy import ndimage

LONGEST_SIDE, LINE_HEIGHT = 960, 48


def as_batch(image, width, height):
    """The models take blue, green and red planes, from -1 to 1."""
    pixels = np.float32(image.resize((width, height), Image.Resampling.BILINEAR))
    return np.ascontiguousarray(pixels[None, ..., ::-1].transpose(0, 3, 1, 2) / 127.5 - 1)


def lines(detector, photo):
    """The picture of each line, from the top down."""
    scale = min(LONGEST_SIDE / max(photo.size), 1)
    width, height = (max(round(side * scale / 32), 1) * 32 for side in photo.size)
    chances = detector.run(None, {"x": as_batch(photo, width, height)})[0][0, 0]
    for rows, columns in ndimage.find_objects(ndimage.label(chances > 0.3)[0]):
        down, across = rows.stop - rows.start, columns.stop - columns.start
        if min(down, across) >= 3 and chances[rows, columns].mean() > 0.5:
            margin = 0.8 * down * across / (down + across)  # The detector marks only the middle of a line.
            box = np.array([columns.start - margin, rows.start - margin, columns.stop + margin, rows.stop + margin])
            yield photo.crop(tuple((box / ((width, height) * 2)).clip(0, 1) * (photo.size * 2)))


def upright(classifier, line):
    chance_of_turned = classifier.run(None, {"x": as_batch(line, 192, LINE_HEIGHT)})[0][0, 1]
    return line.rotate(180) if chance_of_turned > 0.9 else line


def text_of(recognizer, line):
    """The model gives a character or a blank for each column, and repeats a character that spans several."""
    characters = ["", *recognizer.get_modelmeta().custom_metadata_map["character"].splitlines(), " "]
    width = max(round(LINE_HEIGHT * line.width / line.height), LINE_HEIGHT)
    best = recognizer.run(None, {"x": as_batch(line, width, LINE_HEIGHT)})[0][0].argmax(1)
    return "".join(characters[each] for each in best[np.diff(best, prepend=0) != 0]).strip()


def model_paths(folder=None):
    if folder is None and not find_spec("rapidocr"):
        sys.exit(__doc__)
    folder = Path(folder or Path(find_spec("rapidocr").origin).with_name("models"))
    found = [next(folder.glob(f"*_{role}_*.onnx"), None) for role in ("det", "cls", "rec")]
    return found if all(found) else sys.exit(f"{folder} needs a model each with _det_, _cls_ and _rec_ in its name.")


def read(photo, detector, classifier, recognizer):
    return [text_of(recognizer, upright(classifier, line)) for line in lines(detector, photo)]


def main(path, folder=None):
    with Image.open(path) as file:
        photo = ImageOps.exif_transpose(file).convert("RGB")
    print(*read(photo, *map(InferenceSession, model_paths(folder))), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
