"""Puts the stand-in for CUDA under torch, in every Python process that has this folder on its path."""

import sys
from importlib.machinery import PathFinder


class Finder:
    def find_spec(self, name, path=None, target=None):
        if name == "torch.cuda":  # By now torch._C is loaded, and torch.cuda has yet to look at it.
            import strict_cuda

            strict_cuda.install(sys.modules["torch"])
        elif name == "torch":
            spec = PathFinder.find_spec(name, path)
            load = spec.loader.exec_module

            def load_and_intercept(torch):
                load(torch)
                import cuda_tensors

                cuda_tensors.install()

            spec.loader.exec_module = load_and_intercept
            return spec
        return None


sys.meta_path.insert(sys.meta_path.index(PathFinder), Finder())
