"""Vulkan's own objects: the instance, devices, memory, images and pipelines."""
