"""Loading a library beside what the process already has: an allocator, another copy of it, and a HIP runtime."""

import shutil
import subprocess
import sys

import pytest
from conftest import ROOT, command, plugin

from collective_truth import UsageError
from collective_truth.backends import backend_for
from collective_truth.narrow.lab import Setup
from collective_truth.narrow.standalone import run_script, standalone_script
from collective_truth.plan.cases import parse_case
from collective_truth.plan.model import Arm

SUM = "all_reduce.out/float32/n=64/op=sum"
# As with jemalloc, libc's `free` aborts on its pointers. It also stands for another copy of the library.
ALLOCATOR = """
#include <stdint.h>
#include <string.h>
void *__libc_memalign(size_t, size_t), __libc_free(void *);
typedef struct { void *start; size_t size, bad_size_for_libc; } Header;

void *memalign(size_t alignment, size_t size) {
  size_t gap = alignment < 32 ? 32 : alignment;
  char *start = __libc_memalign(alignment, gap + size);
  if (!start) return NULL;
  ((Header *)(start + gap))[-1] = (Header){start, size, 0};
  return start + gap;
}
void *malloc(size_t size) { return memalign(16, size); }
void *aligned_alloc(size_t alignment, size_t size) { return memalign(alignment, size); }
int posix_memalign(void **block, size_t alignment, size_t size) { return !(*block = memalign(alignment, size)); }
void *calloc(size_t count, size_t size) { return memset(memalign(16, count * size), 0, count * size); }
size_t malloc_usable_size(void *block) { return block ? ((Header *)block)[-1].size : 0; }
void free(void *block) { if (block) __libc_free(((Header *)block)[-1].start); }
void *realloc(void *block, size_t size) {
  size_t had = malloc_usable_size(block);
  void *moved = memcpy(memalign(16, size), block, had < size ? had : size);
  free(block);
  return moved;
}

int ncclGroupEnd(void) { return 3; }
"""


@pytest.fixture
def compiled(host_library, tmp_path):
    def build(name, source, *options):
        words = ["cc", "-shared", "-fPIC", "-fno-builtin", "-xc", "-", "-xnone", *options, "-o", tmp_path / name]
        subprocess.run(words, input=source, text=True, check=True)
        return str(tmp_path / name)

    return build


def test_a_library_is_clean_under_a_preloaded_allocator(sweep, host_library, compiled):
    arm = Arm("a", 1, {"LD_PRELOAD": compiled("liballocator.so", ALLOCATOR)})
    result = sweep(cases=(SUM,), arms=(arm,), libraries=(host_library(),))
    assert (result.verdict, result.breaks) == ("clean", [])


def test_so_is_its_standalone_script(host_library, compiled, tmp_path):
    setup = Setup(parse_case(SUM), 1, (("LD_PRELOAD", compiled("liballocator.so", ALLOCATOR)),))
    arm = Arm("a", 1, route="c", library=host_library())
    (path := tmp_path / "repro.py").write_text(standalone_script(setup, backend_for("nccl", "cpu"), arm, (), False))
    ran = run_script(path, setup, 120)
    assert ran.outcome == "pass", ran.output


def test_each_of_two_libraries_calls_its_own_functions_from_its_first_constructor_on(compiled, tmp_path):
    source = """
    #include <stdlib.h>
    __attribute__((constructor)) static void start(void) { free(realpath("/", NULL)); }
    int ncclGroupEnd(void) { return NUMBER; }
    int number(void) { return ncclGroupEnd(); }
    """
    paths = [compiled(f"lib {number}.so", source, f"-DNUMBER={number}") for number in (7, 8)]
    program = "import sys; from collective_truth.backends.loader import load_library as load\n"
    program += "print(*(load(path).number() for path in sys.argv[1:]))"
    env = {"LD_PRELOAD": compiled("liballocator.so", ALLOCATOR)}
    ran = command("-c", program, *paths, prefix=[sys.executable], env=env)
    assert ran.out == "7 8\n", ran.err


def test_a_library_that_brings_a_second_hip_runtime_is_refused(sweep, host_library, compiled, tmp_path):
    runtime = {
        major: compiled(f"libamdhip64.so.{major}", "int hipInit;", f"-Wl,-soname,libamdhip64.so.{major}")
        for major in (6, 7)
    }
    # A wheel keeps its runtime under a name with no version.
    (tmp_path / "wheel").mkdir()
    torchs = shutil.copy(runtime[6], tmp_path / "wheel/libamdhip64.so")
    imports = plugin(tmp_path, f"import ctypes; ctypes.CDLL({str(torchs)!r})")

    def run(major):
        source = (ROOT / "tests/routes/host_library.c").read_text()
        linking = ["-Wl,--no-as-needed", runtime[major], f"-Wl,-rpath,{tmp_path}"]
        library = compiled(f"librccl{major}.so", source, f'-DMAILBOX="{tmp_path}"', *linking)
        return sweep(cases=(SUM,), libraries=(library,), imports=imports)

    assert run(6).verdict == "clean"
    with pytest.raises(UsageError, match=r"second HIP runtime, .*libamdhip64.so.7, .*wheel/libamdhip64.so"):
        run(7)
