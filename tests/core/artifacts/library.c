/* libtccl.so as it ships. */
#include <dlfcn.h>
#include <stdlib.h>

#include "tests/core/artifacts/files.h"

#define LIBRARY BUILD_ROOT "/libtccl.so"

TEST(the_library_loads_without_a_gpu_driver) {
  void *library = dlopen(LIBRARY, RTLD_NOW);
  CHECK_THAT(library, "%s", dlerror());
  bool (*has_cuda)(void) = dlsym(library, "tccl_has_cuda");
  CHECK(has_cuda && has_cuda() == WITH_CUDA);
  /* Where there is a driver, loading proves nothing. */
  char *dynamic = output_of("readelf --dynamic '" LIBRARY "'");
  CHECK(count_matches(dynamic, "SONAME.*libtccl\\.so\\.0"));
  CHECK(count_matches(dynamic, "NEEDED.*libc\\.so"));
  CHECK_THAT(!count_matches(dynamic, "NEEDED.*(cuda|nv|torch|c10|python)"), "%s", dynamic);
  free(dynamic);
}

TEST(the_library_exports_its_header_and_nothing_else) {
  char *header = read_text(SOURCE_ROOT "/csrc/include/tccl.h");
  char *symbols = output_of("nm --dynamic --defined-only '" LIBRARY "'");
  unsigned declared = count_matches(header, "^TCCL_API ");
  CHECK_THAT(count_matches(symbols, " T tccl_") == declared, "%s", symbols);
  CHECK_THAT(count_matches(symbols, "\n") == declared, "%s", symbols);
  free(header);
  free(symbols);
}
