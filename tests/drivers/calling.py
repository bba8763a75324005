"""Runs on one GPU's driver, and prints what the runtime asks of it for a 137-GFLOP product. Nothing executes."""

import json
import sys

import numpy as np
import pumice as pu
from pumice.runtime.vulkan.instance import validation_messages
from pumice.runtime.vulkan.vk import vk

SIDE = 4096


def count_calls(name, counts):
    real = getattr(vk, name)

    def counting(*arguments):
        counts[name] += 1
        return real(*arguments)

    setattr(vk, name, counting)


def main(program_path):
    counts = {"vkQueueSubmit": 0, "vkCmdCopyBuffer": 0}
    with pu.Device() as device:
        product, operand = pu.load(program_path, device=device), np.zeros((SIDE, SIDE), np.float32)
        for name in counts:
            count_calls(name, counts)
        product(operand, operand)
        facts = counts | {"kind": device.info.kind}
    print(json.dumps(facts | {"messages": validation_messages}))


if __name__ == "__main__":
    main(sys.argv[1])
