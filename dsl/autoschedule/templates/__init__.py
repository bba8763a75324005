"""Schedule templates: one module for each kind of kernel, which recognises it and writes its directives."""
