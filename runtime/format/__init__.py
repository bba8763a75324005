"""The Program, what makes a call to it valid, and its file format. Nothing here needs Vulkan."""
