/* tccl: collectives between the GPUs, or the CPU processes, of one machine.
 *
 * A group has two engines, one for host memory and one for CUDA memory. On each all ranks must
 * make the same collective calls in the same order. Every function may be called from any thread.
 * A function that returns a status other than TCCL_OK leaves its message in tccl_last_error().
 * In a forked child, its parent's groups answer TCCL_BAD_ARGUMENT, and ending them does nothing.
 *
 * Start every struct as all zeros. Later versions put new fields into `reserved`, or at the end of
 * a struct that has `struct_bytes`, and zero keeps today's meaning.
 */
#ifndef TCCL_H
#define TCCL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TCCL_API __attribute__((visibility("default")))

#define TCCL_VERSION "0.1.0"
#define TCCL_MAX_RANKS 16 /* a larger group is handed on */
#define TCCL_HOST (-1)    /* in place of a CUDA device's index: host memory */

/* Status */

typedef enum tccl_status {
  TCCL_OK,
  TCCL_BAD_ARGUMENT, /* nothing was touched, and the group can go on */
  TCCL_HANDED_ON,    /* tccl does not serve this; the message says why, and the ranks agree */
  TCCL_INTERRUPTED,  /* the group's `interrupted` callback ended a wait */
  TCCL_FAILED,       /* for good: the group can only be destroyed */
} tccl_status;

/* The message of this thread's last status other than TCCL_OK. */
TCCL_API const char *tccl_last_error(void);

/* Whether this build holds the CUDA engine. */
TCCL_API bool tccl_has_cuda(void);

/* The library logs to standard error, up to the level in TCCL_LOG_LEVEL. It reads that variable
 * whenever a group is made. */
typedef enum tccl_log_level { TCCL_LOG_ERROR, TCCL_LOG_WARNING, TCCL_LOG_INFO } tccl_log_level;

/* Logs a line of the caller's in the same way. */
TCCL_API void tccl_log_line(tccl_log_level level, const char *line);

/* Element types and operators */

/* X(NAME, name, stored as, accumulated as, kind). Reduce complex numbers as pairs of reals. */
#define TCCL_NUMBER_TYPES(X)                     \
  X(BFLOAT16, bfloat16, uint16_t, float, FLOAT)  \
  X(FLOAT16, float16, uint16_t, float, FLOAT)    \
  X(FLOAT32, float32, float, float, FLOAT)       \
  X(FLOAT64, float64, double, double, FLOAT)     \
  X(INT8, int8, int8_t, int8_t, INTEGER)         \
  X(UINT8, uint8, uint8_t, uint8_t, INTEGER)     \
  X(INT16, int16, int16_t, int16_t, INTEGER)     \
  X(UINT16, uint16, uint16_t, uint16_t, INTEGER) \
  X(INT32, int32, int32_t, int32_t, INTEGER)     \
  X(UINT32, uint32, uint32_t, uint32_t, INTEGER) \
  X(INT64, int64, int64_t, int64_t, INTEGER)     \
  X(UINT64, uint64, uint64_t, uint64_t, INTEGER)

/* OPAQUE types can be moved but not reduced. Move any type that is not listed as BYTE. */
#define TCCL_DTYPES(X)                                      \
  TCCL_NUMBER_TYPES(X)                                      \
  X(BOOL, bool, uint8_t, uint8_t, BOOLEAN)                  \
  X(FLOAT8_E4M3FN, float8_e4m3fn, uint8_t, uint8_t, OPAQUE) \
  X(FLOAT8_E5M2, float8_e5m2, uint8_t, uint8_t, OPAQUE)     \
  X(BYTE, byte, uint8_t, uint8_t, OPAQUE)

typedef enum tccl_dtype {
#define TCCL_ENUMERATE(NAME, ...) TCCL_##NAME,
  TCCL_DTYPES(TCCL_ENUMERATE) TCCL_DTYPE_COUNT
} tccl_dtype;

/* X(NAME). Terms are combined in rank order in the accumulator's type, and rounded once. */
#define TCCL_OPS(X) X(SUM) X(AVG) X(PREMUL_SUM) X(PRODUCT) X(MIN) X(MAX) X(BAND) X(BOR) X(BXOR)

