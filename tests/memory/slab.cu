// An allocator for a MemPool that cuts its segments out of one allocation.
#include <cuda_runtime.h>

extern "C" void *allocate(size_t bytes, int, cudaStream_t) {
  static char *next = nullptr;
  if (next == nullptr) cudaMalloc(&next, 256 << 20);
  next += bytes;
  return next - bytes;
}

extern "C" void release(void *, size_t, int, cudaStream_t) {}
