"""From a plan to a KernelDescription for each kernel: its workgroup, its loops, and what each stage computes where."""