typedef enum tccl_op {
#define TCCL_ENUMERATE_OP(NAME) TCCL_##NAME,
  TCCL_OPS(TCCL_ENUMERATE_OP) TCCL_OP_COUNT
} tccl_op;

/* Options */

typedef struct tccl_option_info {
  const char *name;     /* "max_ctas" */
  const char *variable; /* "TCCL_MAX_CTAS"; a setting in the group's config wins over it */
  const char *help;
  int64_t preset;
  int64_t least, most, multiple_of;
  const char *const *choices; /* if set, the names of the values 0 to `most` */
  bool per_rank;              /* whether the ranks of a group may differ in it */
} tccl_option_info;

/* The table of options, row by row; NULL past its end. */
TCCL_API const tccl_option_info *tccl_option_at(size_t index);

typedef struct tccl_setting {
  const char *name;
  const char *value; /* a decimal number, or one of the option's choices */
} tccl_setting;

/* TCCL_BAD_ARGUMENT, naming the option and its range, unless the setting is valid by itself. */
TCCL_API tccl_status tccl_setting_check(tccl_setting setting);

/* Groups */

/* A key-value store that all ranks reach. It may hold the keys of earlier groups, but only one
 * group may be joining through it at a time. The library's own threads call it too, until
 * tccl_group_destroy returns. Neither function waits for a key; both return false if the store is
 * broken. */
typedef struct tccl_store {
  void *context;
  bool (*set)(void *context, const char *key, const void *value, size_t bytes);
  /* Copies at most `capacity` bytes. Sets `*bytes` to the value's size, or to 0 if it is absent. */
  bool (*get)(void *context, const char *key, void *value, size_t capacity, size_t *bytes);
} tccl_store;

typedef struct tccl_tuning tccl_tuning; /* see "Tuning" */

typedef struct tccl_group_config {
  size_t struct_bytes; /* sizeof(tccl_group_config), so that the struct can grow */
  int rank, ranks;
  int64_t timeout_ms; /* for set-up and for each wait on a peer */
  tccl_store store;
  const char *name; /* for messages; may be NULL */
  const tccl_setting *settings;
  size_t setting_count;
  /* Each rank's number in the whole job, or NULL. With it, set-up knows at once of a rank that
   * another group has seen die. So a process that replaces another needs a new number. Warnings
   * show its low 32 bits. */
  const int64_t *job_ranks;
  void *context; /* passed to the callbacks, which may be NULL */
  /* Polled a few times a second by a caller's thread that is blocked in this library. */
  bool (*interrupted)(void *context);
  /* Called once if a call of this rank has failed and nothing has collected the failure: on a
   * library thread after `exit_after_s`, or from tccl_group_destroy. Collecting a peer's absence in
   * one group counts for the calls that all groups have taken by then. */
  void (*uncollected)(void *context, const char *message);
  /* Copied. Each engine takes the first that is for its hardware. If the ranks' rows for this group
   * differ, rank 0 says so and all use the built-in defaults. */
  const tccl_tuning *tunings;
  size_t tuning_count;
  /* As `uncollected`, for a graph that is replayed after the group and its context are gone. */
  void (*uncollected_replay)(const char *message);
  bool host_only; /* this rank will use no GPU; see tccl_host_barrier */
  /* Called once when the group fails, on any thread. It must not call this library. */
  void (*failed)(void *context);
} tccl_group_config;

typedef struct tccl_group tccl_group;

/* Blocks until all ranks have joined. A group that tccl cannot serve (it spans hosts, or has too
 * many ranks) is still made, and answers TCCL_HANDED_ON from then on. With fallback=error that
 * status is TCCL_FAILED instead, here and everywhere. */
TCCL_API tccl_status tccl_group_create(const tccl_group_config *config, tccl_group **group);

/* Lets calls in flight end (by completing, or by a peer's leaving, the timeout or an interrupt),
 * then frees the group. Needs no peer. A graph that captured the group fails if replayed later.
 * Where tccl_memory_trim_if_idle would do nothing, its GPU memory is left for the next trim. */
