/* Each folder includes only the layers below it. */
#include <ftw.h>
#include <stdlib.h>

#include "tests/core/artifacts/files.h"

#define LIBC "<(assert|errno|fenv|inttypes|limits|math|std[a-z]+|string|time)\\.h>"
#define POSIX                                                                                  \
  LIBC "|<(dlfcn|fcntl|poll|pthread|sched|search|semaphore|signal|strings|unistd|(sys|linux)/" \
       "[a-z_]+)\\.h>"
#define CUDA "|<(cuda|nvml|nvtx)"
#define BASE "|\"(include|base)/"
#define ENGINE "|\"(plan/(program|traits|schedule)|engine/([a-z_]+|protocol/[a-z_]+))\\.h\""
#define MEMORY "|\"(memory/[a-z_]+|engine/(launch|layout))\\.h\""

/* The first row whose prefix fits a file says what it may include. */
static const struct {
  const char *prefix, *allowed;
} layers[] = {
    {"csrc/include/", LIBC},
    {"csrc/base/", LIBC BASE},
    {"csrc/plan/", LIBC BASE "|\"plan/"},
    {"csrc/engine/arithmetic.h", LIBC BASE "|\"(kernels|engine/cpu)/halves\\."},
    {"csrc/engine/cpu/", POSIX BASE ENGINE "|\"engine/cpu/"},
    {"csrc/engine/", LIBC BASE ENGINE},
    {"kernels/", LIBC BASE ENGINE CUDA "|<type_traits>|\"kernels/"},
    {"csrc/memory/cuda/", POSIX BASE MEMORY CUDA "|\"memory/cuda/"},
    {"csrc/memory/", POSIX BASE MEMORY},
    {"csrc/group/cuda/", POSIX BASE CUDA "|\"(plan|engine|memory|group)/|\"kernels/kernels\\.h\""},
    {"csrc/group/", POSIX BASE "|\"(plan|engine|memory|group)/"},
    {"csrc/torch/", "<|\"[A-Za-z_]+\\.(h|cpp)\""},
};
static unsigned files_in[COUNT_OF(layers)];

static int check_file(const char *path, const struct stat *file, int kind) {
  (void)file;
  if (kind != FTW_F || !count_matches(path, "\\.(c|h|cpp|cu|cuh)$")) return 0;
  const char *name = path + sizeof SOURCE_ROOT;
  size_t row = 0;
  while (strncmp(name, layers[row].prefix, strlen(layers[row].prefix)) != 0) {
    CHECK_THAT(++row < COUNT_OF(layers), "%s is in no layer", name);
  }
  files_in[row]++;
  char *text = read_text(path);
  for (char *rest = text, *line = NULL; (line = strsep(&rest, "\n"));) {
    if (strncmp(line, "#include", strlen("#include")) != 0) continue;
    CHECK_THAT(count_matches(line, layers[row].allowed), "%s may not %s", name, line);
  }
  free(text);
  return 0;
}

TEST(includes_keep_to_the_layers) {
  CHECK(!ftw(SOURCE_ROOT "/csrc", check_file, 8) && !ftw(SOURCE_ROOT "/kernels", check_file, 8));
  for (size_t row = 0; row < COUNT_OF(layers); row++) {
    CHECK_THAT(files_in[row], "there is no %s", layers[row].prefix);
  }
}
