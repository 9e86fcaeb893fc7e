// The shim is one translation unit, because torch's headers take far longer to compile than it
// does. Under this file name, clang's analyzer looks into the included sources too.
// NOLINTBEGIN(bugprone-suspicious-include)
#include "backend.cpp"
#include "barrier.cpp"
#include "buffer.cpp"
#include "call.cpp"
#include "callbacks.cpp"
#include "collectives.cpp"
#include "dispatch.cpp"
#include "group.cpp"
#include "host_work.cpp"
#include "interpreter.cpp"
#include "lazy_outputs.cpp"
#include "local_group.cpp"
#include "messages.cpp"
#include "module.cpp"
#include "operators.cpp"
#include "pacing_bindings.cpp"
#include "process.cpp"
#include "profile.cpp"
#include "request.cpp"
#include "store.cpp"
#include "stream_work.cpp"
#include "tuning_bindings.cpp"
#include "work.cpp"

#ifdef TCCL_WITH_CUDA
#include "allocator_hook.cpp"
#include "gpu.cpp"
#else
#include "gpu_absent.cpp"
#endif
// NOLINTEND(bugprone-suspicious-include)