TCCL_API void tccl_group_destroy(tccl_group *group);

/* The same on all ranks, and on no other group. It can name a part of the store for other uses. */
TCCL_API uint64_t tccl_group_id(const tccl_group *group);

/* Replaces the config's `name` in later messages. Only a group's first renaming counts. */
TCCL_API void tccl_group_rename(tccl_group *group, const char *name);

/* Readies the engine for `device` (TCCL_HOST or a CUDA index), or says that it is handed on. Every
 * collective needs this first; after the first time it costs a few loads. The first time for a
 * CUDA device it blocks until all ranks have done the same, and cannot be under stream capture:
 * pass the stream that the call will use. A group serves one CUDA device per rank. */
TCCL_API tccl_status tccl_group_open(tccl_group *group, int device, void *stream);

/* The same for messages to or from `peer`. It waits for that peer alone, and only until the peer
 * has used this group with a CUDA device in any way. */
TCCL_API tccl_status tccl_group_connect(tccl_group *group, int peer, int device, void *stream);

/* The CUDA device that this rank has opened or connected, or TCCL_HOST if none. */
TCCL_API int tccl_group_device(const tccl_group *group);

/* TCCL_FAILED if the group has failed; that counts as collecting the failure. It blocks only if a
 * peer's failure has just arrived, for at most 0.4 s, to get that peer's own message. */
TCCL_API tccl_status tccl_group_check(tccl_group *group);

/* The same for every group of this process. It reports the replay of a destroyed group once. */
TCCL_API tccl_status tccl_check(void);

/* The group's failure, or NULL. This does not count as collecting it. */
TCCL_API const char *tccl_group_failure(tccl_group *group);

/* For a process that is about to exit: calls `uncollected_replay` now, wherever that is due. */
TCCL_API void tccl_report_replays(void);

/* Fails the group on all ranks, and ends its waits. An earlier failure stays the cause. Makes no
 * CUDA call, and blocks no more than tccl_group_check. */
TCCL_API void tccl_group_abort(tccl_group *group);

/* Whether this rank has work in flight, or may have because a graph has captured the group. */
TCCL_API bool tccl_group_busy(tccl_group *group);

/* Blocks until this rank's eager collectives so far have ended on both engines, then checks. */
TCCL_API tccl_status tccl_group_synchronize(tccl_group *group);

/* Applies to later calls. A captured call keeps the timeout of its capture. */
TCCL_API tccl_status tccl_group_set_timeout(tccl_group *group, int64_t timeout_ms);

/* The value in force for the option `name` (a choice's index), or -1 if there is no such option. */
TCCL_API int64_t tccl_group_option(const tccl_group *group, const char *name);

/* Give the CUDA workspace back, and take it again. All ranks call each; both block. In between,
 * CUDA calls are TCCL_BAD_ARGUMENT and a replay fails the group. Captured graphs stay valid.
 * Neither does anything to a group that has not opened its CUDA engine. While a CUDA message lacks
 * its send or its receive, suspending is TCCL_BAD_ARGUMENT on all ranks. */
TCCL_API tccl_status tccl_group_suspend(tccl_group *group);
TCCL_API tccl_status tccl_group_resume(tccl_group *group);

/* Visits each counter, of the calls that have ended so far; it does not wait for the others.
 *   paths.{one_shot,two_shot,direct,tma_reduce,staged,channel}.{calls,bytes}
 *   staged_because.{peer,option,first_use,mapping,unregistered,refused,limit}.{calls,bytes}
 *   unaligned_bytes  gated_calls  pulled_calls
 *   memory.{workspace_bytes,suspended}
 *   memory.{shared_segments,shared_bytes,mapped_segments,mapped_bytes}   (of the whole process)
 * A call's bytes are those of the larger of its buffers on this rank. */
TCCL_API tccl_status tccl_group_counters(tccl_group *group, void *context,
                                         void (*visit)(void *context, const char *name,
                                                       uint64_t value));

/* What a name under staged_because means for CUDA memory, in words; NULL if there is none such. */
TCCL_API const char *tccl_explain_staging(const char *reason);

