import pumice as pu
import pytest


@pytest.fixture(autouse=True)
def fresh_pytorch():
    """PyTorch is optional, so these tests are skipped without it. What one test traced must not reach the next."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    yield
    torch.compiler.reset()


@pytest.fixture
def c_program(tmp_path, device):
    """Compiles one of the C examples with a saved module, runs it, and gives the tokens that it prints."""
    from aot.support import cc, run, vulkan_loader
    from nn.support import EXAMPLES

    def tokens(saved, source, *arguments):
        pu.aot.write_c(pu.aot.read(saved).program, out := tmp_path / "out")
        cc("-I", out, EXAMPLES / source, *out.glob("*.c"), "-ldl", "-o", out / "app")
        done = run(out / "app", *out.glob("*.weights"), *arguments, PUMICE_VULKAN_LOADER=vulkan_loader())
        return list(map(int, done.stdout.split()))

    return tokens
