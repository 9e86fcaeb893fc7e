/* A stand-in for the CUDA runtime, the driver and NVML, so that the real host code runs on machines
 * that are not at hand. It follows NVIDIA's reference manuals, and fails the test on what they call
 * undefined. Kernels are the CPU engine's, on threads. */
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "tests/core/support/harness.h"

#define MIB (1ULL << 20)
#define GIB (1ULL << 30)

enum { MOCK_MAX_GPUS = 16 };

typedef struct mock_model {
  const char *name;
  int major, minor, sms;
  unsigned cores_per_sm, shared_kib;
  uint64_t memory_bytes;
  int sm_mhz, memory_mhz, bus_bits;
  unsigned nvlinks;
} mock_model;

extern const mock_model mock_a100, mock_h100, mock_h100_pcie, mock_h100_mig, mock_h200, mock_b200,
    mock_rtx_pro_6000;

typedef struct mock_machine {
  unsigned gpus;
  const mock_model *model;
  const mock_model *last_model; /* if the last GPU is another */
  unsigned nvlink_span;         /* so many neighbours are joined: 8 by NVSwitch, 2 by a bridge */
  unsigned mig_instances;       /* if set, so many of `gpus` are instances of one board */
  bool without_nvml;
  bool fabric; /* it has an IMEX channel */
} mock_machine;

/* What one process is given. All zeros is the whole machine. */
typedef struct mock_view {
  const char *visible;  /* as CUDA_VISIBLE_DEVICES, with a digit for each */
  uint32_t denied_gpus; /* as by a container, which hides them from NVML too */
  int mps_percentage;
  bool without_imex_channel;
} mock_view;

/* Once for all processes, before they fork; then once in each. */
void mock_boot(mock_machine booted);
void mock_start_process(mock_view given);

/* By all processes, on the machine's GPU of that index. */
uint64_t mock_used_bytes(unsigned gpu);

/* Fails unless this process has given back all its memory, mappings, handles and events. */
void mock_check_no_leaks(void);

/* The devices on which this process has made a context, a bit each. */
uint32_t mock_contexts(void);

/* While this is set, the first call from a call stack that has not failed yet fails. The stacks are
 * remembered across boots, and one call fails in each. */
extern _Atomic bool mock_injects;
extern _Thread_local unsigned mock_spares; /* this thread's calls, unless it is 0 */

/* The function that has failed since the boot, or "". */
const char *mock_injected(void);

/* A kernel that runs until `*ended` is set. */
void mock_launch_spinner(cudaStream_t stream, _Atomic bool *ended);

/* Of the last message that this process has launched. */
extern unsigned mock_channel_lanes;

/* Takes the place of instantiating and launching. */
void mock_replay(cudaGraph_t graph, cudaStream_t stream);