/* How many collectives this rank has enqueued on CUDA, outside of graphs, and how many of those
 * have succeeded. They do so in order. The first costs a load; the second reads the GPU's memory,
 * and does not wait for the calls. */
TCCL_API uint64_t tccl_cuda_calls_made(const tccl_group *group);
TCCL_API tccl_status tccl_cuda_calls_succeeded(const tccl_group *group, uint64_t *count);

/* Visits a description of each of the last calls that this rank made or captured, oldest first. */
TCCL_API void tccl_group_history(tccl_group *group, void *context,
                                 void (*visit)(void *context, const char *description));

/* Collectives */

/* X(NAME, name), with the elements that each buffer holds. A buffer in brackets counts on the root
 * alone. "Blocks" are one per rank, end to end: `count` elements each, or `counts[r]`. */
#define TCCL_COLLECTIVES(X)                                                 \
  X(BARRIER, barrier)               /* no buffers */                        \
  X(ALL_REDUCE, all_reduce)         /* count -> count */                    \
  X(REDUCE, reduce)                 /* count -> [count] */                  \
  X(BROADCAST, broadcast)           /* [count] -> count */                  \
  X(REDUCE_SCATTER, reduce_scatter) /* all blocks -> this rank's block */   \
  X(ALL_GATHER, all_gather)         /* this rank's block -> all blocks */   \
  X(SCATTER, scatter)               /* [all blocks] -> this rank's block */ \
  X(GATHER, gather)                 /* this rank's block -> [all blocks] */ \
  X(ALL_TO_ALL, all_to_all)         /* a block for each rank -> a block from each rank */

typedef enum tccl_collective {
  TCCL_COLLECTIVES(TCCL_ENUMERATE) TCCL_COLLECTIVE_COUNT
} tccl_collective;

/* What follows an all_reduce in a transformer. The call must be a SUM of bfloat16, float16 or
 * float32, in whole rows. For each row, with every step rounded to the element type:
 *
 *   output = sum + residual
 *   normed = output / sqrt(mean(output^2) + epsilon) * weight
 *
 * A row's bits depend on that row alone. `output` and `normed` overlap no other buffer. All ranks
 * give the same width. */
typedef struct tccl_norm {
  const void *residual; /* as many elements as the call */
  const void *weight;   /* one row */
  void *normed;
  uint64_t width; /* the elements of a row */
  float epsilon;
} tccl_norm;

/* Makes a norm's `normed` hold float8_e4m3fn, a byte for each element: what it would have held,
 * times 1 / scale, rounded to nearest even and held within 448. Give exactly one of these, in the
 * buffers' kind of memory. */
typedef struct tccl_quantization {
  const float *scale; /* one for all rows, read when the call runs */
  float *row_scales;  /* gets each row's: its largest magnitude / 448, and at least 2^-9 / 448 */
} tccl_quantization;

#define TCCL_MAX_WINDOWS 512
#define TCCL_MAX_COALESCED 256

/* Runs a call beside other work, window by window. Window w is `window_count` elements of every
 * block, from w * `window_count` on; all_reduce's blocks have count / ranks elements, rounded up.
 * Each window has a counter, which is zero at first and `full` once the window is there.
 *
 * all_reduce and reduce_scatter wait for each window of their input: its producer counts with
 * release semantics, and must not wait for the call. all_gather fills each counter once that
 * window of its output has arrived, or the call has failed: its consumer reads with acquire.
 * On CUDA both do so at system scope. All ranks give the same figures. */
typedef struct tccl_pacing {
  uint64_t *counters; /* in the buffers' kind of memory; the host polls them every 20 ms */
  uint64_t full;
  uint64_t window_count;
  int ctas; /* up to the option max_ctas */
} tccl_pacing;

/* In place of an input or an output that has all ranks' blocks: the address of each block, or NULL
 * for the call's own buffer. Each rank chooses alone. They do not go with pacing, or in a batch of
 * several calls. */
typedef struct tccl_lists {
  const void *const *inputs;
  void *const *outputs;
} tccl_lists;

/* Buffers are aligned to their element type. They are disjoint or in place: the same address, or
 * for a block and all blocks, this rank's block within them. all_to_all has no in-place form. */
