/* A build without a CUDA toolkit. Its CUDA engine is always handed on, and so never attached. */
#include "engine/engine.h"

bool tccl_has_cuda(void) { return false; }

tccl_status tccl_cuda_engine_create(const tccl_engine_config *config, tccl_engine **engine) {
  return tccl_engine_create(TCCL_CUDA_ENGINE, NULL, sizeof **engine, config, engine);
}