typedef struct tccl_call {
  tccl_collective collective;
  tccl_dtype dtype;
  tccl_op op; /* ignored unless the collective reduces */
  int root;   /* ignored unless the collective has one */
  const void *input;
  void *output;
  uint64_t count;
  /* Uneven blocks, one count per rank, or NULL. They are the same on all ranks, but for
   * all_to_all: there `counts` is what this rank receives and `send_counts` what it sends, and
   * either all ranks give both or none does. Both are read before the function returns. */
  const uint64_t *counts;
  const uint64_t *send_counts;
  /* PREMUL_SUM's factor for this rank's terms; a whole number for integer types. If `factor_at`
   * is set, the factor is read there, in the buffers' kind of memory, when the call runs. */
  double factor;
  const double *factor_at;
  /* At most one of these, read before the function returns. */
  const tccl_norm *norm;
  const tccl_pacing *pacing;
  uint64_t flags;                        /* the same on all ranks */
  const tccl_quantization *quantization; /* of the norm, and read with it */
  const tccl_lists *lists;               /* read before the function returns */
  uint64_t reserved[1];
} tccl_call;

/* Nothing runs beside the call, so it may take the CTAs of the option operator_ctas. */
#define TCCL_CALL_ALONE 1U
/* A reduce_scatter of bfloat16 or float16 has an output of float32, apart from its input. It gets
 * the bits of the same call on that input converted to float32. */
#define TCCL_CALL_WIDEN 2U

/* Whether the buffers overlap in some other way than in place, so that the call would be refused
 * unless the input is first copied elsewhere. Output blocks that overlap each other count too. */
TCCL_API bool tccl_call_overlaps(const tccl_group *group, const tccl_call *call);

/* Enqueues the call on a cudaStream_t of the opened device, which must be the current one. The
 * group orders its calls, whatever their streams. May be captured in a graph. */
TCCL_API tccl_status tccl_cuda_call(tccl_group *group, const tccl_call *call, void *stream);

/* The same for a batch. All are checked before any starts, so a bad argument touches nothing.
 *
 * Up to TCCL_MAX_COALESCED neighbours run and count as one call if they are plain all_reduces,
 * reduce_scatters or all_gathers that differ only in their buffers and `count`, and none touches
 * what another writes. So all ranks must make the same batches. */
TCCL_API tccl_status tccl_cuda_calls(tccl_group *group, const tccl_call *calls, size_t count,
                                     void *stream);

/* Takes a place in that order with no call: the stream waits for the group's earlier collectives,
 * and later ones wait for what the stream holds now. Use it around copies into and out of a call's
 * buffers. It does nothing until the group has been opened or connected for a CUDA device. */
TCCL_API tccl_status tccl_cuda_order(tccl_group *group, void *stream);

/* Says on a library thread that a host operation has ended. `error` is NULL on success. It must
 * not destroy the group. */
typedef struct tccl_completion {
  void *context;
  void (*done)(void *context, const char *error);
} tccl_completion;

/* Runs the call on host memory, after the earlier ones. With `completion` NULL it blocks, and an
 * interrupt fails the group. Otherwise it returns at once, and `done` follows if it says TCCL_OK.
 * A blocking call that is not paced, and fails before any data has come, leaves its output alone.
 */
TCCL_API tccl_status tccl_host_call(tccl_group *group, const tccl_call *call,
                                    const tccl_completion *completion);

/* The same for a batch, checked as on CUDA. `done` follows once, when all have ended. */
TCCL_API tccl_status tccl_host_calls(tccl_group *group, const tccl_call *calls, size_t count,
                                     const tccl_completion *completion);

/* Something that a barrier waits for, such as this rank's work on a GPU. `holds` is polled. */
typedef struct tccl_condition {
  void *context;
  bool (*holds)(void *context);
} tccl_condition;

/* A barrier in an order of its own, so that other threads' host collectives cannot disturb it. This
 * rank enters once `first`, unless that is NULL, holds. It leaves after the host collectives that
 * every rank had made by its call. Where all ranks are `host_only`, it is a tccl_host_call instead,
 * so that a rank which makes another call is named at once. */
TCCL_API tccl_status tccl_host_barrier(tccl_group *group, const tccl_condition *first,
                                       const tccl_completion *completion);

/* A mixture of experts */

#define TCCL_MOE_MAX_EXPERTS 2048
#define TCCL_MOE_MAX_TOP_K 31
#define TCCL_MOE_MAX_ROWS (1 << 27) /* of a rank; its tokens x top_k stay below that */

/* X(NAME, name), with the buffers that each reads and writes. */
#define TCCL_MOE_STEPS(X)                                                         \
  X(MOE_DISPATCH, moe_dispatch) /* the next two in one call */                    \
  X(MOE_ROUTE, moe_route)       /* expert_ids -> places, counts */                \
  X(MOE_SEND, moe_send)         /* places, input, scales -> output, row_scales */ \
  X(MOE_COMBINE, moe_combine)   /* places, input, weights -> output */

typedef enum tccl_moe_step { TCCL_MOE_STEPS(TCCL_ENUMERATE) TCCL_MOE_STEP_COUNT } tccl_moe_step;

/* Each token chooses `top_k` experts, and rank r holds the r-th equal block of all experts. Each
 * choice gets a row on its expert's rank, where rows are in the order of expert, rank and token.
 * Sending copies each token to its rows, and leaves any further rows alone. Combining gives each
 * token the sum of weight x row, in float32, from zero, in the order of its choices, rounded once.
 *
 * Ranks may differ in `tokens`, `rows` and `id_dtype`. A step ignores what it does not use, and
 * what it writes overlaps no other buffer. An id out of range or a lack of rows fails the group. A
 * failed call leaves `counts` zero. */
typedef struct tccl_moe_call {
  tccl_moe_step step;
  tccl_dtype dtype;    /* to combine: bfloat16, float16 or float32 */
  tccl_dtype id_dtype; /* int32 or int64 */
  int top_k, experts;
  uint64_t tokens, rows;
  uint64_t width;         /* the elements of a token or a row */
  const void *expert_ids; /* tokens x top_k; a choice of -1 is skipped */
  int32_t *places;        /* tokens x top_k, for later calls of this group: each choice's row */
  int32_t *counts;        /* the rows of each of this rank's experts */
  const void *input;      /* the tokens; to combine, the rows */
  void *output;           /* the rows; to combine, the tokens */
  const float *weights;   /* tokens x top_k, or NULL for ones */
  const void *scales;     /* `scale_bytes` for each token, which travel with it */
  void *row_scales;
  uint64_t scale_bytes;
  uint64_t reserved[4];
} tccl_moe_call;

/* As tccl_cuda_call and tccl_host_call, and in one order with those. */
TCCL_API tccl_status tccl_cuda_moe(tccl_group *group, const tccl_moe_call *call, void *stream);
TCCL_API tccl_status tccl_host_moe(tccl_group *group, const tccl_moe_call *call,
                                   const tccl_completion *completion);

/* Local groups: all ranks in this process, driven by one thread */

typedef struct tccl_local_group tccl_local_group;

/* `devices` has one entry for each of the config's ranks: all TCCL_HOST, or all CUDA indices, which
 * may repeat. The config's rank and store are ignored, and its callbacks are rank 0's. GPUs that
 * tccl does not serve are TCCL_FAILED. */
TCCL_API tccl_status tccl_local_create(const tccl_group_config *config, const int *devices,
                                       tccl_local_group **local);

TCCL_API void tccl_local_destroy(tccl_local_group *local);

/* A rank's group, or NULL if there is no such rank. Never destroy it. A function that waits for
 * the other ranks, such as tccl_group_suspend, takes a thread for each. */
TCCL_API tccl_group *tccl_local_rank(const tccl_local_group *local, int rank);

/* Makes one call on each rank. Calls that do not fit each other are TCCL_BAD_ARGUMENT. On the host
 * it blocks, and ignores `streams`. On CUDA it enqueues on a stream for each rank, whatever the
 * current device; ranks on one GPU need streams that can run side by side. Ranks reach each other's
 * buffers by their addresses, so all GPUs need access to them, which cudaMalloc memory has. */
TCCL_API tccl_status tccl_local_call(tccl_local_group *local, const tccl_call *calls,
                                     void *const *streams);

/* Tuning. It changes how a call runs, and never its result. */

/* X(NAME, name). DIRECT and TMA calls go STAGED while a rank's buffers are not shared. */
/* clang-format off */
#define TCCL_ROUTES(X) \
  X(AUTO, auto) X(ONE_SHOT, one_shot) X(TWO_SHOT, two_shot) X(DIRECT, direct) X(STAGED, staged) \
  X(TMA, tma) X(PULL, pull)
/* clang-format on */

typedef enum tccl_route {
#define TCCL_ENUMERATE_ROUTE(NAME, name) TCCL_ROUTE_##NAME,
  TCCL_ROUTES(TCCL_ENUMERATE_ROUTE) TCCL_ROUTE_COUNT
} tccl_route;

typedef struct tccl_configuration {
  tccl_route route;        /* in a tuning: any but AUTO and STAGED */
  int ctas;                /* a call without a pipeline takes only as many as it can fill */
  int stages, chunk_bytes; /* as the options; only DIRECT and TMA have a pipeline */
} tccl_configuration;

typedef struct tccl_tuning_row {
  tccl_collective collective;
  int ranks;
  uint64_t bytes; /* of the larger buffer */
  tccl_configuration configuration;
  double time_us;
} tccl_tuning_row;

/* Configurations as measured on one kind of machine, in any order. */
struct tccl_tuning {
  const char *source;   /* for messages */
  const char *hardware; /* as tccl_group_tuning names it */
  const tccl_tuning_row *rows;
  size_t row_count;
};

/* TCCL_BAD_ARGUMENT, naming the first row and field that is not valid. */
TCCL_API tccl_status tccl_tuning_check(const tccl_tuning *tuning);

/* What a GPU is built for. Of a group, each figure is its GPUs' lowest. All are 0 on the host. */
typedef struct tccl_gpu_rates {
  int capability; /* 90 for Hopper */
  int sm_mhz, memory_gb_s;
  int nvlinks; /* that are up; 0 if NVML shows none */
} tccl_gpu_rates;

/* The same on all ranks, but for the source and refusal. Strings and rows last as long as the
 * group. */
typedef struct tccl_tuning_state {
  const char *hardware;        /* "CPU", or the GPUs' model and whether ranks share one */
  const char *source;          /* of the tuning in use, or NULL for the built-in defaults */
  const char *refusal;         /* why none of the tunings given is in use, or NULL */
  const tccl_tuning_row *rows; /* in use */
  size_t row_count;
  int sms; /* the fewest that a rank has, with a GPU's split among its ranks; 0 on the host */
  bool shared_gpu;
  tccl_gpu_rates rates;
  uint64_t reserved[2];
} tccl_tuning_state;

/* False unless the engine for `device` is open. */
TCCL_API bool tccl_group_tuning(const tccl_group *group, int device, tccl_tuning_state *state);

/* For tuners: later calls act as if `configuration` were the only one measured, at their size.
 * NULL ends that. All ranks pin alike, while no host call is queued. Like a tuning's row, it is
 * ignored if it has more CTAs than max_ctas, or on the host than min_ctas. */
TCCL_API tccl_status tccl_group_pin(tccl_group *group, const tccl_configuration *configuration);

/* Plans. These need no group and no GPU. */

/* A call with even blocks, on GPUs joined by NVLink, under the built-in defaults. Its elements are
 * bfloat16, or uint8 if the bytes are odd, and a reduction is a sum. */
typedef struct tccl_plan_query {
  tccl_collective collective;
  int ranks, rank, root;
  uint64_t bytes; /* of one block, or of the buffer if the collective has no blocks */
  bool in_place;
  tccl_route route;
  int ctas; /* 0 for the default */
  uint64_t reserved[4];
} tccl_plan_query;

typedef struct tccl_plan_region {
  int rank;
  const char *buffer; /* "input", "output", "staging", "inbox" or "relay" */
  uint64_t offset;    /* in the last three, a slot's index */
} tccl_plan_region;

#define TCCL_LOGICAL_TASK (-1) /* in place of a CTA's index: a task before it is lowered */
#define TCCL_ANY_CTA (-2)      /* the CTAs share the step out as they run */

/* Combines sources into destinations: `bytes` in all, from `first` on in each region, in pieces of
 * at most `piece_bytes` that start `stride` apart. */
typedef struct tccl_plan_step {
  int cta;
  const char *phase;     /* "prepare", "combine" or "deliver" */
  const char *operation; /* "copy", "fold" or "accumulate" */
  uint64_t bytes, first, piece_bytes, stride;
  size_t source_count, destination_count;
  tccl_plan_region sources[TCCL_MAX_RANKS], destinations[TCCL_MAX_RANKS];
} tccl_plan_step;

/* Visits the rank's logical tasks and then its CTAs' programs, and sets what was `chosen`.
 * TCCL_BAD_ARGUMENT, with the reason, if the call cannot take the route. */
TCCL_API tccl_status tccl_plan_visit(const tccl_plan_query *query, tccl_configuration *chosen,
                                     void *context,
                                     void (*visit)(void *context, const tccl_plan_step *step));

/* Messages between two ranks */

#define TCCL_ANY_PEER (-1)

/* Messages from one rank to another arrive in order, independently of collectives. The receiver
 * must expect as many bytes as were sent. On the host a receive takes the first message with its
 * tag, and may be from TCCL_ANY_PEER; on CUDA tags are ignored. */
typedef struct tccl_message {
  bool send;
  int peer;
  int tag;
  void *buffer;
  uint64_t bytes;
  int *sender; /* host receives only: if set, gets the rank that the message came from */
  /* Host only. If set, the timeout starts, and a failed receive needs collecting, only once the
   * caller has made this word nonzero, by an atomic store. It must last until the message has
   * ended. */
  const uint64_t *awaited;
  uint64_t reserved[1];
} tccl_message;

/* Enqueues messages that all make progress together, in whatever order they are listed. Only
 * messages with the same peer and direction are ordered across streams. May be captured. */
TCCL_API tccl_status tccl_cuda_exchange(tccl_group *group, const tccl_message *messages,
                                        size_t count, void *stream);

/* Posts messages in host memory. All posted messages make progress together. If it says TCCL_OK,
 * `done` follows once, when all of these have ended. */
TCCL_API tccl_status tccl_host_exchange(tccl_group *group, const tccl_message *messages,
                                        size_t count, const tccl_completion *completion);

/* Memory that peers may reach directly. Calls on any other memory go through a workspace. */

typedef enum tccl_memory_kind {
  TCCL_MEMORY_ALLOCATION, /* one whole cudaMalloc allocation, or a range of host memory */
  TCCL_MEMORY_MAPPING,    /* whole pieces mapped by cuMemMap, with descriptors or fabric handles */
} tccl_memory_kind;

/* Promises a tccl_memory_release for this range. It is quick, makes no CUDA call and shares
 * nothing yet. Registering a range again changes nothing. */
TCCL_API void tccl_memory_register(int device, const void *address, size_t bytes,
                                   tccl_memory_kind kind);

/* Call it before an allocation is freed, or before or right after pieces are unmapped, once no
 * later call will use them. For a CUDA allocation it may wait for the device, as cudaFree will. */
TCCL_API void tccl_memory_release(int device, const void *address, size_t bytes);

/* Unmaps what peers have released, so that their GPUs get it back, and frees what destroyed groups
 * have left. If there is any, it waits for the device. Never call it under stream capture. */
TCCL_API void tccl_memory_trim(void);

/* The same, unless a group of this process has CUDA work in flight or messages in a graph, or has
 * ever handed a CUDA message on: those may wait for something that the caller has yet to do. */
TCCL_API void tccl_memory_trim_if_idle(void);

#undef TCCL_ENUMERATE
#undef TCCL_ENUMERATE_OP
#undef TCCL_ENUMERATE_ROUTE

#ifdef __cplusplus
}
#endif
#endif
